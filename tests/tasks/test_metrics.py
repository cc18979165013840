"""`metrics` equal scikit-learn's and SciPy's, however the predictions are batched."""

import math
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as sk
from torch import nn

from runner.errors import RequestError
from runner.spec.scores import KNOWN_SCORES
from runner.sweep.preflight import fetch_data
from runner.tasks import Score, Task
from runner.tasks.named_metrics import build_named_metric
from runner.tasks.scoring import Scoring
from runner.tasks.segmentation import Segmentation
from tests.support import spec_of, targets
from tests.support.custom import use
from tests.support.targets import TRAIN

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
few = settings(max_examples=20)
drawn = given(seed=st.integers(0, 999), samples=st.integers(2, 30), batch=st.integers(1, 31))

AVERAGED = {
    "precision": sk.precision_score,
    "recall": sk.recall_score,
    "f1": sk.f1_score,
    "dice": sk.f1_score,
    "iou": sk.jaccard_score,
}
OF_ANSWERS = {"accuracy": sk.accuracy_score, "mcc": sk.matthews_corrcoef, "kappa": sk.cohen_kappa_score}
OF_RANKINGS = {"auroc": sk.roc_auc_score, "average_precision": sk.average_precision_score}
OF_NUMBERS = {
    "mse": sk.mean_squared_error,
    "rmse": sk.root_mean_squared_error,
    "mae": sk.mean_absolute_error,
    "mape": sk.mean_absolute_percentage_error,
    "r2": sk.r2_score,
    "explained_variance": sk.explained_variance_score,
    "pearson": lambda true, predicted: stats.pearsonr(true, predicted).statistic,
    "spearman": lambda true, predicted: stats.spearmanr(true, predicted).statistic,
}


def assert_computed(expected, arguments, predictions, true, batch, tolerance=1e-6):
    for name, value in expected.items():
        metric = build_named_metric(name, arguments)
        for rows in zip(*(torch.as_tensor(each).split(batch) for each in (predictions, true)), strict=True):
            metric.update(*rows)
        assert float(metric.compute()) == pytest.approx(value, rel=1e-6, abs=tolerance, nan_ok=True), name


def mean_of_defined(score, true, probabilities):
    columns = [pair for pair in zip(true.T, probabilities.T, strict=True) if len(set(pair[0])) == 2]
    return np.mean([score(*pair) for pair in columns]) if columns else math.nan


def test_every_name_has_a_reference():
    added = {name for name, score in KNOWN_SCORES.items() if score.added_for}
    assert added == {*AVERAGED, *OF_ANSWERS, *OF_RANKINGS, *OF_NUMBERS, "top5_accuracy", "exact_match"}


@few
@drawn
def test_several_classes_of_which_some_are_missing(seed, samples, batch):
    random = np.random.default_rng(seed)
    probabilities, true = random.dirichlet(np.ones(7), samples), random.integers(0, 5, samples)
    answers, marks = probabilities.argmax(1), np.eye(7)[true]
    expected = {name: score(true, answers, average="macro") for name, score in AVERAGED.items()}
    expected |= {name: score(true, answers) for name, score in OF_ANSWERS.items()}
    expected |= {name: mean_of_defined(score, marks, probabilities) for name, score in OF_RANKINGS.items()}
    expected["top5_accuracy"] = sk.top_k_accuracy_score(true, probabilities, k=5, labels=range(7))
    assert_computed(expected, {"task": "multiclass", "num_classes": 7}, probabilities, true, batch)


@few
@drawn
def test_two_classes_with_ties(seed, samples, batch):
    random = np.random.default_rng(seed)
    probabilities, true = random.integers(0, 5, samples) / 4, random.integers(0, 2, samples)
    expected = {name: score(true, probabilities > 0.5) for name, score in (AVERAGED | OF_ANSWERS).items()}
    expected |= {
        name: mean_of_defined(score, true[:, None], probabilities[:, None])
        for name, score in OF_RANKINGS.items()
    }
    assert_computed(expected, {"task": "binary"}, probabilities, true, batch)


