"""The augmentations, held against torchvision's own with the same draws."""

import functools
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from torchvision import transforms
from torchvision.transforms import v2

from runner import devices
from runner.data.loaders import mixing
from runner.data.loaders.randaugment import CHOICES, RandAugment
from runner.data.loaders.resized_crop import crop_masks, crop_smoothly, draw_boxes
from runner.data.loading import load_data
from runner.devices.speedups import SpeedupFlags
from runner.errors import RequestError
from tests.support import small, spec_of
from tests.support.batches import epoch
from tests.support.masks import make_masks
from tests.support.pictures import make_folder, settings

FEW = ("dataset.limit=22", "dataset.val_limit=6", "batch=8", "dataset.mean=0", "dataset.std=1", "workers=0")
ALL = ("augment=flip", "resized_crop=0.3", "randaugment=true", "mixup=1", "cutmix=1")


compose = functools.cache(spec_of)


def load(*overrides):
    spec = compose(*small(*overrides))
    device = devices.select(spec)
    return load_data(spec, device, SpeedupFlags(spec, device), wanted="auto")


def own(target, **arguments):
    listed = "".join(f",{key}:{value}" for key, value in arguments.items())
    return f"transform={{_target_:{target}{listed}}}"


def textured(*shape):
    return torch.randint(30, 200, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@given(st.integers(1, 24), st.integers(1, 24), st.integers(0, 99))
def test_a_resized_crop_is_torchvisions(side, size, seed):
    images, boxes = textured(3, 2, side, side), draw_boxes(np.random.default_rng(seed), 3, side, 0.08)
    cropped = crop_smoothly(images, torch.from_numpy(boxes), size)
    masks = crop_masks(images, torch.from_numpy(boxes), size)
    for image, box, ours, mask in zip(images, boxes.tolist(), cropped, masks, strict=True):
        # torch's antialiasing goes wrong where the result is one pixel wide.
        if size > 1:
            expected = v2.functional.resized_crop(image.float(), *box, [size, size])
            torch.testing.assert_close(ours, expected, atol=0.01, rtol=0)
        top, left, height, width = box
        ys, xs = (
            start + ((2 * np.arange(size) + 1) * length // (2 * size))
            for start, length in ((top, height), (left, width))
        )
        assert torch.equal(mask, image[:, ys][:, :, xs])


def test_the_boxes_are_distributed_as_torchvisions():
    torch.manual_seed(0)
    theirs = [list(v2.RandomResizedCrop(8).make_params([textured(1, 50, 50)]).values()) for _ in range(1500)]
    ours = draw_boxes(np.random.default_rng(0), 1500, 50, 0.08)
    for measure in (
        lambda b: b[:, 0],
        lambda b: b[:, 1],
        lambda b: b[:, 2] * b[:, 3],
        lambda b: b[:, 2] / b[:, 3],
    ):
        assert ks_2samp(measure(ours), measure(np.array(theirs)), method="asymp").pvalue > 0.01


@pytest.mark.parametrize("selects", [False, True])
@pytest.mark.parametrize(("channels", "magnitude"), [(3, 9), (1, 4), (3, 6), (3, 30)])
def test_every_operation_of_randaugment_is_torchvisions(device, channels, magnitude, selects):
    """With `selects`, the CPU takes the GPU's path, which applies all operations and keeps one."""
    images, theirs = textured(CHOICES, channels, 25, 25), v2.RandAugment(1, magnitude)
    operations = list(theirs._AUGMENTATION_SPACE.items())
    ours = RandAugment.for_images(25, magnitude).to(device)
    with mock.patch.object(
        torch.Tensor, "is_cpu", property(lambda x: not selects and x.device.type == "cpu")
    ):
        changed, _ = ours(
            images.float().to(device), None, torch.arange(CHOICES, device=device)[:, None], True
        )
    assert len(operations) == CHOICES / 2
    for choice, image in enumerate(images):
        with (
            mock.patch.object(theirs, "_get_random_item", return_value=operations[choice // 2]),
            mock.patch("torch.rand", return_value=1 - choice % 2),
        ):
            difference = (changed[choice].cpu() - theirs(image)).abs()
        name = operations[choice // 2][0]
        # These round a product down, so the last bit of a float can decide.
        assert difference.max() <= (
            name in ("Brightness", "Color", "Contrast", "Sharpness", "AutoContrast")
        ), name


@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_each_pair_is_mixed_as_torchvision_mixes_it(device, kind):
    images, labels = epoch(load(*FEW).train)
    loader = load(*FEW, f"{kind}=1", f"device={device}").train
    mixed, targets = epoch(loader, device=device)
    theirs = (v2.MixUp if kind == "mixup" else v2.CutMix)(num_classes=10)
    for row, (share, _, top, left, bottom, right) in enumerate(loader.draws(0).tolist()):
        drawn = {"lam": 1 - share, "box": tuple(map(int, (left, top, right, bottom)))}
        drawn["lam_adjusted"] = 1 - (bottom - top) * (right - left) / 32**2
        with mock.patch.object(theirs, "make_params", return_value=drawn):
            expected = theirs(images[[row, row ^ 1]], labels[[row, row ^ 1]])
        torch.testing.assert_close((mixed[row], targets[row]), (expected[0][0], expected[1][0]))


def test_the_shares_are_distributed_as_torchvisions():
    torch.manual_seed(0)
    draws = load("dataset.limit=1400", "mixup=0.4", "cutmix=2").train.draws(0)
    cuts = draws[:, mixing.BLEND] != draws[:, mixing.SHARE]
    assert cuts.float().mean() == pytest.approx(0.5, abs=0.05)
    for ours, theirs, key in (
        (~cuts, v2.MixUp(alpha=0.4), "lam"),
        (cuts, v2.CutMix(alpha=2.0), "lam_adjusted"),
    ):
        shares = [1 - theirs.make_params([torch.empty(1, 32, 32)])[key] for _ in range(700)]
        assert ks_2samp(draws[ours, mixing.SHARE], shares, method="asymp").pvalue > 0.01


@pytest.mark.parametrize(
    "how", [("engine=plain",), ("speedups.resident_data=false",), ("batch=2", "accumulation=3")]
)
@pytest.mark.parametrize(
    "augmentations", [ALL, ("augment=crop", "randaugment=20", "dataset.size=20", "dataset.resize=24")]
)
def test_the_samples_depend_on_the_seed_and_the_epoch_alone(device, augmentations, how):
    if device == "cuda":  # It rounds the many ties of 32 to 24 pixels its own way. Doubling is exact.
        augmentations = [each.replace("resize=24", "resize=64") for each in augmentations]
    expected = epoch(load(*FEW, *augmentations).train, 1)
    found = epoch(load(*FEW, *augmentations, *how, f"device={device}").train, 1, device)
    torch.testing.assert_close(found[1], expected[1])
    # A GPU may round a few values the other way, which a later operation can enlarge.
    assert ((found[0] - expected[0]).abs() > 1e-6).float().mean() <= (0 if device == "cpu" else 0.01)


@pytest.mark.parametrize("setting", [*ALL[1:], own("torchvision.transforms.v2.RandomRotation", degrees=90)])
def test_each_changes_the_training_samples_anew_and_nothing_else(setting):
    plain, data = (load(*FEW, "shuffle=false", *more) for more in ((), (setting,)))
    first = epoch(data.train)[0]
    assert torch.equal(first, epoch(data.train)[0])
    reseeded = load(*FEW, "shuffle=false", setting, "seed=1")
    for other in (epoch(plain.train), epoch(data.train, 1), epoch(reseeded.train)):
        assert (first - other[0]).abs().mean() > 0.01
    torch.testing.assert_close(epoch(data.val), epoch(plain.val))


def test_the_new_draws_leave_the_order_the_crops_and_the_flips_as_they_were():
    before, after = (load(*FEW, "augment=crop_flip", *more).train.sampler.rows(0) for more in ((), ALL[2:]))
    assert torch.equal(after[:, :4], before)


def test_nothing_waits_for_the_device():
    """Meta tensors have no values, so anything that reads one back fails."""
    loader = load(*FEW, *ALL, "randaugment_ops=1").train
    batch = tuple(tensor.to("meta") for tensor in next(loader.batches(0)))
    for holder in (loader.inner, loader.inner._transform):
        vars(holder).update(
            {name: x.to("meta") for name, x in vars(holder).items() if isinstance(x, torch.Tensor)}
        )
    sample = loader.inner._transform._sample
    object.__setattr__(sample, "randaugment", sample.randaugment.to("meta"))
    inputs, targets = loader.prepare(batch, torch.channels_last)
    assert (inputs.shape, targets.shape) == ((8, 3, 32, 32), (8, 10))
    assert inputs.is_contiguous(memory_format=torch.channels_last)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return settings("masks", make_masks(tmp_path_factory.mktemp("masks") / "set", 24))


@pytest.mark.parametrize("engine", ["fast", "plain"])
@pytest.mark.parametrize(
    "overrides",
    [
        ("augment=crop_flip",),
        ("augment=flip", "resized_crop=0.3"),
        ("cutmix=1",),
        ("randaugment=15", "randaugment_ops=1"),
        (own("torchvision.transforms.v2.RandomVerticalFlip"),),
    ],
)
def test_a_mask_moves_with_its_image(scenes, device, overrides, engine):
    data = (*scenes, *FEW, "dataset.size=36", "shuffle=false")
    with pytest.warns(match="are made"):
        still, moved = (
            load(*data, *more, f"engine={engine}", f"device={device}") for more in ((), overrides)
        )
    images, masks = epoch(moved.train, device=device)
    counts = masks != 255
    assert not torch.equal(masks, epoch(still.train, device=device)[1])
    assert set(masks[counts].tolist()) == {0, 1, 2}
    assert not images.movedim(1, -1)[~counts].any()
    # Some operations change which channel is brightest, but those leave the mask where it was.
    has_moved = (masks != epoch(still.train, device=device)[1]).flatten(1).any(1)
    assert (images.argmax(1) == masks)[has_moved][counts[has_moved]].float().mean() > 0.96


def inverted(image):
    return 255 - image


def inverting():
    return lambda image: 255 - image


def as_people_write_it():
    return transforms.Compose([transforms.RandomInvert(1), transforms.ToTensor()])


def normalising():
    return transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])


@pytest.mark.parametrize(
    "transform",
    [
        own("torchvision.transforms.RandomInvert", p=1),
        own(
            "torchvision.transforms.v2.Compose",
            transforms="[{_target_:torchvision.transforms.v2.RandomInvert,p:1}]",
        ),
        *(own(f"{__name__}.{name}") for name in ("inverted", "inverting", "as_people_write_it")),
    ],
)
def test_a_users_transform_may_come_in_any_form(device, transform):
    state = torch.get_rng_state()
    data = load(*FEW, transform, f"device={device}")
    torch.testing.assert_close(epoch(data.train, device=device)[0], 1 - epoch(load(*FEW).train)[0])
    assert torch.equal(torch.get_rng_state(), state)
    assert pickle.dumps(data.train._loader.dataset)  # As workers get it on macOS.


def test_a_users_transform_crops_from_the_larger_image(tmp_path):
    data = (*settings("folder", make_folder(tmp_path / "set")), *FEW)
    whole = epoch(load(*data).train)[0]
    cropping = (*data, "dataset.resize=8", "dataset.size=4", own("torchvision.transforms.v2.CenterCrop"))
    torch.testing.assert_close(epoch(load(*cropping).train)[0], whole[..., 2:6, 2:6])
    with pytest.raises(RequestError, match="crop only once"):
        load(*cropping, "augment=crop", own("torchvision.transforms.v2.CenterCrop", size=4))


def test_a_users_transform_is_the_same_in_workers_and_says_what_it_costs(train):
    jitter = (own("torchvision.transforms.v2.ColorJitter", brightness=0.5), "dataset.limit=20", "batch=8")
    alone, helped = train(*jitter, "workers=0"), train(*jitter, "workers=2")
    torch.testing.assert_close(helped.weights, alone.weights, rtol=0, atol=0)
    assert "one image at a time" in alone.result.applied.speedups_left_out["batched_transforms"]
    assert train(*ALL, "dataset.limit=20").result.applied.speedups["resident_data"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((own(f"{__name__}.normalising"),), "Take Normalize out"),
        ((own("torchvision.transforms.v2.Resize", size=9),), r"returned shape \(3, 9, 9\)"),
        ((own("torchvision.transforms.v2.RandomFlip"),), "has no 'RandomFlip'"),
        (("resized_crop=true", "augment=crop_flip"), "both crop"),
        (("randaugment=31",), "randaugment"),
        (("mixup=1", "batch=1"), "Use batch=2 or more"),
        (("model=gpt", "dataset=shakespeare", "cutmix=1"), "cutmix is not for text"),
    ],
)
def test_what_cannot_work_is_refused(overrides, message):
    with pytest.raises(RequestError, match=message):
        load(*overrides)


def test_masks_refuse_what_would_spoil_them(scenes):
    with pytest.raises(RequestError, match="Use cutmix"):
        load(*scenes, "mixup=1")
    with pytest.raises(RequestError, match=r"Use torchvision\.transforms\.v2"):
        load(*scenes, own("torchvision.transforms.RandomHorizontalFlip"))


def test_true_is_the_usual_value():
    spec = spec_of("resized_crop=true", "randaugment=true", "mixup=true", "cutmix=true")
    assert (spec.resized_crop, spec.randaugment, spec.mixup, spec.cutmix) == (0.08, 9, 0.2, 1)
    assert (
        spec_of("resized_crop=false", "randaugment=false", "mixup=false", "cutmix=null").augmentations == []
    )
