"""Trials of every origin, used away from where they were trained."""

import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

import runner
from runner import RequestError
from runner.data import builtin
from runner.records.outputs import TrialFolder
from tests.backends.keras.conftest import on_torch, workers  # noqa: F401
from tests.inference.conftest import finished
from tests.support import ROOT

OWN_MODEL = """
import torch

class Net(torch.nn.Module):
    def __init__(self, num_classes, pretrained=False):
        assert not pretrained or not globals().get("OFFLINE")
        super().__init__()
        self.head = torch.nn.LazyLinear(num_classes)
        self.register_buffer("mix", torch.rand(3072), persistent=False)
        self.register_buffer("mean", None)

    def forward(self, images):
        if self.mean is None:
            self.mean = images.mean()
        return self.head((images - self.mean).flatten(1) * self.mix)
"""


def pictures():
    arrays = np.random.default_rng(0).integers(0, 256, (20, 10, 14), np.uint8)
    return [(Image.fromarray(array), "ab"[row % 2]) for row, array in enumerate(arrays)]


def pictures_in_parts():
    return pictures()[:12], pictures()[12:]


def last_pictures():
    return pictures()[12:]


def normalised():
    return TensorDataset(torch.randn(20, 3, 8, 8), torch.arange(20) % 2)


def own_data(root, factory):
    (root / "conf/dataset").mkdir(parents=True, exist_ok=True)
    (root / f"conf/dataset/{factory}.yaml").write_text(f"_target_: {__name__}.{factory}\nlimit:\nval_limit:")
    return f"dataset={factory}"


def trained_on_own(root, factory, *overrides):
    return finished(root, own_data(root, factory), *overrides)


def test_a_trial_of_the_first_release_works_and_is_left_as_it_is(tmp_path, cli):
    stored = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "old")
    (sweep,) = stored.glob("outputs/2*")
    before = sorted(stored.rglob("*"))
    assert "The same as metrics.val" in cli("evaluate", sweep / "0").out
    val = builtin.digits().val.part(0, 50)
    answers = runner.load(sweep).predict(val.pixels)
    accuracy = (answers.prediction.astype(int) == val.labels.numpy()).mean()
    assert accuracy == TrialFolder(sweep / "0").read_result().metrics.val_accuracy
    assert "has no checkpoint.pt. Its status is" in cli("predict", sweep / "1", ".").err
    assert sorted(stored.rglob("*")) == before


def test_a_users_model_must_be_importable_and_fetches_no_weights(tmp_path, monkeypatch, evaluate):
    (tmp_path / "own_net.py").write_text(OWN_MODEL)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    trained = finished(tmp_path, "model=lenet", "model._target_=own_net.Net", "+model.pretrained=true")
    monkeypatch.setattr(sys.modules["own_net"], "OFFLINE", True, raising=False)
    state = torch.get_rng_state()
    runner.load(trained.folder.path)
    assert torch.equal(torch.get_rng_state(), state)
    assert evaluate(trained) == trained.result.scores

    del sys.modules["own_net"]
    (tmp_path / "own_net.py").unlink()
    with pytest.raises(
        RequestError, match=r"'own_net.Net', and the trial does not hold that code.*own_net.py"
    ):
        runner.load(trained.folder.path)


def test_weights_that_could_run_code_are_refused(pets, tmp_path):
    moved = shutil.copytree(pets.folder.path, tmp_path / "moved")
    torch.save({"weight": tmp_path}, moved / "checkpoint.pt")
    with pytest.raises(RequestError, match="could run code"):
        runner.load(moved)


def test_a_datasets_images_are_converted_as_in_training(tmp_path, evaluate):
    trained = trained_on_own(tmp_path, "pictures_in_parts")
    assert evaluate(trained) == trained.result.scores
    assert evaluate(trained, own_data(tmp_path, "last_pictures")) == {"all": trained.result.scores["val"]}


def test_images_are_refused_where_the_dataset_prepared_them_itself(tmp_path, cli):
    model = runner.load(trained_on_own(tmp_path, "normalised").folder.path)
    assert len(model.predict(torch.randn(2, 3, 8, 8))) == 2
    with pytest.raises(RequestError, match="how they were made from images is not stored"):
        model.predict(pictures()[0][0])


@pytest.mark.slow
def test_a_keras_trial_gives_its_stored_scores(tmp_path, on_torch, evaluate, cli):  # noqa: F811
    trained = finished(tmp_path, "framework=keras", "model=lenet", *on_torch)
    assert evaluate(trained)["val"] == pytest.approx(trained.result.scores["val"], rel=1e-6)
    assert "takes PyTorch models" in cli("export", trained.folder.path, "--format", "pt2").err
