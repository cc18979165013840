"""Speed-ups change how long training takes, and nothing else."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from runner import devices
from runner.backends.torch.backend import TorchBackend
from runner.devices.cpu import Cpu
from tests.support import command, planted, small, spec_of, stored_results

# Accumulation, a schedule, clipping, dropout, augmentation, and a last step of 32 + 9 samples.
DEMANDING = (
    *planted("convnet"),
    *("batch=32", "accumulation=2", "dataset.limit=233", "epochs=4", "clip=0.5", "augment=crop_flip"),
    *("scheduler=cosine", "scheduler.warmup_steps=3"),
)
# The unit roundoff of the half formats; in fp32, what 16 steps make of its own.
ROUNDING = {"fp32": 2e-5, "bf16": 2**-8, "fp16": 2**-11}


def largest_gap(first, second):
    pairs = [
        pair
        for kind in ("train", "val")
        for pair in zip(first.series(kind, "loss"), second.series(kind, "loss"), strict=True)
    ]
    return max(abs(one / other - 1) for one, other in pairs)


@pytest.mark.parametrize("precision", ROUNDING)
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_fast_and_plain_give_the_same_loss_curve(train, device, precision, optimizer, record_property):
    if device != "cuda" and precision != "fp32" and optimizer == "sgd":
        pytest.skip("half precision is slow to emulate; AdamW covers it")
    common = (*DEMANDING, f"device={device}", f"precision={precision}", f"optimizer={optimizer}")
    fast, plain = train(*common), train(*common, "engine=plain")
    assert fast.result.applied.speedups["cuda_graph"] == (device == "cuda"), fast.result.applied
    assert not any(plain.result.applied.speedups.values())
    assert len(fast.series("train", "loss")) == 16
    record_property("gap", largest_gap(fast, plain))
    assert largest_gap(fast, plain) < ROUNDING[precision]


@pytest.mark.parametrize("fault", ["scheduler=constant", "augment=flip"])
def test_that_comparison_notices_a_frozen_rate_or_other_batches(train, fault):
    assert largest_gap(train(*DEMANDING), train(*DEMANDING, fault)) > ROUNDING["bf16"]


@pytest.mark.parametrize(
    "switch", ["resident_data", "batched_transforms", "fused_optimizer", "deferred_loss", "channels_last"]
)
def test_each_speedup_is_a_switch_of_its_own(train, device, switch):
    common = (*DEMANDING, f"device={device}", "epochs=2", "workers=0")
    off = train(*common, f"speedups.{switch}=false")
    on = train(*common, "engine=plain", f"speedups.{switch}=true")
    assert (off.result.applied.speedups[switch], on.result.applied.speedups[switch]) == (False, True)
    assert largest_gap(on, off) < ROUNDING["fp32"]


def test_data_that_does_not_fit_streams_through_workers(train, device, monkeypatch):
    resident = train(*DEMANDING, f"device={device}")
    monkeypatch.setattr(devices.KINDS[device], "has_room_for", lambda self, size: size < 1e6)
    streamed = train(*DEMANDING, f"device={device}", "dataset.val_limit=101")
    applied = streamed.result.applied
    assert "streams" in applied.speedups_left_out["resident_data"]
    assert applied.workers >= 1
    assert (resident.metrics.data_bytes, streamed.metrics.data_bytes) == (333 * (3072 + 8), 0)
    assert streamed.series("train", "loss") == pytest.approx(resident.series("train", "loss"), rel=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("loader", ["speedups.resident_data=false", "engine=plain"])
def test_loader_workers_can_be_spawned_as_on_a_mac(train, loader):
    before = torch.multiprocessing.get_start_method()
    torch.multiprocessing.set_start_method("spawn", force=True)
    try:
        spawned = train(*DEMANDING, loader, "workers=1")
    finally:
        torch.multiprocessing.set_start_method(before, force=True)
    assert largest_gap(spawned, train(*DEMANDING)) < ROUNDING["fp32"]


def test_a_speedup_that_cannot_apply_is_reported(train):
    result = train("speedups.cuda_graph=true").result
    assert (result.status, result.applied.speedups["cuda_graph"]) == ("ok", False)
    assert "Trained without cuda_graph: it exists only on CUDA." in result.warnings


def test_a_model_that_breaks_in_channels_last_trains_without_it(train, device):
    common = (*planted("Views"), f"device={device}", "optimizer=sgd", "speedups.cudnn_benchmark=false")
    given_up, never = (train(*common, f"speedups.channels_last={on}") for on in ("true", "false"))
    assert ".view()" in given_up.result.applied.speedups_left_out["channels_last"]
    torch.testing.assert_close(given_up.weights, never.weights)


class ReadBacks(TorchDispatchMode):
    """Counts the values that leave the device."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        on_device = args and isinstance(args[0], torch.Tensor) and not args[0].is_cpu
        if on_device and (isinstance(result, int | float) or getattr(result, "is_cpu", False)):
            self.count += 1
        return result


