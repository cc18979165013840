"""Samples, inputs and outputs of any shape train without a task of the user's, as a plain loop does."""

import pytest
import torch
from torch.nn import functional

import runner
from runner.tools.doctor.probes import check_step
from tests.ports.conftest import resume  # noqa: F401
from tests.ports.plain import Plain, seeded, warned
from tests.support import odd, small, spec_of
from tests.support.odd import ROWS, X, Y, use

SGD = (
    "optimizer=sgd",
    "scheduler=constant",
    "lr=0.2",
    "shuffle=false",
    "epochs=2",
    "batch=10",
    "log_every=1",
)
FIRST_CLASS = (
    *use("task", "loss_of_first_class"),
    *use("dataset", "samples", "shape=pair"),
    *use("model", "One"),
)


def settings(shape, model, *others):
    return (*use("dataset", "samples", f"shape={shape}"), *use("model", model), *SGD, *others)


def plainly(loss=functional.cross_entropy, outputs=3, rows=ROWS):
    model = seeded(lambda: odd.One(outputs))
    plain = Plain(model, torch.optim.SGD(model.parameters(), 0.2, momentum=0.9), batch=10)
    return plain.fit((rows[:24], rows[24:]), lambda batch: loss(model(batch[0]), batch[1]), epochs=2)


def accuracy(plain):
    return pytest.approx((plain.model(X[24:]).argmax(1) == Y[24:]).float().mean().item())


@pytest.mark.parametrize(
    ("shape", "model", "others"),
    [
        ("pair", "One", ["+model.returns=tuple"]),
        ("pair", "One", ["+model.returns=twice", "+task.output=0"]),
        ("dict", "One", ["+model.returns=dict"]),
        ("dict", "Whole", ["+model.returns=object"]),
        ("named", "One", ["+dataset.target=kind", "+dataset.ignore=id"]),
        ("halves", "Two", ["batch=5", "accumulation=2"]),
        ("nested", "Two", []),
        ("keyed_halves", "Two", []),
        ("numbered", "One", ["+dataset.target=1", "+dataset.ignore=[-1]"]),
        ("one_hot", "One", []),
        ("ragged", "Summing", []),
        ("ragged", "Summing", ["+dataset.collate=tests.support.odd.sort_and_pad"]),
        ("with_lengths", "Summing", []),
        ("own_collate", "Summing", []),
        ("words", "Parsing", []),
    ],
)
def test_a_classifier_trains_scores_and_predicts(train, shape, model, others):
    trained, plain = train(*settings(shape, model, *others)), plainly()
    plain.assert_matches(trained)
    assert (trained.result.task, trained.metrics.val_accuracy) == ("classification", accuracy(plain))
    assert not [each for each in trained.result.warnings if not any(map(each.count, ("short", "chance")))]

    (trained.folder.path / "result.json").write_text(trained.result.model_dump_json())
    (trained.folder.path / "config.yaml").write_text(str(trained.result.config).replace("None", "null"))
    given = odd.samples(shape)[1]
    given = [sample[0] for sample in given] if shape in ("pair", "numbered") else given
    answers = runner.load(trained.folder.path, weights="last").predict(given)
    expected = plain.model(X[24:]).softmax(1).amax(1).tolist()
    assert answers["probability"].tolist() == pytest.approx(expected, rel=1e-4)


def test_padding_that_the_model_is_not_told_of_is_named(train):
    trained = train(*settings("ragged", "Blind"))
    plainly().assert_matches(trained)
    assert warned(trained, "padded with zeros")


@pytest.mark.parametrize(
    ("shape", "model", "task"),
    [
        ("keyed_halves", "Optional", "classification"),
        ("halves", "Optional", "classification"),
        ("pair", "EitherOr", "classification"),
        ("one_hot", "EitherOr", "classification"),
        ("dict", "InParts", "model_loss"),
    ],
)
def test_a_models_own_loss_is_used_and_its_predictions_are_scored(train, device, shape, model, task):
    trained, plain = train(*settings(shape, model, f"device={device}")), plainly(odd.smoothed)
    plain.assert_matches(trained, 1e-3)
    assert (trained.result.task, "the loss is" in trained.result.applied.task_reason) == (task, True)
    assert trained.metrics.val_accuracy == (accuracy(plain) if task == "classification" else None)


def test_a_named_task_keeps_its_own_loss(train):
    plainly().assert_matches(train(*settings("keyed_halves", "Optional", "task=classification")))


@pytest.mark.parametrize("model", ["Two", "Squeezing"])
def test_a_regressor_gets_its_targets_in_the_shape_that_it_was_written_for(train, model):
    rows = [(x, x.sum()) for x in X]
    plain = plainly(lambda outputs, targets: functional.mse_loss(outputs[:, 0], targets), 1, rows)
    trained = train(*settings("amounts", model))
    plain.assert_matches(trained, 1e-3)
    assert trained.result.scores["val"]["rmse"] == pytest.approx(plain.val_losses[-1] ** 0.5, 1e-3)


@pytest.mark.parametrize("shape", ["unlabelled", "pair"])
def test_a_model_that_needs_no_targets(train, shape):
    trained = train(*settings(shape, "Reconstructing"))
    plainly(functional.mse_loss, rows=[(x, x[:3]) for x in X]).assert_matches(trained)
    assert (trained.result.task, trained.result.learned) == ("model_loss", True)


