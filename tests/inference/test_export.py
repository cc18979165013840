"""`export --format`, read back with each format's own library and nothing of ours."""

import importlib.util
import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import runner
from tests.inference.conftest import finished


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3072, 10), nn.Linear(3072, 10)
        self.second.weight = self.first.weight

    def forward(self, images):
        return self.first(images.flatten(1)) + self.second(images.flatten(1))


class Counting(Tied):
    calls = 0

    def forward(self, images):
        Counting.calls += 1
        return super().forward(images) + Counting.calls


class Branching(Tied):
    def forward(self, images):
        return super().forward(images if images.sum() > 0 else -images)


def own(root, name):
    return finished(root / "trial", "model=lenet", f"model._target_={__name__}.{name}")


def test_the_description_is_enough_to_get_the_same_answers(pets, cli, tmp_path):
    assert cli("export", pets.folder.path, "--format", "pt2", "-o", "pets.pt2").status == 0
    described = json.loads((tmp_path / "pets.pt2.json").read_text())
    assert described["inputs"][0]["shape"] == ["batch", 3, 12, 12]
    steps = described["preprocessing"]["inputs"]["transform"]
    pixels = np.random.default_rng(0).integers(0, 256, (7, steps["resize"], steps["resize"], 3), np.uint8)
    images = (pixels[:, 2:-2, 2:-2] / steps["white"] - steps["mean"]) / steps["std"]
    outputs = torch.export.load("pets.pt2").module()(torch.from_numpy(images).permute(0, 3, 1, 2).float())
    expected = runner.load(pets.folder.path).predict(pixels)
    assert [described["preprocessing"]["classes"][n] for n in outputs.argmax(1)] == list(expected.prediction)
    np.testing.assert_allclose(outputs.detach().softmax(1).amax(1), expected.probability, atol=1e-5)


@pytest.mark.slow
def test_onnx_takes_any_batch_and_any_length(writer, cli):
    onnxruntime = pytest.importorskip("onnxruntime")
    done = cli("export", writer.folder.path, "-o", "writer.onnx")
    assert done.status == 0, done.err
    session, tokens = onnxruntime.InferenceSession("writer.onnx"), torch.arange(14).view(7, 2)
    assert session.get_inputs()[0].shape == ["batch", "length"]
    expected = runner.load(writer.folder.path).module(tokens).detach()
    np.testing.assert_allclose(session.run(["output"], {"input": tokens.numpy()})[0], expected, atol=1e-4)


def test_tied_weights_load_under_both_names(tmp_path, cli):
    trained = own(tmp_path, "Tied")
    assert cli("export", trained.folder.path, "--format", "safetensors").status == 0
    (file,) = tmp_path.glob("outputs/exports/*.safetensors")
    torch.testing.assert_close(load_file(file), trained.weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model", "message"), [("Counting", "differ from the trial's"), ("Branching", "cannot be written")]
)
def test_a_model_that_is_not_reproduced_leaves_no_file(tmp_path, cli, model, message):
    done = cli("export", own(tmp_path, model).folder.path, "-o", "out/model.pt2")
    assert done.status == 1
    assert message in done.err
    assert not list((tmp_path / "out").iterdir())


def test_a_missing_extra_is_named(pets, cli, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "onnxruntime" else find(name)
    )
    done = cli("export", pets.folder.path, "--format", "onnx")
    assert done.status == 2
    assert "needs the extra `onnx`: pip install onnxruntime" in done.err
