import platform
import sys
import venv
from pathlib import Path

import pytest
import torch

from runner import devices
from runner.backends.keras.link import Link
from runner.cli import doctor
from runner.devices import mps
from runner.devices.cpu import Cpu
from runner.errors import RequestError, UnsupportedError
from runner.sweep import preflight
from runner.sweep.children import Children, NoAnswerError
from runner.tools.doctor import probes, speed
from runner.trial import worker
from tests.support import command, faulty, small, spec_of


@pytest.fixture
def small_tensors(monkeypatch):
    monkeypatch.setattr(speed, "ADDITION_SIDE", 16)
    monkeypatch.setattr(speed, "PRODUCT_SIDE", 16)


@pytest.fixture
def run(jobs_here, capsys, small_tensors):
    """The command, with its children's jobs done in this process."""
    return lambda *arguments: (doctor.main(arguments), " ".join(capsys.readouterr().out.split()))


def test_every_device_is_shown_or_explained(run):
    status, text = run()
    assert status == 0, text
    assert f"torch {torch.__version__}" in text
    present = {"cpu": True, "mps": torch.backends.mps.is_available(), "cuda": torch.cuda.is_available()}
    for name, there in present.items():
        assert (f"{name} Not available." in text) != there
    assert text.count("200 additions of 4000x4000") >= sum(present.values())


def test_a_survey(device, small_tensors):
    survey = probes.survey_device(spec_of(f"device={device}"), timed=True)
    assert survey.problem is None
    assert survey.environment.device == device
    assert survey.precisions == ["fp32", "bf16", "fp16"], survey.refused


def test_the_speed_test_waits_for_the_device(small_tensors, monkeypatch):
    device, seconds = devices.select(spec_of("device=cpu")), {"queued": 0, "done": 0}
    add = torch.Tensor.add_

    def queue(*tensors):
        seconds["queued"] += 1
        return add(*tensors)

    monkeypatch.setattr(torch.Tensor, "add_", queue)
    device.synchronize = lambda: seconds.update(done=seconds["queued"])
    assert speed.time_device(device, lambda: seconds["done"]).additions_seconds == 200


def test_a_device_that_multiplies_wrongly_fails(run, monkeypatch):
    monkeypatch.setattr(torch, "mm", lambda left, right, out: out.copy_(left @ right.T))
    status, text = run()
    assert status == 1
    assert "Failed. It gets matrix products wrong." in text


@pytest.mark.parametrize(
    ("machine", "chip", "built", "release", "fix"),
    [
        ("x86_64", "Apple M2", True, "15.1", "Rosetta. Install an arm64 Python"),
        ("x86_64", "Intel Core i7", True, "15.1", "Intel processor"),
        ("arm64", "Apple M2", False, "15.1", "pip install"),
        ("arm64", "Apple M2", True, "13.6", "Update macOS"),
    ],
)
def test_why_a_mac_has_no_mps(monkeypatch, machine, chip, built, release, fix):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(platform, "mac_ver", lambda: (release,))
    monkeypatch.setattr(mps, "cpu_name", lambda: chip)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_built", lambda: built)
    assert fix in devices.why_missing("mps")


def test_each_step_of_a_sweep_is_checked_and_a_failure_exits_1(run):
    status, text = run(
        *small(*faulty.model("stack", fault="weight_gradient"), "batch=4", "precision=fp32,bf16")
    )
    assert status == 1
    assert text.index("passed The step") < text.index("precision=bf16") < text.index("FAILED")
    assert "first in layer block1.conv" in text


def test_missing_operators_are_listed_but_are_no_failure(run):
    status, text = run(*small(*faulty.model("pooling_3d"), "batch=4"))
    assert status == 0, text
    assert "MPS lacks aten::fractional_max_pool3d" in text


@pytest.mark.parametrize(
    ("wrong", "message"), [("bach=3", "batch"), ("device=cuda:99", "doctor device=auto")]
)
def test_a_wrong_request(run, wrong, message):
    with pytest.raises(RequestError, match=message):
        run(wrong)


@pytest.mark.slow
def test_the_real_command(tmp_path, device):
    settings = (*faulty.model("stack", fault="none,input_gradient,crash"), "precision=bf16", "batch=4")
    done = command(tmp_path, "doctor", *small(*settings, f"device={device}"))
    text = " ".join(done.stdout.split())
    assert (done.returncode, done.stderr) == (1, ""), text
    assert text.index("passed") < text.index("first in layer block1.conv") < text.index("killed by signal 9")
    assert not list(Path(tmp_path).iterdir())


def test_an_mlx_that_crashes_is_explained_and_is_no_failure(run, monkeypatch):
    pytest.importorskip("mlx")

    def crash(_):
        raise NoAnswerError("Its process was killed by signal 6.")

    assert "mlx MLX 0." in run()[1]
    monkeypatch.setitem(worker._FUNCTIONS, "survey_mlx", crash)
    status, text = run()
    assert (status, "mlx Not available. Its process was killed" in text) == (0, True)


def test_a_missing_tensorflow_is_explained_and_is_no_failure(run, tmp_path):
    venv.create(tmp_path, symlinks=True)
    status, text = run(f"keras.python={tmp_path}")
    assert status == 0
    assert "tensorflow Not available, and only needed for framework=keras." in text
    assert "has no tensorflow. For the GPU, make an environment" in text
    assert "200 additions" in text


@pytest.mark.parametrize(
    ("gpus", "words"), [(["METAL"], "It sees a GPU: METAL."), ([], "no GPU. For the GPU")]
)
def test_it_says_whether_tensorflow_sees_a_gpu(run, monkeypatch, gpus, words):
    monkeypatch.setattr(Link, "ask", lambda *_: {"versions": {"tensorflow": "2.18.1"}, "gpus": gpus})
    status, text = run("framework=keras")
    assert status == 0
    assert "tensorflow tensorflow 2.18.1, in" in text
    assert words in text
    assert "Its steps are not checked." in text


def test_a_device_without_an_energy_counter_says_why_and_refuses_it_as_an_objective(run, monkeypatch):
    def refuse(device):
        raise UnsupportedError("It is hidden.")

    monkeypatch.setattr(Cpu, "energy_meter", refuse)
    assert "Energy: unknown. It is hidden." in run()[1]
    with pytest.raises(RequestError, match=r"objective=power needs an energy counter\. It is hidden"):
        preflight.check_devices([spec_of("device=cpu", "objective=power")], [], Children(False))
