"""Segmentation trains as plain PyTorch does, and scores as scikit-learn does."""

import base64
import io
import math

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight
from torch import nn
from torch.nn import functional

from runner.config.zoo import SEGMENTERS
from runner.models.unet import UNet
from runner.records.diagnostics import Diagnostics
from runner.records.files import read_record
from runner.records.profile import Profile
from runner.records.targets import MaskInfo, TargetInfo
from runner.tasks.segmentation import Segmentation
from runner.tools.doctor.probes import check_step
from tests.models.test_pretrained import publish, ready, trained_once  # noqa: F401
from tests.ports.plain import seeded
from tests.support import small, spec_of
from tests.support.custom import use
from tests.support.masks import COLOURS, Pointwise, Scenes, make_masks, scene, with_palette
from tests.support.pictures import settings
from tests.trial.test_resume import assert_same, attempt  # noqa: F401

TRAIN, VAL = 14, 10
SGD = ("optimizer=sgd", "scheduler=constant", "lr=0.1", "shuffle=false", "epochs=2", "log_every=1")
UNET = ("model=unet", "model.width=4", "model.depth=1", "batch=4")
LRASPP = "lraspp_mobilenet_v3_large"


def pointwise(form="tensor"):
    return use("model", "tests.support.masks.Pointwise", f"form={form}")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Overrides by the number of classes."""

    def make(classes):
        root = tmp_path_factory.mktemp("masks") / "set"
        for part, first, count in (("train", 0, TRAIN), ("val", TRAIN, VAL)):
            names = f"{part}/images/{{}}.png", f"{part}/masks/{{}}.png"
            make_masks(root, count, *names, with_palette, first, classes=classes, ignores=True)
        return (*settings("masks", root), "dataset.ignore_value=255", "dataset.mean=0.3", "dataset.std=0.25")

    return {classes: make(classes) for classes in (2, 3)}


def tensors(numbers, classes=3):
    images, masks = zip(*(scene(n, classes=classes, ignores=True) for n in numbers), strict=True)
    pixels = torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)
    return (pixels / 255 - 0.3) / 0.25, torch.from_numpy(np.stack(masks)).long()


def task_of(classes, **options):
    masks = MaskInfo(encoding="grey", values=[*range(classes)], colours=[*range(classes)], ignored=[255])
    info = TargetInfo(kind="masks", names=[*map(str, range(classes))], masks=masks)
    return Segmentation(nn.CrossEntropyLoss(), info, **options)


def cross_entropy(logits, masks, **options):
    return functional.cross_entropy(logits, masks, ignore_index=255, **options)


def binary(logits, masks, **options):
    counts = masks != 255
    return functional.binary_cross_entropy_with_logits(logits[:, 0][counts], masks[counts].float(), **options)


def balanced(classes):
    masks = tensors(range(TRAIN), classes)[1].numpy()
    return torch.tensor(
        compute_class_weight("balanced", classes=np.arange(classes), y=masks[masks != 255])
    ).float()


def squared_cross_entropy(logits, masks):
    return functional.cross_entropy(logits, masks, reduction="none") ** 2


# The form of the model's outputs, further settings, and torch's own loss.
CASES = {
    "plain": ("tensor", (), cross_entropy),
    "balanced": (
        "tensor",
        ("balance=weights", "loss.label_smoothing=0.1"),
        lambda x, y: cross_entropy(x, y, weight=balanced(3), label_smoothing=0.1),
    ),
    "aux": ("aux", (), lambda x, y: cross_entropy(x["out"], y) + 0.5 * cross_entropy(x["aux"], y)),
    "half": ("half", (), lambda x, y: cross_entropy(functional.interpolate(x, 12, mode="bilinear"), y)),
    "single": ("single", (), binary),
    "single_bce": (
        "single",
        ("loss=bce", "balance=weights"),
        lambda x, y: binary(x, y, pos_weight=balanced(2)[1] / balanced(2)[0]),
    ),
    "own_mean": (
        "tensor",
        use("loss", "torch.nn.functional.cross_entropy", "ignore_index=255"),
        cross_entropy,
    ),
    "own_per_pixel": (
        "tensor",
        use("loss", f"{__name__}.squared_cross_entropy"),
        lambda x, y: (cross_entropy(x, y, reduction="none")[y != 255] ** 2).mean(),
    ),
}


ACCUMULATED = ("batch=2", "accumulation=3")


@pytest.mark.parametrize(
    ("case", "batches"), [("plain", ("batch=6", "engine=plain")), *((case, ACCUMULATED) for case in CASES)]
)
def test_the_losses_are_those_of_a_plain_loop(train, device, folders, case, batches):
    form, overrides, loss_of = CASES[case]
    classes = 2 if form == "single" else 3
    trained = train(*folders[classes], *pointwise(form), *SGD, *overrides, *batches, f"device={device}")

    model, losses = seeded(lambda: Pointwise(3, classes, form)), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    images, masks = tensors(range(TRAIN), classes)
    for rows in torch.arange(TRAIN).split(6) * 2:
        (loss := loss_of(model(images[rows]), masks[rows])).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert trained.series("train", "loss") == pytest.approx(losses, rel=1e-4)
    torch.testing.assert_close(trained.weights, model.state_dict(), atol=1e-5, rtol=1e-4)
    images, masks = tensors(range(TRAIN, TRAIN + VAL), classes)
    outputs = model(images)
    val_loss = cross_entropy(outputs["out"], masks) if form == "aux" else loss_of(outputs, masks)
    assert trained.metrics.val_loss == pytest.approx(val_loss.item(), rel=1e-4)
    assert trained.result.task == "segmentation"


@given(st.integers(2, 6), st.integers(0, 999))
def test_the_scores_are_scikit_learns(classes, seed):
    random = torch.Generator().manual_seed(seed)
    logits, masks = (
        torch.randn(2, classes, 2, 3, generator=random),
        torch.randint(classes, (2, 2, 3), generator=random),
    )
    masks[0, : seed % 3] = 255
    task = task_of(classes)
    scores = task.scores(task.observe(logits, masks))
    true, predicted = masks[masks != 255], logits.argmax(1)[masks != 255]
    each = metrics.jaccard_score(true, predicted, labels=true.unique(), average=None)
    assert scores == pytest.approx(
        {
            "iou": metrics.jaccard_score(true, predicted, average="macro"),
            "dice": metrics.f1_score(true, predicted, average="macro"),
            "pixel_accuracy": metrics.accuracy_score(true, predicted),
            **{f"iou_{number}": iou for number, iou in zip(true.unique().tolist(), each, strict=True)},
        }
    )


def test_no_guesser_beats_the_baseline_and_the_best_reaches_it():
    torch.manual_seed(0)
    task, masks = task_of(2), (torch.rand(20, 50, 50) < 0.2).long()
    observed = [
        task.observe((torch.rand(20, 1, 50, 50) < share).float() - 0.5, masks)
        for share in (0, 0.03, 0.06, 0.2, 0.5, 1)
    ]
    assert max(task.scores(each)["iou"] for each in observed) == pytest.approx(
        task.baseline(observed[0]), abs=0.003
    )
    assert not any(task.has_learned(task.summarize(1, 20, each)) for each in observed)


def test_what_an_evaluation_keeps_does_not_grow_with_the_pixels():
    task = task_of(2, label_counts=torch.tensor([10_000 * 512**2, 0]))
    kept = task.observe(torch.zeros(1, 2, 512, 512), torch.zeros(1, 512, 512, dtype=torch.int64))
    assert 10_000 * sum(rows.nbytes for rows in kept.values()) < 40e6


def test_a_batch_in_which_nothing_counts_has_no_gradient():
    logits = torch.randn(2, 3, 4, 4, requires_grad=True)
    task_of(3).loss(logits, torch.full((2, 4, 4), 255)).backward()
    assert not logits.grad.any()


def test_the_unet_learns_and_its_masks_are_shown(train, device, folders):
    names = "dataset.names=[ground,red,green]"
    trained = train(
        *folders[3], *UNET, names, "lr=0.02", "epochs=8", "metrics=[precision]", f"device={device}"
    )
    (model := UNet(3, 3, 4, 1)).load_state_dict(trained.weights)
    images, masks = tensors(range(TRAIN, TRAIN + VAL))
    predicted, counts = model(images).argmax(1), masks != 255
    scores = trained.result.scores["val"]
    assert scores["iou"] == pytest.approx(
        metrics.jaccard_score(masks[counts], predicted[counts], average="macro")
    )
    assert scores["precision"] == pytest.approx(
        metrics.precision_score(masks[counts], predicted[counts], average="macro")
    )
    assert scores["iou"] > 0.7
    assert trained.result.learned

    ious = [
        metrics.jaccard_score(y[c], p[c], average="macro")
        for y, p, c in zip(masks, predicted, counts, strict=True)
    ]
    diagnostics, row = read_record(trained.folder.diagnostics_file, Diagnostics), int(np.argmin(ious))
    worst = diagnostics.mistakes[0]
    assert (worst.input, worst.detail) == (f"val/images/{TRAIN + row}.png", f"IoU {ious[row]:.2f}")
    image, drawn = (
        np.array(Image.open(io.BytesIO(base64.b64decode(x)))) for x in (worst.image, worst.predicted_mask)
    )
    np.testing.assert_array_equal(image, scene(TRAIN + row)[0])
    np.testing.assert_array_equal(drawn[..., :3], COLOURS[predicted[row]])
    np.testing.assert_array_equal(drawn[..., 3] > 0, predicted[row] > 0)
    assert (diagnostics.colours, len(diagnostics.typical)) == ({"red": "#800000", "green": "#008000"}, 4)


def test_a_model_that_learned_nothing_is_flagged(train, folders):
    result = train(*folders[3], *UNET, "lr=0").result
    assert result.learned is False
    assert "not clearly better than knowing nothing: iou" in " ".join(result.warnings)


@pytest.mark.parametrize("size", [(1, 1), (7, 13)])
def test_the_unet_takes_any_size(size):
    assert UNet(1, 5, width=8)(torch.zeros(2, 1, *size)).shape == (2, 5, *size)


@pytest.mark.parametrize("model", [("model=mlp",), pointwise("valid"), pointwise("single")])
def test_a_model_of_the_wrong_shape_is_refused(train, folders, model):
    assert "needs (14, 3, 12, 12). Use model=unet" in train(*folders[3], *model).result.reason


@pytest.mark.parametrize("form", ["floats", "minus_one"])
def test_a_users_float_images_are_used_as_they_are(train, device, form):
    data = (*use("dataset", "tests.support.masks.Scenes", f"form={form}", "val_share=0.2"), "batch=16")
    backend = ready(*data, *pointwise(), "shuffle=false", f"device={device}")
    images, masks = backend.step.prepare(backend.device.receive_batch(next(backend.data.train.batches(0))))
    rows = backend.data.train.inner._loader.dataset._split.rows
    expected = torch.utils.data.default_collate([Scenes()[row] for row in rows])
    torch.testing.assert_close([images.cpu(), masks.cpu()], expected, rtol=0, atol=0)
    assert (backend.task_choice.name, backend.task.classes) == ("segmentation", ["ground", "red", "green"])


def test_a_users_pil_images_are_made_square_and_learned(train):
    data = use("dataset", "tests.support.masks.Scenes", "form=pil")
    result = train(*data, *pointwise(), "augment=flip", "batch=4", "lr=0.05", "epochs=5").result
    assert (result.applied.input_shape, result.learned) == ((3, 16, 16), True)
    assert "stretched to 16x16" in " ".join(result.warnings)


@pytest.mark.parametrize(
    ("form", "message"), [("divided", "ToTensor divides"), ("smaller", "one height and width")]
)
def test_a_users_spoiled_masks_are_named(train, form, message):
    data = use("dataset", "tests.support.masks.Scenes", f"form={form}")
    assert message in train(*data, *pointwise(), "task=segmentation").result.reason


def test_resuming_is_bit_for_bit_with_every_augmentation(attempt, folders):  # noqa: F811
    flip = "transform={_target_:torchvision.transforms.v2.RandomVerticalFlip}"
    overrides = (
        *folders[3],
        *UNET,
        "epochs=2",
        "resized_crop=0.5",
        "randaugment=9",
        "cutmix=1",
        flip,
        "workers=0",
    )
    for stop in (2, 4):
        attempt("broken", *overrides, stop=stop)
    resumed = attempt("broken", *overrides)
    assert resumed.result.resumed_at_steps == [2, 4]
    assert_same(resumed, attempt("whole", *overrides))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_doctor_passes_it(device, folders, precision):
    overrides = (
        *folders[3],
        *UNET,
        "accumulation=2",
        "cutmix=1",
        f"precision={precision}",
        f"device={device}",
    )
    found = check_step(spec_of(*small(*overrides)))
    assert found.passed, found.verdict


def test_it_is_profiled_and_trains_in_half_precision(train, device, folders):
    trained = train(*folders[3], *UNET, "precision=fp16", "epochs=2", "profile=true", f"device={device}")
    assert math.isfinite(trained.result.scores["val"]["iou"])
    assert trained.result.applied.output_dtype == "float16"
    assert read_record(trained.folder.profile_file, Profile).layers


def test_the_list_of_torchvisions_models_is_whole():
    assert sorted(SEGMENTERS) == torchvision.models.list_models(torchvision.models.segmentation)


def test_torchvisions_model_downloads_nothing_and_trains_its_auxiliary_head(train, folders, monkeypatch):
    monkeypatch.setattr(
        torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: pytest.fail("download")
    )
    backend = ready(*folders[3], "model=deeplabv3_mobilenet_v3_large", "model.aux_loss=true", "batch=2")
    backend.step.accumulate([next(backend.data.train.batches(0))])
    assert backend.model.aux_classifier[-1].weight.grad.any()
    assert len(backend.model.classifier[-1].weight) == 3


def test_published_weights_get_new_heads(publish, folders):  # noqa: F811
    weights = trained_once(LRASPP, weights_backbone=None)
    publish(LRASPP, weights)
    with pytest.warns(match="trained on 520-pixel images"):
        model = ready(*folders[3], f"model={LRASPP}", "model.pretrained=true", "model.freeze=true").model
    heads = [
        f"classifier.{side}_classifier.{name}" for side in ("low", "high") for name in ("weight", "bias")
    ]
    assert [key for key, value in model.state_dict().items() if not torch.equal(value, weights[key])] == heads
    assert [name for name, parameter in model.named_parameters() if parameter.requires_grad] == heads
