"""MPS: the real device on a Mac, the simulated one on Linux."""

import platform
import sys

import pytest
import torch

from runner.devices.mps import Mps
from tests.support import command, planted, stored_results
from tests.support.planted_models import MB

FIRST_COMMAND = ("model=resnet18", "device=mps", "-m", "batch=32,64,128")


@pytest.mark.mps
@pytest.mark.slow
def test_the_first_command_exactly_as_typed(tmp_path):
    done = command(tmp_path, *FIRST_COMMAND)
    assert done.returncode == 0, done.stderr + done.stdout
    results = stored_results(tmp_path)
    assert [result["config"]["batch"] for result in results] == [32, 64, 128]
    for result in results:
        assert (result["status"], result["environment"]["device"]) == ("ok", "mps")
        assert result["metrics"]["val_accuracy"] > 0.9
        assert result["metrics"]["timed_steps"] >= 40
    assert "/#/experiments/" in done.stdout


@pytest.mark.mps
def test_the_first_command_on_little_data(tmp_path):
    done = command(tmp_path, *FIRST_COMMAND, "steps=1", "dataset.limit=4", "dataset.val_limit=2")
    assert done.returncode == 0, done.stderr + done.stdout
    assert [(r["config"]["batch"], r["environment"]["device"]) for r in stored_results(tmp_path)] == [
        (batch, "mps") for batch in (32, 64, 128)
    ]


@pytest.mark.mps
def test_the_cap_raises_instead_of_swapping(train):
    fraction = 150 * MB / torch.mps.recommended_max_memory()
    result = train(*planted("holds"), "device=mps", f"mps.memory_fraction={fraction}").result
    torch.mps.set_per_process_memory_fraction(1.0)
    assert result.status == "oom"
    assert "capped at 150 MB" in result.reason
    assert "batch=32 accumulation=2" in result.reason


@pytest.mark.mps
@pytest.mark.parametrize(
    ("kind", "text", "status", "advice"),
    [
        ("runtime", "Invalid buffer size: 18.00 GB", "oom", "largest buffer"),
        (
            "missing",
            "The operator 'aten::_adaptive_avg_pool3d' is not currently implemented for the MPS device.",
            "unsupported",
            "aten::_adaptive_avg_pool3d. mps.fallback=true",
        ),
        (
            "runtime",
            "Adaptive pool MPS: output sizes must be divisible by input sizes. Non-divisible input sizes are "
            "not implemented on MPS device yet.",
            "unsupported",
            "dataset.size",
        ),
        ("runtime", "Placeholder storage has not been allocated on MPS device", "error", "Placeholder"),
    ],
)
def test_metals_errors_get_their_status_and_advice(train, kind, text, status, advice):
    result = train(
        *planted("fails_with"), f"+model.kind={kind}", f'+model.text="{text}"', "device=mps"
    ).result
    assert result.status == status
    assert advice in result.reason


@pytest.mark.mps
def test_float64_is_unsupported(train):
    result = train(*planted("uses_float64"), "device=mps").result
    assert (result.status, "float64" in result.reason) == ("unsupported", True)


@pytest.mark.mps
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_safe_defaults(train, monkeypatch, precision):
    to, copies = torch.Tensor.to, []

    def recording(tensor, *given, **named):
        if tensor.device.type == "cpu":
            copies.append(named)
        return to(tensor, *given, **named)

    monkeypatch.setattr(torch.Tensor, "to", recording)
    overrides = (
        "device=mps",
        f"precision={precision}",
        "speedups.resident_data=false",
        "workers=0",
        "steps=1",
    )
    speedups = train(*planted("convnet"), *overrides).result.applied.speedups
    assert (speedups["channels_last"], speedups["compile"]) == (False, False)
    assert speedups["fused_optimizer"] == (precision != "fp16")
    assert copies
    assert not any(options.get("non_blocking") for options in copies)


@pytest.mark.mps
def test_before_torch_2_13_the_peak_is_a_labelled_lower_bound(train, monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.11.0"))
    result = train(*planted("holds"), "device=mps").result
    assert result.memory_is_lower_bound
    assert "lower bound" in result.memory_method
    assert result.metrics.peak_memory_bytes == pytest.approx(200 * MB, rel=0.05)


@pytest.mark.parametrize(
    ("machine", "chip", "built", "release", "cause"),
    [
        ("x86_64", "Apple M2", True, "15.1", "Rosetta"),
        ("x86_64", "Intel(R) Core(TM) i9", True, "15.1", "Intel processor"),
        ("arm64", "Apple M2", False, "15.1", "no MPS"),
        ("arm64", "Apple M2", True, "13.6", "macOS 14"),
        ("arm64", "Apple M2", True, "15.1", "virtual machines"),
    ],
)
def test_why_a_mac_lacks_mps(monkeypatch, machine, chip, built, release, cause):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(platform, "mac_ver", lambda: (release, (), machine))
    monkeypatch.setattr("runner.devices.mps.cpu_name", lambda: chip)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_built", lambda: built)
    assert cause in Mps.why_missing(0)


@pytest.mark.skipif(torch.backends.mps.is_available(), reason="needs a machine without MPS")
def test_without_mps_the_first_command_stops_and_offers_another(tmp_path):
    done = command(tmp_path, *FIRST_COMMAND)
    assert done.returncode == 2
    assert "device=mps is not available" in done.stderr
    assert "  python -m runner model=resnet18 device=auto -m batch=32,64,128\n" in done.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.mps
@pytest.mark.parametrize(("told", "recorded"), [(30, 30), (0, None)])
def test_the_gpus_cores_are_recorded(train, monkeypatch, told, recorded):
    monkeypatch.setattr(torch.backends.mps, "get_core_count", lambda: told)
    assert train("device=mps", "steps=1").result.environment.gpu_cores == recorded
