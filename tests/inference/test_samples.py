"""A user's Datasets, tasks and samples of any shape."""

import json

import pandas as pd
import pytest
import torch

import runner
from runner.tasks import Task
from tests.inference.conftest import finished
from tests.support import odd
from tests.support.custom import use
from tests.support.masks import Scenes


class Reconstruction(Task):
    def split(self, batch):
        return batch[0], batch[0].flatten(1)[:, :10]

    def loss(self, outputs, targets):
        return (outputs - targets).square().mean()


def validation_samples(shape):
    return odd.samples(shape)[1]


def scenes_in_parts():
    return [Scenes("pil")[row] for row in range(12)], last_scenes()


def last_scenes():
    return [Scenes("pil")[row] for row in range(12, 20)]


def other(tmp_path, factory, *arguments):
    (tmp_path / "conf/dataset").mkdir(parents=True)
    (tmp_path / "conf/dataset/other.yaml").write_text(
        "\n".join([f"_target_: {__name__}.{factory}", *arguments])
    )
    return "dataset=other"


def trained_on(root, shape, model, *others):
    return finished(root, *odd.use("dataset", "samples", f"shape={shape}"), *odd.use("model", model), *others)


@pytest.mark.parametrize(
    ("shape", "model", "others"),
    [
        ("named", "One", ["+dataset.target=kind", "+dataset.ignore=id"]),
        ("keyed_halves", "Two", []),
        ("ragged", "Summing", []),
        ("own_collate", "Summing", []),
        ("dict", "InParts", []),
    ],
)
def test_the_validation_samples_give_the_stored_scores_as_other_data(
    tmp_path, evaluate, shape, model, others
):
    trained = trained_on(tmp_path, shape, model, *others)
    assert evaluate(trained) == trained.result.scores
    found = evaluate(trained, other(tmp_path, "validation_samples", f"shape: {shape}"))
    assert found == {"all": trained.result.scores["val"]}


def test_a_datasets_masks_give_the_stored_scores_as_other_data(tmp_path, evaluate):
    model = use("model", "tests.support.masks.Pointwise")
    trained = finished(tmp_path, *use("dataset", f"{__name__}.scenes_in_parts"), *model)
    assert evaluate(trained, other(tmp_path, "last_scenes")) == {"all": trained.result.scores["val"]}


def test_several_inputs_come_from_json_lines_and_go_to_an_exported_model(tmp_path, cli):
    trained = trained_on(tmp_path, "keyed_halves", "Two", "+model.returns=object")
    lines = [json.dumps({"left": x[:2], "right": x[2:]}) for x in odd.X.tolist()]
    (tmp_path / "new.jsonl").write_text("\n".join(lines))
    assert cli("predict", trained.folder.path, "new.jsonl", "-o", "answers.csv").status == 0
    plain = odd.One()
    plain.load_state_dict(trained.weights)
    assert list(pd.read_csv("answers.csv").prediction) == plain(odd.X).argmax(1).tolist()

    done = cli("export", trained.folder.path, "-o", "two.pt2")
    assert done.status == 0, done.err
    names = [slot["name"] for slot in json.loads((tmp_path / "two.pt2.json").read_text())["inputs"]]
    assert names == ["right", "left"]
    torch.testing.assert_close(
        torch.export.load("two.pt2").module()(odd.X[:, 2:], odd.X[:, :2]), plain(odd.X)
    )


def test_a_users_task_answers_with_its_outputs(tmp_path, evaluate):
    trained = finished(tmp_path, *use("task", f"{__name__}.Reconstruction"))
    assert evaluate(trained) == trained.result.scores
    model, black = runner.load(trained.folder.path), torch.zeros(3, 32, 32, dtype=torch.uint8)
    expected = model.module((black[None] - 0.305) / 0.315)[0]
    assert model.predict(black).prediction[0] == pytest.approx(expected.tolist(), abs=1e-5)


class Noisy(Reconstruction):
    def loss(self, outputs, targets):
        return super().loss(outputs + torch.randn(outputs.shape), targets)


def test_a_loss_that_draws_random_numbers_is_scored_repeatably_and_says_so(tmp_path, cli):
    trained = finished(tmp_path, *use("task", f"{__name__}.Noisy"))
    first, second = (cli("evaluate", trained.folder.path, "--format", "json") for _ in range(2))
    assert json.loads(first.out) == json.loads(second.out)
    assert "draws random numbers" in first.err


def test_whole_numbers_serve_a_model_that_takes_floats(tmp_path):
    model = runner.load(trained_on(tmp_path, "keyed_halves", "Two").folder.path)
    whole, fractions = (model.predict([{"left": [1, x], "right": [3, 4]}]) for x in (2, 2.0))
    assert whole.equals(fractions)
