import json
import time
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import flop_registry

from runner import devices
from runner.backends.torch import flops
from runner.backends.torch.backend import TorchBackend
from runner.data.loaders.transforms import SampleTransform
from runner.devices.torch_private import TorchDispatchMode
from runner.records.files import read_record
from runner.records.profile import Profile
from runner.sweep.children import environment_for
from runner.tools.profiler import pace, profiler
from runner.tools.profiler.layers import time_layers
from runner.tools.profiler.memory import split_memory
from runner.tools.profiler.phases import time_phases
from runner.tools.profiler.stepping import endless_batches
from runner.trial import trial
from tests.support import command, faulty, small, spec_of, stored_results, sweep_folder

TINY = ("model.hidden=[16]", "dataset.size=8", "batch=16")
PROFILED = ("profile=true", "profiler.steps=2")
ONE_STEP = ("steps=1", "dataset.val_limit=4")


@pytest.fixture(autouse=True)
def _no_matrix_benchmark(monkeypatch):
    monkeypatch.setattr(flops, "matmul_ceiling", lambda device: 1e12)


def profile_of(trained):
    profile = read_record(trained.folder.profile_file, Profile)
    assert profile, (trained.result.reason, trained.result.warnings)
    return profile


def setup_of(*overrides):
    spec = spec_of(*small(*overrides))
    return TorchBackend(spec, devices.select(spec))


class QueueClock:
    """An asynchronous device: its work takes time only once somebody waits for it."""

    def __init__(self, device):
        self.now = self.queued = 0.0
        device.synchronize = self._wait

    def __call__(self):
        return self.now

    def queue(self, milliseconds):
        self.queued += milliseconds / 1000

    def spend(self, milliseconds):
        self.now += milliseconds / 1000

    def _wait(self):
        self.now, self.queued = self.now + self.queued, 0.0

    def cost(self, layer, forward, backward):
        def hook(_, __, output):
            self.queue(forward)
            output.grad_fn.register_hook(lambda *_: self.queue(backward))

        layer.register_forward_hook(hook)


class OperatorClock(TorchDispatchMode):
    """The time on an imaginary device, where a launch takes 50 microseconds and a GFLOP 50 milliseconds."""

    now = 0.0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        formula = flop_registry.get(func.overloadpacket)
        self.now += 50e-6 + (50e-12 * formula(*args, **(kwargs or {}), out_val=result) if formula else 0)
        return result


@pytest.fixture
def clock(monkeypatch):
    """Inside `with clock`, the profiler's timings depend only on the operators that run."""
    clock = OperatorClock()
    for name in ("time_pace", "time_phases", "time_layers", "time_launch"):
        monkeypatch.setattr(profiler, name, partial(getattr(profiler, name), clock=lambda: clock.now))
    return clock


def test_profiling_changes_nothing_that_the_trial_reports(train, device, monkeypatch):
    settings = (*faulty.model("stack"), f"device={device}", "batch=8", "dataset.limit=48", "optimizer=sgd")
    # Two CUDA runs agree to the bit only with the same, repeatable kernels.
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    plain, profiled = train(*settings), train(*settings, *PROFILED)
    profile_of(profiled)
    assert not plain.folder.profile_dir.exists()
    exact = {"rtol": 0, "atol": 1e-4 if device == "cuda" else 0}
    torch.testing.assert_close(profiled.weights, plain.weights, **exact)
    for name in ("steps", "samples_seen", "timed_steps"):
        assert getattr(profiled.metrics, name) == getattr(plain.metrics, name)
    assert profiled.series("train", "loss") == pytest.approx(plain.series("train", "loss"), abs=exact["atol"])
    assert profiled.result.applied == plain.result.applied


def test_the_profilers_memory_and_time_are_not_the_trials(train, device, monkeypatch):
    clock = count()

    def greedy(spec, setup, *_):
        torch.ones(50_000_000, device=setup.device.torch)
        monkeypatch.setattr(time, "perf_counter", lambda: 1e12 + next(clock))

    monkeypatch.setattr(trial, "write_profile", greedy)
    metrics = train(*TINY, *PROFILED, f"device={device}").metrics
    assert next(clock) == 0
    assert metrics.peak_memory_bytes < 200e6
    assert metrics.total_seconds < 1e6


