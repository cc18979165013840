"""`doctor`, `predict`, `tune` and sweeps, with framework=mlx."""

import csv
import importlib.util
import re
import shutil
import subprocess

import mlx.core as mx
import numpy as np
import pytest
import torch

import runner
from runner.backends.mlx import optimizers
from runner.backends.mlx.operators import OPERATORS
from runner.backends.mlx.operators.table import array_of, like
from runner.backends.mlx.survey import survey
from runner.config.tune_request import TuneRequest
from runner.errors import RequestError
from runner.sweep import preflight
from runner.tools.doctor.probes import check_step
from tests.backends.mlx.models import own
from tests.support import ROOT, command, require, small, spec_of, stored_results, sweep_folder

SETTINGS = ("framework=mlx", "compile=false", "dataset.size=8", "batch=10")

slow, long = pytest.mark.slow, pytest.mark.long


def checked(*overrides):
    return check_step(spec_of(*small(*SETTINGS, *overrides)))


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param((*own("residual"), "accumulation=2", "clip=0.1"), marks=slow),
        pytest.param((*own("residual"), "+model.dropout=0.2", "activations=recompute"), marks=long),
        pytest.param(("model=simplecnn", "precision=bf16", "balance=weights", "accumulation=2"), marks=long),
        pytest.param((*own("vision_transformer"), "precision=fp16"), marks=long),
        pytest.param(("compile=true", "optimizer=sgd"), marks=long),
    ],
    ids=lambda settings: " ".join(settings)[-40:],
)
def test_the_doctor_passes_a_sound_step(settings):
    check = checked(*settings)
    assert check.passed, check.verdict
    assert {"forward", "loss", "backward", "update"} <= {found.stage for found in check.worst}


@long
@pytest.mark.parametrize(
    "model",
    [
        *("resnet18", "resnext50_32x4d", "alexnet", "vgg11", "squeezenet1_1", "densenet121", "mobilenet_v2"),
        *("mobilenet_v3_small", "efficientnet_b0", "shufflenet_v2_x0_5", "regnet_y_400mf", "mnasnet0_5"),
        *("convnext_tiny", "swin_t"),
    ],
)
def test_torchvisions_families_agree_with_torch(model):
    check = checked(f"model={model}", "dataset.size=null", "batch=4")
    assert check.passed, check.verdict
    assert not [warning for warning in check.warnings if "Validation may be wrong" in warning]


def _wrong_output(x):
    return like(x, 1.01 * mx.tanh(array_of(x)))


def _wrong_gradient(x):
    array = array_of(x)
    return like(x, mx.stop_gradient(mx.tanh(array) - array) + array)


@pytest.mark.parametrize(
    ("fault", "stage"), [pytest.param(_wrong_output, "forward", marks=long), (_wrong_gradient, "backward")]
)
def test_the_doctor_names_the_layer_of_a_fault(monkeypatch, fault, stage):
    monkeypatch.setitem(OPERATORS, "tanh", fault)
    found = checked("model.activation=tanh").disagreement
    assert (found.stage, found.layer) == (stage, "2")
    assert "aten.tanh" in found.what


@slow
def test_the_doctor_finds_a_wrong_update(monkeypatch):
    rule = optimizers.RULES["torch.optim.AdamW"]
    uncorrected = rule._replace(direction=lambda *arguments: 3.16 * rule.direction(*arguments))
    monkeypatch.setitem(optimizers.RULES, "torch.optim.AdamW", uncorrected)
    assert checked().disagreement.stage == "update"


def test_the_doctor_does_not_pass_what_it_cannot_compare():
    check = checked(*own("MlxNet"))
    assert not check.passed
    assert "no twin in torch" in check.verdict


def test_a_missing_package_is_named_before_any_trial(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "mlx" else find(name, *rest)
    )
    with pytest.raises(RequestError, match="framework=mlx needs the extra `mlx`: pip install 'mlx"):
        preflight.check_names([spec_of("framework=mlx")])


def test_the_doctor_says_what_mlx_sees():
    found = survey()
    assert (found.version, found.problem) == (mx.__version__, None)
    assert (found.gpu is not None) == (mx.default_device() == mx.gpu)


def test_tune_tries_only_what_mlx_has():
    assert TuneRequest(["framework=mlx"], None, None).space.activations == ["keep", "recompute"]


@slow
def test_one_sweep_compares_the_two_and_both_predict(tmp_path):
    settings = small(*SETTINGS, "framework=torch,mlx", "steps=20")
    done = command(tmp_path, "-m", *settings)
    assert done.returncode == 0, done.stdout + done.stderr
    in_torch, in_mlx = stored_results(tmp_path)
    assert in_mlx["metrics"]["val_loss"] == pytest.approx(in_torch["metrics"]["val_loss"], abs=1e-4)
    assert in_mlx["applied"]["framework"] == f"MLX {mx.__version__}"
    assert in_mlx["memory_method"] == "mx.get_peak_memory"
    images = torch.rand(5, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    expected, found = (runner.load(sweep_folder(tmp_path) / str(n)).module(images) for n in range(2))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


@long
def test_predict_and_evaluate_take_an_own_module(tmp_path):
    generator = np.random.default_rng(0)
    labels = np.arange(100) % 2
    images = generator.normal(size=(100, 3, 8, 8)).astype("float32") + labels[:, None, None, None].astype(
        "float32"
    )
    np.savez(tmp_path / "data.npz", x=images, y=labels)
    np.savez(tmp_path / "new.npz", x=images[:10])
    settings = (
        *SETTINGS[:2],
        *own("MlxNet"),
        "dataset=npz",
        "dataset.path=data.npz",
        "device=cpu",
        "batch=10",
    )
    assert command(tmp_path, *settings, "data_dir=data").returncode == 0
    sweep = str(sweep_folder(tmp_path))
    done = command(tmp_path, "predict", sweep, "new.npz", "--out", "answers.csv")
    assert done.returncode == 0, done.stderr
    rows = csv.DictReader((tmp_path / "answers.csv").read_text().splitlines())
    assert [int(row["prediction"]) for row in rows] == labels[:10].tolist()
    assert command(tmp_path, "evaluate", sweep).returncode == 0


@long
def test_tune_finds_a_setting(tmp_path):
    settings = small(*SETTINGS[:3], "batch=10,50", "precision=fp32", "accumulation=1", "time_budget=90")
    done = command(tmp_path, "tune", *settings)
    assert done.returncode == 0, done.stdout + done.stderr
    results = stored_results(tmp_path)
    assert {result["config"]["batch"] for result in results if result["status"] == "ok"} == {10, 50}
    assert {result["memory_method"] for result in results} == {"mx.get_peak_memory"}


def test_the_workflow_passes_actionlint():
    require(shutil.which("actionlint"), "actionlint")
    done = subprocess.run(["actionlint", ROOT / ".github/workflows/mlx.yml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@long
def test_the_pages_own_module_trains_and_can_be_continued(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/mlx.md").read_text(), re.DOTALL)
    (tmp_path / "mine.py").write_text(code)
    settings = small(*SETTINGS, *own("build")[:-1], "model._target_=mine.build", "scheduler=constant")
    for words in (
        (*settings, "name=first"),
        ("continue", "outputs/first/0", "epochs=2", "name=second"),
        small(*settings, "epochs=2", "name=whole"),
    ):
        done = command(tmp_path, *words)
        assert done.returncode == 0, done.stdout + done.stderr
    continued, whole = (
        torch.load(tmp_path / f"outputs/{name}/0/checkpoint.pt") for name in ("second", "whole")
    )
    torch.testing.assert_close(continued, whole, rtol=0, atol=0)
