import shutil

import numpy as np
import pytest
import torch
from sklearn import metrics

import runner
from runner.models.gpt import GPT
from tests.inference.conftest import finished, photos


def test_the_stored_scores_come_again_wherever_the_data_lies(pets, evaluate, cli):
    stored = pets.result.scores
    assert evaluate(pets, f"dataset.path={pets.moved}") == stored
    assert evaluate(pets, f"dataset.path={pets.val}") == {"all": stored["val"]}
    assert "The same as scores.val" in cli("evaluate", pets.folder.path, f"dataset.path={pets.moved}").out
    gone = cli("evaluate", pets.folder.path)
    assert gone.status == 2
    assert "If it has moved, give dataset.path=" in gone.err


@pytest.mark.parametrize(
    "settings",
    [("model=lenet", "dataset.holdout=0.2"), ("engine=plain", "precision=bf16", "loss.label_smoothing=0.1")],
)
def test_built_in_data_gives_the_stored_scores(tmp_path, evaluate, device, settings):
    trained = finished(tmp_path, f"device={device}", *settings)
    assert evaluate(trained) == trained.result.scores


@pytest.mark.parametrize("classes", [("dog",), ("=owl", "dog")])
def test_other_data_keeps_the_trained_class_numbers(pets, evaluate, tmp_path, classes):
    folder = photos(tmp_path / "other", classes, seed=2)
    answers = runner.load(pets.folder.path).predict(folder)
    true = [path.split("/")[-2] for path in answers.input]
    expected = metrics.accuracy_score(true, answers.prediction)
    assert evaluate(pets, f"dataset.path={folder}")["all"]["accuracy"] == expected > 0.5
    lines = [f"{path};{label}" for path, label in zip(answers.input, true, strict=True)]
    (tmp_path / "list.csv").write_text("\n".join(["file;class", *lines]))
    assert evaluate(pets, "dataset=csv", "dataset.path=list.csv")["all"]["accuracy"] == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["dataset.path=other"], "cow/0.png has the class 'cow', which the trial did not learn"),
        (["dataset.path=absent"], "Cannot read"),
        (["dataset.size=64"], "prepared as the trial's own was"),
        (["dataset.val_share=0.5"], "split as in training"),
        (["dataset=folder"], "dataset.path"),
        (["dataset=text", "dataset.path=other"], "cannot take the text"),
    ],
)
def test_data_that_does_not_fit_is_refused(pets, cli, tmp_path, settings, message):
    photos(tmp_path / "other", ("cat", "cow"), count=1)
    done = cli("evaluate", pets.folder.path, *settings)
    assert done.status == 2
    assert message in done.err


def test_data_that_has_changed_is_not_taken_for_the_trials_own(tmp_path, cli):
    trained = finished(tmp_path, "dataset=folder", f"dataset.path={photos(tmp_path / 'data')}")
    shutil.rmtree(tmp_path / "data/=owl")
    done = cli("evaluate", trained.folder.path)
    assert "has changed since training" in done.err
    assert "12 samples" in done.out
    assert "result.json" not in done.out


def test_another_text_is_read_with_the_trained_vocabulary(writer, evaluate, tmp_path):
    assert evaluate(writer) == writer.result.scores
    text = "brown fox, the fox"
    (tmp_path / "other.txt").write_text(text)
    vocabulary = sorted(set("the quick brown fox,"))
    model = GPT(len(vocabulary), context=8, layers=1, heads=4, width=32, dropout=0, bias=False)
    model.load_state_dict(writer.weights)
    tokens = torch.tensor([vocabulary.index(character) for character in text])
    loss = torch.nn.functional.cross_entropy(model(tokens[:16].view(2, 8)).flatten(0, 1), tokens[1:17])
    np.testing.assert_allclose(evaluate(writer, "dataset.path=other.txt")["all"]["loss"], loss.item(), 1e-5)
