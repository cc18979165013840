"""Each task on arrays, against a forward pass by hand and scikit-learn's scores."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from torch import nn

import runner
from runner import RequestError
from tests.inference.conftest import finished

X, NEW = np.random.default_rng(0).normal(size=(2, 60, 4)).astype(np.float32)
NEW = NEW + 1
TARGETS = {
    "regression": lambda x: 1000 + 50.5 * x[:, 0],
    "multilabel": lambda x: (x[:, :3] > 0.5).astype(int),
    "classification": lambda x: np.where(x[:, 0] > 0.5, "yes", "no"),
}


def single_logit(in_features):
    return nn.Sequential(nn.Flatten(), nn.Linear(in_features, 1))


def on_arrays(root, task, *overrides):
    np.savez(
        root / "data.npz",
        x_train=X[:40],
        y_train=TARGETS[task](X[:40]),
        x_val=X[40:],
        y_val=TARGETS[task](X[40:]),
    )
    np.savez(root / "new.npz", x=NEW, y=TARGETS[task](NEW))
    model = overrides or ("model.hidden=[]",)
    trained = finished(root, "dataset=npz", f"dataset.path={root / 'data.npz'}", *model, "batch=16")
    assert trained.result.task == task
    weights = trained.weights
    return trained, (torch.from_numpy(NEW) @ weights["1.weight"].T + weights["1.bias"]).double()


@pytest.fixture(scope="module")
def regression(tmp_path_factory):
    root = tmp_path_factory.mktemp("regression")
    return root, *on_arrays(root, "regression")


def test_numbers_come_in_their_own_units_by_trainings_scale(regression, evaluate):
    root, trained, outputs = regression
    learned = TARGETS["regression"](X[:40]).astype(float)
    expected = outputs[:, 0].numpy() * learned.std() + learned.mean()
    answers = runner.load(trained.folder.path).predict(root / "new.npz")
    assert list(answers.input) == list(range(60))
    np.testing.assert_allclose(answers.prediction, expected, rtol=1e-6)
    assert evaluate(trained) == trained.result.scores
    rmse = metrics.mean_squared_error(TARGETS["regression"](NEW), expected) ** 0.5
    assert evaluate(trained, f"dataset.path={root / 'new.npz'}")["all"]["rmse"] == pytest.approx(rmse, 1e-5)


def test_each_label_has_its_probability(tmp_path, evaluate):
    trained, outputs = on_arrays(tmp_path, "multilabel")
    answers = runner.load(trained.folder.path).predict(NEW)
    np.testing.assert_allclose(answers.filter(like="probability"), outputs.sigmoid(), atol=1e-6)
    assert evaluate(trained) == trained.result.scores
    auroc = metrics.roc_auc_score(TARGETS["multilabel"](NEW), outputs)
    assert evaluate(trained, "dataset.path=new.npz")["all"]["auroc"] == pytest.approx(auroc)


def test_a_single_logit_names_one_of_two_classes(tmp_path, evaluate):
    trained, outputs = on_arrays(
        tmp_path, "classification", "model=lenet", f"model._target_={__name__}.single_logit"
    )
    answers = runner.load(trained.folder.path).predict(torch.from_numpy(NEW))
    assert list(answers.prediction) == list(np.where(outputs[:, 0] > 0, "yes", "no"))
    np.testing.assert_allclose(answers.probability, outputs[:, 0].abs().sigmoid(), atol=1e-6)
    accuracy = metrics.accuracy_score(TARGETS["classification"](NEW), answers.prediction)
    assert evaluate(trained, "dataset.path=new.npz")["all"]["accuracy"] == accuracy


@pytest.fixture(scope="module")
def loaded(regression):
    model = runner.load(regression[1].folder.path)
    return model, model.predict(NEW).prediction.to_numpy()


@given(st.lists(st.integers(0, 59), min_size=1, max_size=40))
def test_an_answer_does_not_depend_on_the_other_rows(loaded, rows):
    model, expected = loaded
    np.testing.assert_allclose(model.predict(NEW[rows]).prediction, expected[rows], rtol=1e-7)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (NEW[:, :3], r"input 0: it has the shape \(3,\), and the model takes \(4,\)"),
        ([NEW[0], NEW[1] * np.nan], "input 1: it has NaN"),
        ({"a": 1}, "input 0: it is a dict"),
    ],
)
def test_an_input_that_does_not_fit_is_named(loaded, inputs, message):
    with pytest.raises(RequestError, match=message):
        loaded[0].predict(inputs)


@pytest.mark.parametrize(
    "convert",
    [
        lambda pixels: pixels[..., 0],
        lambda pixels: pixels / 255,
        lambda pixels: pixels.astype(np.float32).transpose(0, 3, 1, 2),
        lambda pixels: pixels[..., 0].astype(np.uint16) * 13,
        lambda pixels: (pixels - 100.5) / 70,
        lambda pixels: pixels[:, 0, :, 0].astype(np.int32),
    ],
    ids=["grey", "fractions", "floats to 255", "12 bits", "not pixels", "whole numbers"],
)
def test_arrays_of_any_kind_are_prepared_as_in_training(tmp_path, evaluate, convert):
    x, y = convert(np.random.default_rng(0).integers(0, 256, (24, 8, 8, 3), np.uint8)), np.arange(24) % 3
    np.savez(
        tmp_path / "data.npz", x_train=x[:15], y_train=y[:15], x_val=x[15:], y_val=y[15:], classes=list("cab")
    )
    np.savez(tmp_path / "val.npz", x=x[15:], y=y[15:])
    trained = finished(tmp_path, "dataset=npz", f"dataset.path={tmp_path / 'data.npz'}")
    assert evaluate(trained, "dataset.path=val.npz") == {"all": trained.result.scores["val"]}