def test_the_files(train, device):
    trained = train(*TINY, *PROFILED, f"device={device}", "accumulation=2", "precision=fp16")
    profile = profile_of(trained)
    assert list(profile.phases_ms) == ["data", "copy", "forward", "backward", "optimizer"]
    assert [layer.kind for layer in profile.layers] == [
        "Flatten",
        "Linear",
        "ReLU",
        "Dropout",
        "Linear",
        "loss",
    ]

    events = json.loads((trained.folder.profile_dir / "trace.json").read_text())["traceEvents"]
    on_host = [event["name"] for event in events if event.get("cat") == "user_annotation"]
    assert (on_host.count("runner: forward"), on_host.count("runner: optimizer")) == (4, 2)
    assert "aten::addmm" in (trained.folder.profile_dir / "operators.txt").read_text()

    costs = [operator.device_ms if device == "cuda" else operator.host_ms for operator in profile.operators]
    assert None not in costs, profile.operators
    assert costs == sorted(costs, reverse=True)
    assert all((operator.device_ms is None) == (device != "cuda") for operator in profile.operators)
    assert any("sees only the host" in note for note in profile.notes) == (device == "mps")


def test_phases_wait_for_the_device():
    step = setup_of(*TINY, "accumulation=2").engine.step
    clock = QueueClock(step.device)
    clock.cost(step.model[1], forward=3, backward=5)
    step.optimizer.register_step_post_hook(lambda *_: clock.queue(7))
    step.device.receive = lambda tensor: clock.queue(0.5) or tensor
    groups = (clock.spend(11) or group for group in endless_batches(step.loader))
    expected = {"fetch": 11, "data": 0, "copy": 1, "forward": 6, "backward": 10, "optimizer": 7}
    assert time_phases(step, groups, 3, clock) == pytest.approx(expected)


def test_each_layer_gets_its_own_time(device):
    step = setup_of(*faulty.model("stack"), f"device={device}", "batch=4").engine.step
    clock = QueueClock(step.device)
    clock.cost(step.model.block1.conv, forward=2, backward=30)
    clock.cost(step.model.block1.act, forward=5, backward=7)  # in place
    clock.cost(step.model.head, forward=11, backward=13)
    layers = time_layers(step, next(endless_batches(step.loader)), 2, clock)
    times = {layer.name: (round(layer.forward_ms), round(layer.backward_ms)) for layer in layers}
    planted = {"block1.conv": (2, 30), "block1.act": (5, 7), "head": (11, 13)}
    assert {name: both for name, both in times.items() if any(both)} == planted
    assert "block1" not in times
    assert not any(module._forward_pre_hooks for module in step.model.modules())


def test_pace_tells_loading_from_fixed_and_growing_work():
    engine = setup_of(*TINY).engine
    clock = QueueClock(engine.step.device)
    engine.step.model.register_forward_pre_hook(lambda _, inputs: clock.queue(10 + len(inputs[0])))
    groups = (clock.spend(4) or group for group in endless_batches(engine.step.loader))
    measured = pace.time_pace(engine, groups, 3, clock)
    assert vars(measured) == pytest.approx({"step_ms": 30, "fetch_ms": 4, "preloaded_ms": 26, "tiny_ms": 12})
    assert engine.step.loader.sampler.batch == 16


def test_memory_split_against_sizes_by_hand(device):
    step = setup_of(*TINY, f"device={device}", "accumulation=2").engine.step
    weights = 4 * (192 * 16 + 16 + 16 * 10 + 10)
    # One pass keeps its inputs, the ReLU's output, log-probabilities, indices with labels, and a total.
    activations = 16 * (4 * 192 + 4 * 16 + 4 * 10 + 2 * 8) + 4
    assert split_memory(step, next(endless_batches(step.loader))) == {
        "weights": weights,
        "gradients": weights,
        "optimizer_state": 2 * weights + 4 * 4,
        "activations": activations,
    }


def test_a_slow_loader_is_data_bound_and_the_advice_removes_it(train, device, clock, monkeypatch):
    transform, slowed = SampleTransform.__call__, []

    def slowly(*arguments):
        slowed.append(True)
        clock.now += 0.02
        return transform(*arguments)

    monkeypatch.setattr(SampleTransform, "__call__", slowly)
    settings = (*TINY, "batch=4", "steps=1", "dataset.val_limit=1", "engine=plain", f"device={device}")
    with clock:
        profile = profile_of(train(*settings, "profile=true", "profiler.steps=1"))
    assert profile.diagnosis.bound_by == "data", profile
    assert profile.phases_ms["data"] >= 4 * 20
    slowed.clear()
    assert train(*settings, *profile.diagnosis.advice).result.status == "ok"
    assert not slowed


