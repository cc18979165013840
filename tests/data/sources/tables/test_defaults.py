"""The defaults for tables: where they apply, and that they score as well as linear models do."""

import numpy as np
import pytest
from sklearn import datasets
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from runner.records.outputs import TrialFolder
from runner.trial.trial import Trial
from tests.support import spec_of

TABLE = ("dataset=table", "dataset.path=a.csv")


def defaults(*overrides):
    spec = spec_of("model=mlp", *overrides)
    model = spec.model.arguments
    return (
        spec.epochs,
        spec.lr,
        spec.optimizer.arguments["weight_decay"],
        model["hidden"],
        model["activation"],
    )


def test_only_tables_have_other_defaults_and_the_users_values_win():
    assert defaults() == (4, 0.001, 0.01, [256, 128], "relu")
    assert defaults(*TABLE) == (30, 0.01, "auto", [128, 64], "gelu")
    assert defaults(*TABLE, "epochs=4", "lr=0.001", "model.hidden.1=8") == (
        4,
        0.001,
        "auto",
        [128, 8],
        "gelu",
    )


def test_a_file_that_extends_adamw_with_another_class_keeps_the_usual_values(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "conf/optimizer").mkdir(parents=True)
    (tmp_path / "conf/optimizer/radam.yaml").write_text("defaults: [adamw]\n_target_: torch.optim.RAdam")
    assert defaults(*TABLE, "optimizer=radam")[1:3] == (0.001, 0.01)


def friedman(**_):
    return datasets.make_friedman1(1000, noise=1, random_state=0)


@pytest.mark.parametrize(
    ("load", "score"),
    [
        (datasets.load_diabetes, "rmse"),
        (datasets.load_breast_cancer, "accuracy"),
        pytest.param(datasets.load_wine, "accuracy", marks=pytest.mark.long),
        pytest.param(datasets.load_digits, "accuracy", marks=pytest.mark.long),
        pytest.param(friedman, "rmse", marks=pytest.mark.long),
    ],
)
def test_five_folds_are_within_a_standard_error_of_a_linear_model_or_better(tmp_path, load, score):
    inputs, targets = load(return_X_y=True)
    names = ",".join([*(f"x{n}" for n in range(inputs.shape[1])), "label"])
    np.savetxt(
        tmp_path / "a.csv", np.column_stack([inputs, targets]), "%.17g", ",", header=names, comments=""
    )
    data = ("dataset=table", f"dataset.path={tmp_path}/a.csv", "dataset.target=label", f"data_dir={tmp_path}")
    ours = []
    for fold in range(5):
        spec = spec_of("model=mlp", "device=cpu", *data, "+dataset.folds=5", f"+dataset.fold={fold}")
        (folder := tmp_path / str(fold)).mkdir()
        ours.append(Trial(spec, TrialFolder(folder)).run().scores["val"][score])

    model, folds, scoring, sign = {
        "rmse": (Ridge(), KFold, "neg_root_mean_squared_error", -1),
        "accuracy": (LogisticRegression(max_iter=1000), StratifiedKFold, "accuracy", 1),
    }[score]
    linear = make_pipeline(StandardScaler(), model)
    theirs = cross_val_score(
        linear, inputs, targets, scoring=scoring, cv=folds(5, shuffle=True, random_state=0)
    )
    error = theirs.std(ddof=1) / np.sqrt(5)
    print(f"{score}: {np.mean(ours):.4f}; linear {sign * theirs.mean():.4f} ± {error:.4f}")
    assert sign * np.mean(ours) >= theirs.mean() - error
