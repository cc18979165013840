"""Regression, labels and a single logit train as plain PyTorch does, and score as scikit-learn does."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn import metrics
from torch import nn
from torch.nn import functional

from runner.records.diagnostics import Diagnostics
from runner.records.files import read_record
from runner.records.profile import Profile
from runner.records.targets import TargetInfo
from runner.tasks.multilabel import Multilabel
from runner.tasks.ranking import Ranking
from runner.tasks.regression import Regression
from runner.tools.doctor.probes import check_step
from tests.ports.plain import Plain, seeded
from tests.support import small, spec_of, targets
from tests.support.targets import TRAIN, VAL

SGD = ("optimizer=sgd", "scheduler=constant", "lr=0.1", "shuffle=false", "epochs=3", "log_every=1")
BCE = functional.binary_cross_entropy_with_logits
# The kind of targets, further settings, the task that is chosen, and torch's own loss.
CASES = {
    "number": ("number", (), "regression", functional.mse_loss),
    "numbers": ("numbers", (), "regression", functional.mse_loss),
    "mae": ("numbers", ("loss=mae",), "regression", functional.l1_loss),
    "huber": ("number", ("loss=huber",), "regression", functional.huber_loss),
    "labels": ("labels", (), "multilabel", BCE),
    "single_logit": ("binary", (), "classification", BCE),
    "single_logit_bce": ("binary", ("loss=bce",), "classification", BCE),
}


def linear(outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(5, outputs))


def stored(folder, kind, scale=1, shift=0, **options):
    """Overrides for an .npz of these data, and the validation part of it."""
    inputs, values = (each.numpy() for each in targets.arrays(kind, **options))
    values = values.astype(np.float64) * scale + shift
    file = folder / f"{kind}.npz"
    np.savez(file, x_train=inputs[:TRAIN], y_train=values[:TRAIN], x_val=inputs[TRAIN:], y_val=values[TRAIN:])
    return ("dataset=npz", f"dataset.path={file}", f"data_dir={folder}", "model.hidden=[]"), inputs, values


def outputs_of(trained, inputs):
    weights = trained.weights
    return (
        functional.linear(torch.from_numpy(inputs), weights["1.weight"], weights["1.bias"]).double().numpy()
    )


@pytest.mark.parametrize("batches", [("batch=12",), ("batch=4", "accumulation=3", "engine=plain")])
@pytest.mark.parametrize("case", CASES)
def test_the_losses_are_those_of_a_plain_loop(train, device, case, batches):
    kind, overrides, task, loss = CASES[case]
    trained = train(*targets.use(kind), *SGD, *overrides, *batches, f"device={device}")

    model = seeded(lambda: linear(3 if kind in ("numbers", "labels") else 1))
    plain = Plain(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), batch=12)
    plain.fit(targets.datasets(kind), lambda b: loss(model(b[0]), b[1].float().view(len(b[1]), -1)), epochs=3)
    plain.assert_matches(trained, tolerance=1e-4)
    assert (trained.result.task, trained.result.learned) == (task, True)
    assert trained.result.applied.task_reason


@pytest.mark.parametrize("kind", ["number", "numbers"])
def test_regression_is_scored_in_the_targets_own_units(train, device, tmp_path, kind):
    data, inputs, values = stored(tmp_path, kind, scale=1000, shift=3e9)
    trained = train(*data, *SGD, "batch=12", f"device={device}")
    predicted = outputs_of(trained, inputs[TRAIN:]) * values[:TRAIN].std(0) + values[:TRAIN].mean(0)
    true = values[TRAIN:].reshape(VAL, -1)

    expected = {
        "rmse": metrics.root_mean_squared_error(true, predicted),
        "mae": metrics.mean_absolute_error(true, predicted),
        "r2": metrics.r2_score(true, predicted),
    }
    assert {name: trained.result.scores["val"][name] for name in expected} == pytest.approx(
        expected, rel=1e-4
    )
    assert trained.metrics.val_accuracy is None
    diagnostics = read_record(trained.folder.diagnostics_file, Diagnostics)
    np.testing.assert_allclose(diagnostics.scatters[0].predicted, predicted[:, 0], atol=0.1, rtol=0)
    worst = (abs(predicted - true) / true.std(0)).max(1).argmax()
    assert diagnostics.mistakes[0].input == str(TRAIN + worst)


def test_labels_are_scored_as_scikit_learn_scores_them(train, device, tmp_path):
    data, inputs, values = stored(tmp_path, "labels")
    trained = train(*data, *SGD, "batch=12", f"device={device}")
    logits, true = outputs_of(trained, inputs[TRAIN:]), values[TRAIN:]
    expected = {
        "auroc": metrics.roc_auc_score(true, logits),
        "average_precision": metrics.average_precision_score(true, logits),
        "f1": metrics.f1_score(true, logits > 0, average="macro"),
        "exact_match": metrics.accuracy_score(true, logits > 0),
    }
    assert {name: trained.result.scores["val"][name] for name in expected} == pytest.approx(expected)


@given(st.lists(st.tuples(st.integers(0, 5), st.booleans()), min_size=2, max_size=30))
def test_tied_scores_are_ranked_as_scikit_learn_ranks_them(samples):
    scores, true = zip(*samples, strict=True)
    ranking = Ranking.of(torch.tensor(scores), torch.tensor(true))
    assert (ranking is None) == (len(set(true)) == 1)
    assume(ranking)
    assert ranking.auroc == pytest.approx(metrics.roc_auc_score(true, scores))
    assert ranking.average_precision == pytest.approx(metrics.average_precision_score(true, scores))


@pytest.mark.parametrize("kind", ["number", "labels"])
def test_targets_that_ignore_the_inputs_are_flagged(train, tmp_path, kind):
    result = train(*stored(tmp_path, kind, is_noise=True)[0], *SGD, "batch=12").result
    assert result.learned is False
    assert any("knowing nothing" in sentence for sentence in result.warnings)


@pytest.mark.parametrize("kind", ["numbers", "labels"])
def test_luck_is_rarely_taken_for_learning_and_learning_is_seen(kind):
    info, generator = TargetInfo(kind=kind, names=["a", "b"]), torch.Generator().manual_seed(0)
    task = (Regression if kind == "numbers" else Multilabel)(nn.MSELoss(), info)

    def has_learned(correlation):
        true, noise = torch.randn(2, 200, 2, generator=generator)
        outputs = 0.3 * (correlation * true + (1 - correlation**2) ** 0.5 * noise)
        observed = task.observe(outputs, true if kind == "numbers" else (true > 0).float())
        return task.has_learned(task.summarize(1.0, 200, observed))

    assert sum(has_learned(0) for _ in range(100)) <= 5
    assert sum(has_learned(0.5) for _ in range(100)) >= 95


@pytest.mark.parametrize("kind", ["numbers", "labels", "binary"])
def test_they_can_be_profiled_counted_and_checked_in_half_precision(train, kind):
    settings = (*targets.use(kind), "batch=8", "precision=bf16")
    trained = train(*settings, "profile=true", "profiler.steps=1")
    assert trained.result.applied.output_dtype == "bfloat16"
    assert read_record(trained.folder.profile_file, Profile).layers
    assert trained.metrics.flops_per_sample > 0
    assert check_step(spec_of(*small(*settings)), False).passed


@pytest.mark.parametrize(
    ("kind", "overrides", "message"),
    [
        ("numbers", ("+model.num_classes=2",), "needs (batch, 3)"),
        ("number", ("loss.label_smoothing=0.1",), "are for classes"),
        ("number", ("balance=weights",), "needs samples with classes or labels"),
        ("number", ("target_accuracy=0.9",), "no score called accuracy"),
        ("number", ("task=classification",), "regression"),
        ("numbers", ("task=multilabel",), "not 0 or 1"),
        ("labels", ("task=classification",), "Return one class"),
    ],
)
def test_a_mismatch_gets_one_sentence(train, kind, overrides, message):
    result = train(*targets.use(kind), *overrides).result
    assert result.status == "error"
    assert message in result.reason