def test_tiny_layers_are_launch_bound(train, device, clock):
    settings = (
        *faulty.model("tiny_layers", depth=10),
        "batch=4",
        "speedups.cuda_graph=false",
        f"device={device}",
    )
    with clock:
        profile = profile_of(train(*settings, *PROFILED, *ONE_STEP))
    advice = ["speedups.cuda_graph=true"] if device == "cuda" else ["batch=16"]
    assert (profile.diagnosis.bound_by, profile.diagnosis.advice) == ("launch", advice), profile.evidence


def test_wide_convolutions_are_compute_bound(train, device, clock):
    settings = (*faulty.model("wide", width=32), "batch=16", "speedups.cuda_graph=false", f"device={device}")
    with clock:
        profile = profile_of(train(*settings, *PROFILED, *ONE_STEP))
    assert profile.diagnosis.bound_by == "compute", profile.evidence
    assert max(profile.layers, key=lambda layer: layer.backward_ms).name == "2", profile.layers


def test_the_gain_of_each_precision_is_measured(train, monkeypatch):
    ceilings = {torch.float32: 2e12, torch.bfloat16: 8e12, torch.float16: 1e12}
    monkeypatch.setattr(flops, "matmul_ceiling", lambda device: ceilings[device.dtype])
    assert profile_of(train(*TINY, *PROFILED)).evidence.precision_gains == {"bf16": 4, "fp16": 0.5}


@pytest.mark.cuda
def test_a_run_that_replayed_graphs_is_diagnosed_as_such(train):
    trained = train(*faulty.model("tiny_layers"), "batch=4", "device=cuda", *PROFILED)
    assert trained.result.applied.speedups["cuda_graph"], trained.result.applied
    profile = profile_of(trained)
    assert profile.diagnosis.bound_by == "compute", profile.evidence
    assert "replayed" in profile.diagnosis.sentence
    assert "cuda_graph" not in profile.diagnosis.sentence


@pytest.mark.slow
@pytest.mark.mps
def test_a_full_device_is_memory_bound_and_the_advice_lowers_the_peak(train, monkeypatch):
    settings = (*faulty.model("stack"), "device=mps", "batch=32", "dataset.limit=32", "dataset.val_limit=8")
    monkeypatch.setattr(devices.Mps, "memory_budget", lambda _: 1_000_000)
    before = train(*settings, *PROFILED)
    diagnosis = profile_of(before).diagnosis
    assert (diagnosis.bound_by, diagnosis.advice) == ("memory", ["batch=16", "accumulation=2"])
    after = train(*settings, *diagnosis.advice)
    assert after.metrics.peak_memory_bytes < 0.7 * before.metrics.peak_memory_bytes


@pytest.mark.mps
def test_signposts_and_metal_capture(train, monkeypatch):
    entered = []

    @contextmanager
    def signposts(**_):
        entered.append("signposts")
        yield

    @contextmanager
    def capture(name):
        yield
        Path(f"0000-{name}.gputrace").mkdir()

    monkeypatch.setattr(torch.mps.profiler, "profile", signposts)
    monkeypatch.setattr(torch.mps.profiler, "metal_capture", capture)
    monkeypatch.setattr(torch.mps.profiler, "is_metal_capture_enabled", lambda: True)
    trained = train(*TINY, *PROFILED, "device=mps", "profiler.signposts=true", "profiler.metal_capture=true")
    assert entered == ["signposts"]
    assert (trained.folder.profile_dir / "0000-step.gputrace").exists()
    assert ".gputrace" in profile_of(trained).notes[-1]


def test_metal_capture_is_enabled_only_when_it_is_used():
    assert (
        environment_for(spec_of("profile=true", "profiler.metal_capture=true"))["MTL_CAPTURE_ENABLED"] == "1"
    )
    assert "MTL_CAPTURE_ENABLED" not in environment_for(spec_of("profiler.metal_capture=true"))


def test_mps_tools_elsewhere_say_that_they_did_nothing(train):
    notes = profile_of(train(*TINY, *PROFILED, "profiler.signposts=true")).notes
    assert notes == ["profiler.signposts did nothing: it exists only on MPS."]


@pytest.mark.parametrize("mode", ["recompute", "disk"])
def test_the_compiler_is_advised_whatever_happens_to_activations(train, tmp_path, mode):
    settings = (*faulty.model("stack"), "batch=8", "steps=1", f"offload.dir={tmp_path}")
    trained = train(*settings, f"activations={mode}", *PROFILED)
    seen = profile_of(trained).evidence
    assert "compile" in seen.untried
    assert "compile" not in trained.result.applied.speedups_left_out
    assert (seen.recomputes, seen.spills) == (mode == "recompute", mode == "disk")


