"""MPS: the real device on a Mac, the simulated one on Linux."""

import gc
import warnings
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.torch_version import TorchVersion

from runner import devices
from runner.common import machine
from runner.data.loaders.choices import choose_loader_options
from runner.devices.mps import Mps
from runner.devices.speedups import SpeedupFlags
from runner.errors import TrialWarning
from runner.sweep.children import environment_for
from tests.support import command, planted, small, spec_of, stored_results
from tests.support.planted_models import MB, Linear

FIRST_COMMAND = ("model=resnet18", "device=mps", "-m", "batch=32,64,128")
GiB = 2**30
SPEC = spec_of()


@pytest.fixture
def on_torch(monkeypatch):
    return lambda version: monkeypatch.setattr(torch, "__version__", TorchVersion(version))


def holds_then_needs_small_tensors():
    """Takes 150 MB: a tensor that would open a 1 GiB heap, then some that need heaps of another kind."""

    def habit(images):
        held = [torch.empty(size, dtype=torch.uint8, device=images.device) for size in (100 * MB, *[MB] * 50)]
        return images + 0 * len(held)

    return Linear(habit)


@pytest.mark.mps
@pytest.mark.slow
def test_a_limit_below_the_size_of_a_heap_counts_tensors(tmp_path):
    model = f"model._target_={__name__}.holds_then_needs_small_tensors"
    done = command(tmp_path, *small("model=lenet", model, "device=mps", "steps=2", "memory_limit=120MB,1GB"))
    tight, roomy = stored_results(tmp_path)
    assert (tight["status"], roomy["status"]) == ("oom", "ok"), done.stdout
    assert "passed memory_limit=120MB" in tight["reason"]


@given(
    ram=st.sampled_from([7, 8, 16, 36, 128, 512]),
    share=st.floats(0.6, 1),
    fraction=st.floats(0.001, 2),
    megabytes=st.none() | st.integers(50, 600_000),
)
def test_no_heap_of_a_gibibyte_is_opened_without_room_for_it(ram, share, fraction, megabytes):
    spec = SPEC.model_copy(
        update={
            "memory_limit": megabytes and f"{megabytes}MB",
            "mps": SPEC.mps.model_copy(update={"memory_fraction": fraction}),
        }
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "installed_memory", lambda: ram * GiB)
        ratio = float(environment_for(spec)["PYTORCH_MPS_LOW_WATERMARK_RATIO"])
    recommended = share * ram * GiB
    cap = min(fraction * recommended, (megabytes or 1e9) * MB)
    assert 0 < ratio <= fraction  # torch refuses a higher one, and takes 0 for none.
    # torch rounds the distance to the watermark down to whole MiB.
    assert ratio * recommended < 2**20 or ratio * recommended + 1.49 * GiB <= cap


@pytest.mark.parametrize(
    ("limit", "users", "ratio"),
    [("null", "", 0.8), ("64GB", "1.4", 0.8), ("8GB", "0", 0.37), ("null", "0.1", 0.1)],
)
def test_with_room_to_spare_the_watermark_stays_high_unless_lowered(monkeypatch, limit, users, ratio):
    """Past it, MPS commits its work more often, which would slow the trial for nothing."""
    monkeypatch.setenv("PYTORCH_MPS_LOW_WATERMARK_RATIO", users)
    monkeypatch.setattr(machine, "installed_memory", lambda: 16 * GiB)
    variables = environment_for(spec_of(f"memory_limit={limit}"))
    assert float(variables["PYTORCH_MPS_LOW_WATERMARK_RATIO"]) == pytest.approx(ratio, abs=0.01)


@pytest.mark.mps
def test_the_cap_raises_instead_of_swapping(train):
    gc.collect()
    torch.mps.empty_cache()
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
        ("runtime", "MPS command buffer execution failed: Insufficient Memory", "oom", "Try batch=32"),
        ("runtime", "MPS command buffer execution failed: Impacting Interactivity", "killed", "display"),
        (
            "missing",
            "The operator 'aten::_adaptive_avg_pool3d' is not currently implemented for the MPS device.",
            "unsupported",
            "aten::_adaptive_avg_pool3d. mps.fallback=true",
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
def test_torchs_own_class_for_running_out_is_oom_in_any_words():
    status, _ = devices.select(spec_of("device=mps")).diagnose(torch.OutOfMemoryError("Failed to allocate"))
    assert status == "oom"


def pools_unevenly():
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(7), torch.nn.Flatten(), torch.nn.Linear(147, 10))


