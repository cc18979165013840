"""A classifier's scores mean something, or the trial says why they do not."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import TensorDataset

from runner.tasks.classification import Classification
from tests.support import custom
from tests.support.custom import X, Y, use

POINTS = (*use("dataset", "points"), *use("model", "linear"), "batch=8")


def scored(labels, predictions, classes, loss=None):
    labels, predictions = torch.tensor(labels), torch.tensor(predictions)
    task = Classification(loss or nn.CrossEntropyLoss(), list(map(str, range(classes))), labels.bincount())
    return task, task.summarize(1.0, len(labels), {"label": labels, "prediction": predictions})


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1), st.sampled_from([-100, 0]))
def test_scores_equal_a_count_by_hand_and_leave_out_the_ignored_label(pairs, ignored):
    counted = [pair for pair in pairs if pair[0] != ignored] or [(1, 1)]
    pairs = [pair for pair in pairs if pair[0] == ignored] + counted
    _, score = scored(*zip(*pairs, strict=True), 4, nn.CrossEntropyLoss(ignore_index=ignored))
    labels = [label for label, _ in counted]
    recalls = [counted.count((label, label)) / labels.count(label) for label in set(labels)]
    assert score.accuracy == sum(label == answer for label, answer in counted) / len(counted)
    assert score.values["balanced_accuracy"] == pytest.approx(sum(recalls) / len(recalls))
    assert score.confusion.tolist() == [
        [counted.count((row, column)) for column in range(4)] for row in range(4)
    ]


def test_a_model_that_finds_the_rare_class_has_learned_though_its_accuracy_is_below_the_majoritys():
    labels = [0] * 950 + [1] * 50
    task, weighted = scored(labels, [0] * 810 + [1] * 140 + [1] * 42 + [0] * 8, 2)
    assert (weighted.accuracy, weighted.baseline, task.has_learned(weighted)) == (0.852, 0.95, True)
    assert task.has_learned(scored(labels, [0] * 1000, 2)[1]) is False


@pytest.mark.parametrize("shares", [[0.5, 0.5], [0.95, 0.05], [0.1] * 10])
def test_guessing_is_seldom_taken_for_learning(shares):
    generator, verdicts = torch.Generator().manual_seed(0), []
    for _ in range(200):
        labels = torch.multinomial(torch.tensor(shares), 300, True, generator=generator).tolist()
        task, score = scored(
            labels, torch.randint(len(shares), (300,), generator=generator).tolist(), len(shares)
        )
        verdicts.append(task.has_learned(score))
    assert sum(verdicts) <= 8


def many_classes():
    return TensorDataset(X, Y), TensorDataset(X + 1, Y)


def test_many_classes_cost_no_matrix_of_their_square(train):
    data = use("dataset", f"{__name__}.many_classes", "num_classes=20000")
    trained = train(*data, *use("model", "linear"), "batch=8", "epochs=2", "checkpoint_every=1e-9")
    assert trained.metrics.peak_memory_bytes < 100e6  # The matrix would take 1.6 GB.
    assert trained.folder.resume_file.stat().st_size < 3e6


def ending_in(in_features, num_classes, last):
    return nn.Sequential(custom.linear(in_features, num_classes), getattr(nn, last)(dim=-1))


@pytest.mark.parametrize(
    ("loss", "last", "message"),
    [
        ("NLLLoss", "Identity", "takes log-probabilities"),
        ("NLLLoss", "Softmax", "takes log-probabilities"),
        ("KLDivLoss", "Identity", "takes log-probabilities"),
        ("functional.nll_loss", "Identity", "takes log-probabilities"),
        ("BCELoss", "Identity", "takes probabilities"),
        ("NLLLoss", "LogSoftmax", None),
        ("BCELoss", "Softmax", None),
    ],
)
def test_a_loss_that_cannot_take_the_models_outputs_is_refused_before_the_first_update(
    train, loss, last, message
):
    model = use("model", f"{__name__}.ending_in", f"last={last}")
    result = train(*POINTS, *model, *use("loss", f"torch.nn.{loss}")).result
    if message:
        assert (result.status, result.metrics.steps, message in result.reason) == ("error", 0, True)
    else:
        assert result.status == "ok", result.reason


def own_nll(logits, labels):
    return -logits.gather(1, labels[:, None]).mean()


def test_other_losses_that_misread_the_outputs_get_a_warning(train):
    unbounded = train(*POINTS, *use("loss", f"{__name__}.own_nll"), "lr=3", "epochs=3").result
    assert any("no minimum" in sentence for sentence in unbounded.warnings)
    twice = train(*POINTS, *use("model", f"{__name__}.ending_in", "last=Softmax")).result
    assert any("applies again" in sentence for sentence in twice.warnings)


def noise():
    return TensorDataset(torch.randn(400, 200), torch.arange(400) % 2)


def detached(logits, labels):
    return nn.functional.cross_entropy(logits.detach() + 0 * logits, labels)


@pytest.mark.parametrize(
    ("overrides", "advice"),
    [
        (("epochs=6", "lr=0.01"), "It does fit the training data"),
        (use("loss", f"{__name__}.detached"), "Its first gradient was zero"),
        (("lr=1e-6",), "Train longer or change lr"),
    ],
)
def test_a_model_at_chance_is_told_the_likely_cause_alone(train, overrides, advice):
    data = (*use("dataset", f"{__name__}.noise"), "dataset.limit=320", "model.hidden=[16]", "batch=16")
    (sentence,) = [each for each in train(*data, *overrides).result.warnings if "at chance" in each]
    assert advice in sentence
    assert ("Train longer" in sentence) == ("Train longer" in advice)
