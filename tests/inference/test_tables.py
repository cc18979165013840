import io

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics

import runner
from runner import RequestError
from tests.inference.conftest import finished


def houses(count, seed, shift=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "area": random.normal(100 + shift, 20, count).round(1),
            "town": random.choice(["Bath", "Ely", "York"], count),
            "built": pd.date_range("2001-01-13", periods=count, freq="37D").strftime("%Y-%m-%d"),
        }
    )
    table["price"] = table.area * 1000.5 + (table.town == "Ely") * 20_000
    table.loc[::7, "area"] = None
    return table


NEW = houses(30, seed=1, shift=40)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("houses")
    houses(100, seed=0).to_csv(root / "houses.csv", index=False)
    trained = finished(root, "dataset=table", f"dataset.path={root / 'houses.csv'}", "dataset.target=price")
    trained.moved = (root / "houses.csv").rename(root / "moved.csv")
    return trained


@pytest.fixture(scope="module")
def model(trained):
    return runner.load(trained.folder.path)


def test_the_validation_rows_give_the_stored_scores(trained, model, evaluate):
    assert evaluate(trained, f"dataset.path={trained.moved}") == trained.result.scores
    # The report keeps what training predicted for each validation row.
    (scatter,) = pd.read_json(trained.folder.diagnostics_file, typ="series")["scatters"]
    table = pd.read_csv(trained.moved)
    rows = [(table.price - true).abs().idxmin() for true in scatter["true"]]
    np.testing.assert_allclose(model.predict(table.loc[rows]).prediction, scatter["predicted"], rtol=1e-6)


def test_other_rows_are_scored_without_refitting(trained, model, evaluate):
    NEW.rename(columns={"price": "sold for"}).to_parquet("new.parquet")
    one_by_one = [model.predict(row).prediction[0] for row in NEW.to_dict("records")]
    scores = evaluate(trained, "dataset.path=new.parquet", "dataset.target=sold for")["all"]
    assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(NEW.price, one_by_one), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("new.csv", lambda table, name: table.to_csv(name, index=False, sep=";", decimal=",")),
        ("new.xlsx", lambda table, name: table.to_excel(name, index=False)),
        ("new.jsonl", lambda table, name: table.to_json(name, orient="records", lines=True)),
    ],
)
def test_a_file_with_columns_in_another_order_gives_the_same_answers(trained, model, cli, name, save):
    save(NEW[["built", "town", "area"]].assign(note="for sale"), name)
    done = cli("predict", trained.folder.path, name)
    answers = pd.read_csv(io.StringIO(done.out))
    assert list(answers.input) == list(range(30))
    np.testing.assert_allclose(answers.prediction, model.predict(NEW).prediction, rtol=1e-7)


def test_an_unseen_category_works_and_a_missing_column_is_named(model):
    answers = model.predict(
        [{"area": 90, "town": town, "built": "2005-05-05"} for town in ("Hull", "Rye", "Ely")]
    )
    # A matrix product may round the rows of one batch differently.
    assert answers.prediction[0] == pytest.approx(answers.prediction[1], rel=1e-6) != answers.prediction[2]
    with pytest.raises(RequestError, match="no column 'town'"):
        model.predict(NEW.drop(columns="town"))


@pytest.mark.long
def test_a_hugging_face_dataset_is_scored_by_its_splits(trained, model, evaluate):
    datasets = pytest.importorskip("datasets")
    splits = {"train": NEW[:20], "test": NEW[20:]}
    datasets.DatasetDict(
        {name: datasets.Dataset.from_pandas(rows) for name, rows in splits.items()}
    ).save_to_disk("hub")
    mae = metrics.mean_absolute_error(NEW.price[20:], model.predict(NEW[20:]).prediction)
    assert evaluate(trained, "dataset=hf", "dataset.repo=./hub")["test"]["mae"] == pytest.approx(
        mae, rel=1e-5
    )


def test_patience_chooses_the_best_weights_and_a_flag_the_last(tmp_path, evaluate, cli):
    houses(100, seed=0).to_csv("houses.csv", index=False)
    settings = ("dataset.target=town", "patience=2", "epochs=30", "lr=0.1", "metrics=[f1]", "ema=0.5")
    trained = finished(tmp_path, "dataset=table", "dataset.path=houses.csv", *settings)
    result = trained.result
    assert evaluate(trained) == result.best.scores != result.scores == evaluate(trained, "--weights", "last")
    assert "The same as best.scores.val" in cli("evaluate", trained.folder.path).out
    last = runner.load(trained.folder.path, weights="last").module.state_dict()
    torch.testing.assert_close(dict(last), trained.weights)