@pytest.mark.parametrize(
    ("shape", "model", "others", "message"),
    [
        ("pair", "One", ["+model.returns=twice"], "+task.output=0"),
        ("pair", "One", ["+model.returns=twice", "+task.output=logits"], "names none"),
        ("pair", "Regularised", [], "task=classification to train on the first"),
        ("pair", "Reconstructing", ["task=classification"], "No tensor has the predictions' shape"),
        ("pair", "EitherOr", ["batch=1"], "could be its loss or its prediction"),
        ("pair", "One", ["task=model_loss"], "holds no loss"),
        ("pair", "One", ["task=classification", "+task.denominator=samples"], "no use for task.denominator"),
        ("numbered", "One", [], "+dataset.target="),
        ("named", "One", ["task=classification"], "'features', 'kind', 'id'. Say which is the target"),
        ("named", "One", ["+dataset.target=kind"], "+dataset.ignore="),
        ("named", "One", ["+dataset.target=class"], "names 'class'"),
        ("named", "Two", ["+dataset.target=kind"], "needs left, right"),
        ("unlabelled", "One", [], "cannot tell what to learn"),
        ("ragged", "Summing", ["+dataset.collate=padded"], "Use stack, pad, list"),
        ("halves", "Two", ["framework=keras"], "framework=torch"),
    ],
)
def test_where_it_could_be_wrong_it_asks(train, shape, model, others, message):
    result = train(*settings(shape, model, *others)).result
    assert message in result.reason, result.reason


def test_a_loss_that_is_returned_and_not_used_is_named(train):
    assert warned(train(*settings("pair", "One", "+model.returns=penalised")), "which the loss leaves out")


def test_a_declared_denominator_gives_one_large_batch_and_its_lack_is_named(train, device):
    model = seeded(odd.One)
    plain = Plain(model, torch.optim.SGD(model.parameters(), 0.2, momentum=0.9), batch=12)
    plain.fit((ROWS[:24], ROWS[24:]), lambda batch: odd.loss_of_first_class(model, batch)[0], epochs=2)
    in_parts = (*FIRST_CLASS, *SGD, "batch=2", "accumulation=6", f"device={device}")
    declared = train(*in_parts, "+task.denominator=tests.support.odd.count_first_class")
    plain.assert_matches(declared, 1e-3)
    assert declared.result.scores["val"]["positive"] == pytest.approx((X[24:, 0] > 0).float().mean().item())
    assert (warned(declared, "denominator"), warned(train(*in_parts), "+task.denominator")) == (False, True)


def test_the_untrained_models_loss_tells_whether_anything_was_learned(train):
    noisy = (*FIRST_CLASS, *use("task", "noisy_loss"), *use("model", "normed"), *SGD, "batch=4")
    assert train(*noisy, "lr=0").result.learned is False  # Though BatchNorm's statistics have improved.
    assert train(*noisy, "lr=0.02", "epochs=8").result.learned

    trained = train(*settings("unlabelled", "Reconstructing", "lr=5e-5"), "batch=12")
    before = functional.mse_loss(seeded(odd.One)(X[24:]), X[24:, :3])
    assert warned(trained, f"the validation loss is {trained.metrics.val_loss:.3g}, against {before:.3g}")


@pytest.mark.parametrize(
    "overrides",
    [
        settings("ragged", "Summing", "+model.returns=object"),
        settings("keyed_halves", "Optional"),
        settings("words", "Parsing"),
        (*FIRST_CLASS, *SGD, "lr=0.02"),  # At a higher rate it diverges, which enlarges any rounding.
    ],
    ids=["padded", "own loss", "strings", "function"],
)
def test_the_tools_work_on_them(train, resume, device, overrides):  # noqa: F811
    overrides = (*overrides, "shuffle=true", "batch=4", f"device={device}")
    whole = train(*overrides)
    # Two passes through each layer, and a third but for the first layer's inputs.
    assert whole.metrics.flops_per_sample == 2 * (2 * 4 * 5 + 3 * 5 * 3)
    torch.testing.assert_close(resume(*overrides, after=4).weights, whole.weights)
    recomputed = train(*overrides, "activations=recompute", "offload.blocks=[body]")
    torch.testing.assert_close(recomputed.weights, whole.weights)
    halved = train(*overrides, "precision=bf16")
    assert halved.metrics.val_loss == pytest.approx(whole.metrics.val_loss, rel=0.1)
    assert halved.metrics.val_loss != whole.metrics.val_loss
    check = check_step(spec_of(*small(*overrides)), list_operators=True)
    assert check.passed, check


def test_a_language_model_with_a_loss_of_its_own(train, tmp_path):
    (text := tmp_path / "text.txt").write_text("To be, or not to be, that is the question. " * 20)
    data = (
        "dataset=text",
        f"dataset.path={text}",
        "dataset.context=8",
        *use("model", "Bigram"),
        "++model.task=text",
    )
    own, ours = (
        train(*data, *SGD, *others) for others in ([], ["task=language_model", "+model.is_lazy=false"])
    )
    torch.testing.assert_close(own.weights, ours.weights)
    assert own.metrics.val_accuracy == ours.metrics.val_accuracy
    assert (own.result.task, "the loss is" in own.result.applied.task_reason) == ("language_model", True)


def test_masks_in_dicts_are_segmented(train):
    trained = train(*use("dataset", "masks"), "model=unet", "batch=4")
    assert (trained.result.status, trained.result.task) == ("ok", "segmentation"), trained.result.reason