@few
@drawn
def test_several_labels(seed, samples, batch):
    random = np.random.default_rng(seed)
    probabilities, true = random.random((samples, 3)), (random.random((samples, 3)) < [0.5, 0.3, 0.05]) * 1
    answers = probabilities > 0.5
    expected = {name: score(true, answers, average="macro") for name, score in AVERAGED.items()}
    expected |= dict.fromkeys(["accuracy", "exact_match"], sk.accuracy_score(true, answers))
    expected |= {name: mean_of_defined(score, true, probabilities) for name, score in OF_RANKINGS.items()}
    assert_computed(expected, {"task": "multilabel", "num_labels": 3}, probabilities, true, batch)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-4, 0.01), (3, 1e8)])
def test_numbers_in_any_units(scale, shift):
    random = np.random.default_rng(0)
    true = random.integers(1, 9, (40, 2)) * 1.0
    true, predicted = (each * scale + shift for each in (true, (true + random.normal(size=(40, 2))).round()))
    pairs = list(zip(true.T, predicted.T, strict=True))
    expected = {name: np.mean([score(*pair) for pair in pairs]) for name, score in OF_NUMBERS.items()}
    assert_computed(expected, {"num_outputs": 2}, predicted, true, 7, tolerance=0)


def test_spearman_with_many_ties():
    random = np.random.default_rng(0)
    true = random.integers(0, 2, 150_000) * 1.0
    predicted = true + random.normal(size=len(true))
    assert_computed({"spearman": stats.spearmanr(true, predicted).statistic}, {}, predicted, true, 50_000)


def profit(predictions, true):
    return float(((predictions > 0.5) * (3.0 * true - 1)).sum())


def linear_outputs(trained, kind):
    inputs, true = targets.arrays(kind)
    weight, bias = trained.weights.values()
    return inputs[TRAIN:] @ weight.T + bias, true[TRAIN:]


def test_a_trial_reports_named_and_own_metrics(train, device):
    listed = (
        f"[F1,auroc,accuracy,{__name__}.profit,sklearn.metrics.brier_score_loss,torchmetrics.Specificity,"
        "{name:f2,_target_:torchmetrics.FBetaScore,beta:2.0}]"
    )
    trained = train(
        *targets.use("binary"), f"metrics={listed}", "monitor=f2", "lr=0.1", "batch=7", f"device={device}"
    )
    logits, true = linear_outputs(trained, "binary")
    probabilities, answers = logits[:, 0].sigmoid(), logits[:, 0] > 0
    expected = {
        "f2": sk.fbeta_score(true, answers, beta=2),
        "f1": sk.f1_score(true, answers),
        "auroc": sk.roc_auc_score(true, probabilities),
        "profit": profit(probabilities, true),
        "brier_score_loss": sk.brier_score_loss(true, probabilities),
        "specificity": sk.recall_score(true, answers, pos_label=0),
    }
    scores = trained.result.scores["val"]
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert list(scores)[:2] == ["loss", "f2"]
    assert trained.result.monitor.model_dump() == {"name": "f2", "higher_is_better": True}
    assert trained.series("val", "auroc") == [scores["auroc"]]


def test_numbers_are_scored_in_their_own_units(train, device, tmp_path):
    inputs, values = (each.numpy() for each in targets.arrays("numbers"))
    values = values.astype(np.float64) * 50 + 1e7
    parts = {"x_train": inputs[:TRAIN], "y_train": values[:TRAIN], "x_val": inputs[TRAIN:]}
    np.savez(tmp_path / "data.npz", **parts, y_val=values[TRAIN:])
    data = ("dataset=npz", f"dataset.path={tmp_path / 'data.npz'}", f"data_dir={tmp_path}", "model.hidden=[]")
    with pytest.raises(RequestError, match="f1 is not a score for numbers"):
        fetch_data([spec_of("model=mlp", *data, "monitor=f1")], print)
    listed = "metrics=[explained_variance,{name:own,_target_:torchmetrics.MeanSquaredError,squared:false}]"
    scores = train(*data, listed, "monitor=mse", f"device={device}").result.scores["val"]
    each = [value for name, value in scores.items() if name.startswith("rmse_")]
    assert scores["mse"] == pytest.approx(np.mean(np.square(each)))
    assert scores["own"] == pytest.approx(scores["rmse"])
    assert 25 < scores["rmse"] < 100