@pytest.mark.parametrize(
    ("setting", "name", "expected"),
    [
        ("seed=0", "resident_data", True),
        ("seed=0", "compile", True),
        pytest.param("batch=500", "compile", False, marks=pytest.mark.filterwarnings("ignore:There are")),
        ("optimizer=sgd", "cuda_graph", True),
        ("optimizer=lbfgs", "cuda_graph", False),
        ("optimizer=lbfgs", "fused_optimizer", False),
        ("activations=recompute", "cuda_graph", True),
        ("activations=disk", "cuda_graph", False),
    ],
)
def test_a_speed_up_that_only_lacks_another_can_still_be_advised(monkeypatch, setting, name, expected):
    monkeypatch.setattr(devices.Cpu, "refused_speedups", lambda _: {})
    flags = setup_of(*faulty.model("stack"), "engine=plain", setting).engine.flags
    assert flags.could_apply(name) == expected
    assert flags.left_out == {}


class EachStep:
    calls = 0

    def step(self, trial):
        EachStep.calls += 1


class EachEpoch:
    def epoch(self, trial):
        pass


def test_the_profiler_knows_of_step_hooks_and_does_not_call_them(train, monkeypatch):
    monkeypatch.setattr(EachStep, "calls", 0)
    hooks = (f"+hooks.often._target_={__name__}.EachStep", f"+hooks.seldom._target_={__name__}.EachEpoch")
    trained = train(*TINY, *PROFILED, *hooks, "steps=20")
    seen = profile_of(trained).evidence
    assert (seen.step_hooks, seen.trained_step_ms) == (["often"], trained.metrics.step_ms)
    assert EachStep.calls == 20


@pytest.mark.mps
def test_the_profiler_knows_that_the_budget_is_memory_limit(train):
    assert profile_of(train(*TINY, *PROFILED, "device=mps", "memory_limit=1GB")).evidence.budget_is_limit


def test_lbfgs_is_profiled(train):
    settings = (*TINY, "optimizer=lbfgs", "optimizer.max_iter=4", "steps=2")
    profile = profile_of(train(*settings, *PROFILED))
    assert profile.memory_bytes["activations"] == 16 * (4 * 192 + 4 * 16 + 4 * 10 + 2 * 8) + 4
    assert profile.memory_bytes["optimizer_state"] > 4 * profile.memory_bytes["weights"]  # its history
    assert any("as many passes" in note for note in profile.notes)


def test_lbfgs_is_timed_with_all_its_passes():
    engine = setup_of(*TINY, "optimizer=lbfgs", "optimizer.max_iter=4").engine
    clock = QueueClock(engine.step.device)
    engine.step.model.register_forward_pre_hook(lambda *_: clock.queue(10))
    assert pace.time_pace(engine, endless_batches(engine.step.loader), 30, clock).preloaded_ms > 39


def test_a_profiler_failure_is_a_warning(train, monkeypatch):
    monkeypatch.setattr(torch.profiler.profile, "export_chrome_trace", lambda *_: 1 / 0)
    result = train(*TINY, *PROFILED).result
    assert result.status == "ok"
    (warning,) = (warning for warning in result.warnings if "profiler" in warning)
    assert "ZeroDivisionError" in warning


@pytest.mark.slow
def test_a_crash_while_profiling_leaves_the_trial_standing(tmp_path):
    done = command(tmp_path, *small(*faulty.model("dies_when_profiled"), *PROFILED))
    assert done.returncode == 0, done.stdout + done.stderr
    (result,) = stored_results(tmp_path)
    assert result["status"] == "ok"
    assert any("profiler did not finish" in warning for warning in result["warnings"])
    assert (sweep_folder(tmp_path) / "0" / "checkpoint.pt").exists()


@pytest.mark.long
def test_a_compiled_run_is_not_told_to_compile(train):
    trained = train(*TINY, *PROFILED, "compile=true")
    assert trained.result.applied.speedups["compile"]
    profile = profile_of(trained)
    assert "compile" not in profile.evidence.untried
    assert len(profile.layers) == 6


@pytest.mark.slow
def test_profiling_with_loader_workers(train, device):
    profile = profile_of(
        train(*TINY, *PROFILED, f"device={device}", "speedups.resident_data=false", "workers=1")
    )
    assert profile.evidence.workers == 1
    assert "resident_data" in profile.evidence.untried