@pytest.mark.parametrize("engine", ["fast", "plain"])
def test_an_ordinary_fast_step_reads_nothing_back(device, engine):
    if device == "cpu":
        pytest.skip("nothing to read back from")
    spec = spec_of(*small(*DEMANDING, f"device={device}", f"engine={engine}", "speedups.cuda_graph=false"))
    backend = TorchBackend(spec, devices.select(spec))
    batches = backend.data.train.batches(0)
    backend.engine.train((32, 32), [next(batches), next(batches)], 0.1)
    backend.measure_gradient_norm(True)
    with ReadBacks() as read_backs:
        backend.engine.train((32, 32), [next(batches), next(batches)], 0.2)
    assert read_backs.count == (engine == "plain")


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ROUNDING)
def test_graphs_add_no_hidden_update(train, precision):
    common = ("model=resnet18", "device=cuda", f"precision={precision}", "epochs=4", "optimizer=sgd")
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        common += ("speedups.cudnn_benchmark=false",)
        replayed, eager = train(*common), train(*common, "speedups.cuda_graph=false")
    assert replayed.result.applied.speedups["cuda_graph"]
    assert replayed.weights["bn1.num_batches_tracked"] == replayed.metrics.steps == 16
    torch.testing.assert_close(replayed.weights, eager.weights, atol=0, rtol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("model", ["reads_back", "draws_on_the_host", "breaks_capture"])
def test_a_step_that_a_graph_cannot_hold_runs_without_one(train, model, precision):
    common = (*planted(model), "device=cuda", "epochs=2", f"precision={precision}")
    tried, never = train(*common), train(*common, "speedups.cuda_graph=false")
    assert "cuda_graph" in tried.result.applied.speedups_left_out
    torch.testing.assert_close(tried.weights, never.weights)


@pytest.mark.cuda
def test_tf32_is_applied_as_recorded(train):
    exact, rounded = (train("device=cuda", f"tf32={on}") for on in ("false", "true"))
    assert (exact.result.applied.tf32, rounded.result.applied.tf32) == (False, True)
    assert exact.series("train", "loss")[0] != rounded.series("train", "loss")[0]


@pytest.mark.slow
def test_a_compiled_step_learns_the_same(train, device):
    if device == "mps":
        pytest.skip("the simulated device has no Metal compiler")
    common = (f"device={device}", "model.activation=tanh", "epochs=3", "batch=32", "accumulation=2", "clip=1")
    compiled, eager = train(*common, "compile=true"), train(*common)
    assert compiled.result.applied.speedups["compile"]
    assert largest_gap(compiled, eager) < 1e-3
    metrics = compiled.metrics
    assert metrics.compile_seconds > 0
    assert eager.metrics.compile_seconds is None
    parts = metrics.compile_seconds + metrics.warmup_seconds + metrics.timed_seconds
    assert parts == pytest.approx(metrics.train_seconds)


@pytest.mark.long
def test_a_sweeps_trials_share_the_compilers_cache(tmp_path):
    empty = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    command(tmp_path, *small("model.hidden=[]", "compile=true", "steps=2", "seed=0,1"), env=empty)
    results = stored_results(tmp_path)
    assert [result["applied"]["compile_cache_hit"] for result in results] == [False, True]
    assert any("includes the compiler's own" in warning for warning in results[0]["warnings"])


def test_training_goes_on_when_the_compiler_fails(train, monkeypatch):
    def broken(graph, inputs):
        raise RuntimeError("no C++ compiler")

    compile_with = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_with(function, backend=broken))
    monkeypatch.setattr(Cpu, "fast_defaults", lambda self: set())
    tried, never = train(*planted("Views"), "compile=true"), train(*planted("Views"))
    assert any("Trained without compile" in warning for warning in tried.result.warnings)
    assert tried.metrics.compile_seconds is None
    torch.testing.assert_close(tried.weights, never.weights, atol=0, rtol=0)