def test_a_language_model_is_scored_by_token(train, tmp_path):
    (tmp_path / "text.txt").write_text("To be, or not to be, that is the question. " * 40)
    model = ("model=gpt", "model.layers=1", "model.width=8", "model.heads=2", "dataset.context=8")
    listed = "metrics=[top5_accuracy,perplexity,{name:micro,_target_:torchmetrics.F1Score,average:micro}]"
    scores = train(*model, "dataset=text", f"dataset.path={tmp_path / 'text.txt'}", listed).result.scores[
        "val"
    ]
    assert scores["micro"] == pytest.approx(scores["accuracy"])
    assert scores["top5_accuracy"] > scores["accuracy"]


def test_masks_are_scored_by_pixel_without_the_ignored_ones():
    random, described = np.random.default_rng(0), Mock(names=list("abc"))
    logits, masks = random.normal(size=(5, 3, 4, 4)), random.choice([0, 1, 2, 255], (5, 4, 4))
    scoring = Scoring(spec_of("metrics=[f1,kappa]"), Segmentation(nn.CrossEntropyLoss(), described))
    for rows in zip(torch.tensor(logits).split(2), torch.tensor(masks).split(2), strict=True):
        scoring.update(*rows)
    scores = scoring.complete(Score({"loss": 1, "iou": 1}, 5)).values
    pixels = masks[masks != 255], logits.argmax(1)[masks != 255]
    assert scores["f1"] == pytest.approx(sk.f1_score(*pixels, average="macro"))
    assert scores["kappa"] == pytest.approx(sk.cohen_kappa_score(*pixels), abs=1e-6)


class Bare(Task):
    def model_arguments(self):
        return {"num_classes": 1}

    def loss(self, outputs, true):
        return nn.functional.mse_loss(outputs[:, 0], true.float())


class GivesLogits(Bare):
    def metric_arguments(self):
        return {"task": "binary"}


def own(task, kind):
    return (*targets.use(kind), *use("task", f"{__name__}.{task}"))


def test_a_task_that_knows_nothing_of_metrics(train):
    trained = train(*own("Bare", "number"), "metrics=[rmse,spearman]", "batch=7")
    predicted, true = linear_outputs(trained, "number")
    assert trained.result.scores["val"]["rmse"] == pytest.approx(math.sqrt(trained.metrics.val_loss))
    assert trained.result.scores["val"]["spearman"] == pytest.approx(
        OF_NUMBERS["spearman"](true, predicted[:, 0])
    )


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ((*own("GivesLogits", "binary"), "metrics=[f1]"), "f1 needs probabilities"),
        ((*own("Bare", "binary"), "metrics=[f1]"), "Give Bare a method metric_arguments"),
        ((*own("Bare", "number"), "monitor=min:los"), "Did you mean 'loss'"),
        ((*own("Bare", "number"), "monitor=gain"), "monitor=max:gain or monitor=min:gain"),
        ((*targets.use("number"), "metrics=[f1]"), "f1 is not a score for numbers"),
        ((*targets.use("binary"), "metrics=[top5_accuracy]"), "more than 5 classes"),
        (("metrics=[{_target_:torchmetrics.F1Score,average:none}]",), "gave 10 numbers"),
        (("metrics=[torchmetrics.F1Scor]",), "Did you mean 'F1Score'"),
    ],
)
def test_what_only_a_trial_can_see_is_explained(train, overrides, words):
    assert words in train(*overrides).result.reason


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("metrics=[f1,auc]", "Did you mean 'auroc'"),
        ("metrics=[rmse]", "rmse is not a score for classes"),
        ("metrics=[3]", "should list names"),
        ("metrics=[a.score,b.score]", "Two metrics are called 'score'"),
        ("metrics=[mine.loss]", "cannot be called 'loss'"),
        ("monitor=val_loss", "Did you mean 'loss'"),
        ("monitor=perplexity", "not a score for classes"),
        ("objective=sped", "Did you mean 'speed'"),
        ("objective=r2", "not a score for classes"),
        ("patience=0", "greater than or equal to 1"),
        ("ema=1", "less than 1"),
    ],
)
def test_a_wrong_name_is_refused_before_any_trial(setting, words):
    with pytest.raises(RequestError, match=words):
        spec_of(setting)