@pytest.mark.mps
def test_uneven_adaptive_pooling_names_the_torch_that_has_it(train):
    result = train("model=lenet", f"model._target_={__name__}.pools_unevenly", "device=mps", "steps=1").result
    if result.status != "ok" or torch.__version__ < "2.15":
        assert torch.__version__ < "2.16"
        assert result.status == "unsupported"
        assert "Upgrade to torch 2.16, choose another dataset.size" in result.reason


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inward, self.lstm = torch.nn.Linear(1024, 8), torch.nn.LSTM(8, 10, batch_first=True)

    def forward(self, images):
        return self.lstm(self.inward(images.flatten(2)))[0][:, -1]


@pytest.mark.mps
def test_a_recurrent_layer_in_mixed_precision_trains_or_names_the_torch_that_can(train):
    model = ("model=lenet", f"model._target_={__name__}.Recurrent")
    result = train(*model, "device=mps", "precision=bf16", "steps=1").result
    if result.status != "ok" or torch.__version__ < "2.15":
        assert torch.__version__ < "2.16"
        assert result.status == "unsupported"
        assert "Upgrade to torch 2.16, or use precision=fp32" in result.reason


@pytest.mark.mps
@pytest.mark.parametrize(
    ("version", "size", "is_resident"),
    [
        ("2.12.1", 2**31 - 1, True),
        ("2.12.1", 2**31, False),
        ("2.13.0", 2**31, False),
        ("2.14.1", 2**31, True),
    ],
)
def test_data_that_an_old_torch_would_read_as_zeros_streams(
    on_torch, monkeypatch, version, size, is_resident
):
    on_torch(version)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 48 * GiB)
    spec = spec_of("device=mps")
    device = devices.select(spec)
    flags = SpeedupFlags(spec, device)
    choose_loader_options(spec, device, flags, size)
    assert flags["resident_data"] == is_resident


@pytest.mark.mps
@pytest.mark.parametrize(
    ("version", "is_fixed", "advises_channels_last"),
    [("2.13.0", False, False), ("2.14.1", True, False), ("2.16.0", True, True)],
)
def test_speedups_follow_torchs_fixes(on_torch, version, is_fixed, advises_channels_last):
    on_torch(version)
    spec = spec_of("device=mps", "precision=fp16", "speedups.channels_last=true")
    device = devices.select(spec)
    flags = SpeedupFlags(spec, device)
    with warnings.catch_warnings(record=True, action="always", category=TrialWarning) as caught:
        device.apply_speedups(flags.on)
    assert flags["fused_optimizer"] == is_fixed
    assert ["wrong gradients" in str(each.message) for each in caught] == [True] * (not is_fixed)
    assert ("channels_last" in device.advisable_speedups()) == advises_channels_last


@pytest.mark.mps
def test_variables_that_change_the_kernels_are_recorded(train, monkeypatch):
    for name in ("PYTORCH_MPS_FAST_MATH", "PYTORCH_MPS_PREFER_METAL"):
        monkeypatch.delenv(name, raising=False)
    assert devices.select(spec_of("device=mps")).versions() == {"MPS kernels": "default"}
    monkeypatch.setenv("PYTORCH_MPS_PREFER_METAL", "1")
    versions = train("device=mps", "steps=1").result.environment.versions
    assert versions["MPS kernels"] == "PYTORCH_MPS_PREFER_METAL=1"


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
    assert speedups["fused_optimizer"] == (precision != "fp16" or torch.__version__ >= "2.14")
    assert copies
    assert not any(options.get("non_blocking") for options in copies)


@pytest.mark.mps
def test_before_torch_2_13_the_peak_is_a_labelled_lower_bound(train, on_torch):
    on_torch("2.11.0")
    result = train(*planted("holds"), "device=mps", "steps=1", "dataset.val_limit=8").result
    assert result.memory_is_lower_bound
    assert "lower bound" in result.memory_method
    assert result.metrics.peak_memory_bytes == pytest.approx(200 * MB, rel=0.05)


@pytest.mark.parametrize(
    ("processor", "chip", "built", "release", "cause"),
    [
        ("x86_64", "Apple M2", True, "15.1", "Rosetta"),
        ("x86_64", "Intel(R) Core(TM) i9", True, "15.1", "Intel processor"),
        ("arm64", "Apple M2", False, "15.1", "no MPS"),
        ("arm64", "Apple M2", True, "13.6", "macOS 14"),
        ("arm64", "Apple M2", True, "15.1", "virtual machines"),
    ],
)
def test_why_a_mac_lacks_mps(monkeypatch, processor, chip, built, release, cause):
    mac = SimpleNamespace(machine=lambda: processor, mac_ver=lambda: (release, (), processor))
    monkeypatch.setattr("runner.devices.mps.sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr("runner.devices.mps.platform", mac)
    monkeypatch.setattr("runner.devices.mps.cpu_name", lambda: chip)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_built", lambda: built)
    assert cause in Mps.why_missing(0)


@pytest.mark.slow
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
