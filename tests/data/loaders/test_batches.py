"""The order of samples and their transforms, held against torchvision."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms.v2 import functional as vision

from runner import devices
from runner.data.loaders.sampler import Sampler
from runner.data.loaders.transforms import BatchTransform, SampleTransform
from tests.support import spec_of


@given(st.integers(1, 300), st.integers(1, 70), st.integers(1, 6), st.integers(0, 2**63 - 1))
def test_an_epoch_visits_each_sample_once(samples, batch, accumulation, seed):
    sampler = Sampler(samples, samples, batch, accumulation, seed, shuffle=True)
    assert sorted(sampler.rows(3)[:, 0].tolist()) == list(range(samples))
    passes = [size for step in range(sampler.steps) for size in sampler.sizes(step)]
    assert passes == [len(chunk) for chunk in torch.arange(samples).split(batch)]
    assert all(len(sampler.sizes(step)) == accumulation for step in range(sampler.steps - 1))


@pytest.mark.parametrize(
    ("augment", "shifts", "flips"),
    [("crop", range(9), [0]), ("flip", [4], [0, 1]), ("crop_flip", range(9), [0, 1])],
)
def test_augmentation_draws_its_whole_range_anew_each_epoch(augment, shifts, flips):
    sampler = Sampler(500, 500, 50, augment=augment)
    _, tops, lefts, flipped = (sorted(set(column.tolist())) for column in sampler.rows(0).T)
    assert (tops, lefts, flipped) == (list(shifts), list(shifts), flips)
    assert not torch.equal(sampler.rows(0), sampler.rows(1))


@pytest.mark.parametrize(("size", "resize"), [(28, None), (32, None), (63, None), (16, None), (48, 56)])
@pytest.mark.parametrize("augment", ["none", "crop_flip"])
def test_transforms_are_those_of_torchvision_on_pil_images(device, size, resize, augment):
    pixels = torch.randint(
        256, (20, 3, 28, 28), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    mean, std = torch.tensor([0.4, 0.5, 0.6]), torch.tensor([0.2, 0.3, 0.25])
    one = SampleTransform(size, mean.view(3, 1, 1), std.view(3, 1, 1), resize)
    rows = Sampler(20, 20, 20, augment=augment, margin=one.margin).rows(0)

    def reference(image, row):
        image = vision.resize(vision.to_pil_image(image), [resize or size] * 2)
        if augment == "none":
            image = vision.center_crop(image, [size, size])
        else:
            image = vision.crop(image if resize else vision.pad(image, [4]), row[1], row[2], size, size)
            image = vision.hflip(image) if row[3] else image
        return vision.normalize(vision.pil_to_tensor(image) / 255, mean.tolist(), std.tolist())

    expected = torch.stack(list(map(reference, pixels, rows.tolist())))
    chosen = devices.select(spec_of(f"device={device}"))
    batch = BatchTransform(one, chosen)(pixels.to(device), rows.to(device), torch.contiguous_format).cpu()
    for ours in (batch, torch.stack(list(map(one, pixels, rows.tolist())))):
        # PIL's weights are fixed-point, so a tie can round the other way. From 28 pixels to 32 or 56 they
        # are exact; to 63, one value in 18 is a tie in each of the two passes.
        levels = (ours - expected).abs() * 255 * std.view(3, 1, 1)
        assert levels.max() < (2.01 if size in (16, 63) else 0.01)
        assert (levels > 0.01).float().mean() < 2 / 18
