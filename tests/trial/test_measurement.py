"""The arithmetic of speed, on a fake clock and a fake asynchronous device; memory and FLOPs, on real ones."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runner import devices
from runner.backends.torch import flops
from runner.backends.torch.backend import TorchBackend
from runner.devices import process_memory
from runner.records.metrics_log import MetricsLog
from runner.records.result import Result
from runner.trial import summary
from runner.trial.hooks import Hooks, TrialView
from runner.trial.loop import Loop
from runner.trial.state import TrainState
from runner.trial.stopwatch import Stopwatch, Timings
from tests.support import planted, small, spec_of
from tests.support.planted_models import MB

STEP, FIRST_OF_ITS_SHAPE, LOADING, EVALUATION, LOGGING = 0.010, 3.0, 0.001, 7.0, 0.2


class FakeMachine:
    """Like a GPU, it takes work at once, and the host's clock catches up only at a sync."""

    def __init__(self):
        self.now = self.queued = 0.0
        self.syncs = 0

    def synchronize(self):
        self.now, self.queued, self.syncs = self.now + self.queued, 0.0, self.syncs + 1

    def stopwatch(self, timings):
        return Stopwatch(timings, self.synchronize, clock=lambda: self.now)


def run_on_fake_machine(tmp_path, *overrides):
    spec, machine, shapes = spec_of(*small("model.hidden=[]", *overrides)), FakeMachine(), set()
    backend, metrics_log = TorchBackend(spec, devices.select(spec)), MetricsLog(tmp_path / "metrics.jsonl")
    loader = backend.data.train
    train, evaluate, batches, flush = backend.train, backend.evaluate, loader.batches, metrics_log.flush

    def slow_train(sizes, *rest):
        machine.queued += STEP if sizes in shapes else FIRST_OF_ITS_SHAPE
        shapes.add(sizes)
        train(sizes, *rest)

    def slow_evaluate(*arguments):
        machine.queued += EVALUATION  # still queued when training goes on
        return evaluate(*arguments)

    def slow_batches(epoch):
        for batch in batches(epoch):
            machine.now += LOADING
            yield batch

    def slow_flush():
        machine.now += LOGGING
        flush()

    backend.train, backend.evaluate = slow_train, slow_evaluate
    loader.batches, metrics_log.flush = slow_batches, slow_flush
    state, result = TrainState(), Result(status="ok", config={})
    hooks = Hooks(TrialView(spec, backend.model, backend.optimizer, tmp_path, metrics_log))
    windows = []
    loop = Loop(spec, backend, state, machine.stopwatch(state.timings), hooks, metrics_log)
    loop.run(between_windows=lambda: windows.append(state.steps))
    assert windows
    summary.measure(result, state, backend)
    return result.metrics, machine, summary.warnings(result, state, backend, spec)


def test_speed_counts_loading_and_steps_and_nothing_else(tmp_path):
    metrics, _, _ = run_on_fake_machine(tmp_path, "batch=16", "epochs=20")  # 12 x 16 + 8 samples an epoch
    warm_steps, warm_samples = 20 * 13 - 4, 20 * 200 - 3 * 16 - 8
    assert metrics.timed_steps == warm_steps
    assert metrics.samples_per_second == pytest.approx(warm_samples / (warm_steps * (STEP + LOADING)))
    assert metrics.step_ms == pytest.approx(11)
    assert metrics.warmup_seconds == pytest.approx(2 * FIRST_OF_ITS_SHAPE + 2 * STEP + 4 * LOADING)
    assert metrics.epoch_seconds == pytest.approx(13 * (STEP + LOADING))
    assert metrics.first_epoch_seconds == pytest.approx(2 * FIRST_OF_ITS_SHAPE + 11 * STEP + 13 * LOADING)


def test_accumulation_counts_each_sample_once(tmp_path):
    metrics, _, _ = run_on_fake_machine(tmp_path, "batch=10", "accumulation=4", "epochs=3")
    assert metrics.samples_per_second == pytest.approx(40 / (STEP + 4 * LOADING))


def test_ordinary_steps_do_not_wait_for_the_device(tmp_path):
    metrics, machine, _ = run_on_fake_machine(tmp_path, "batch=1", "epochs=2")
    assert metrics.steps == 400
    assert machine.syncs < 40


@pytest.mark.parametrize(("steps", "timed"), [(3, False), (5, True)])
def test_a_run_too_short_to_time_says_so(tmp_path, steps, timed):
    metrics, _, doubts = run_on_fake_machine(tmp_path, "batch=8", f"steps={steps}")
    assert (metrics.samples_per_second is not None) == timed
    assert any("Too short to time" in sentence for sentence in doubts)


@given(
    st.lists(st.tuples(st.booleans(), st.integers(1, 512), st.floats(1e-4, 2), st.floats(0, 9)), min_size=1)
)
def test_windows_add_up_to_the_work_inside_them(steps):
    machine = FakeMachine()
    stopwatch = machine.stopwatch(timings := Timings())
    for warm, samples, seconds, pause in steps:
        if stopwatch.open and not warm:
            stopwatch.stop()
        if not stopwatch.open:
            machine.queued += pause
            stopwatch.start(warm)
        machine.queued += seconds
        if stopwatch.count(samples):
            stopwatch.stop()
    if stopwatch.open:
        stopwatch.stop()
    for total in (timings.steady, timings.warmup):
        inside = [step for step in steps if step[0] == total.warm]
        assert total.samples == sum(step[1] for step in inside)
        assert total.seconds == pytest.approx(sum(step[2] for step in inside))


def test_the_peak_includes_what_was_freed_again(train, device):
    if device == "mps" and torch.__version__ < "2.13":
        pytest.skip("MPS keeps no peak before torch 2.13")
    calm, spiky = (train(*planted(name), f"device={device}") for name in ("Linear", "spikes"))
    growth = spiky.metrics.peak_memory_bytes - calm.metrics.peak_memory_bytes
    assert growth == pytest.approx(200 * MB, rel=0.35 if device == "cuda" else 0.15)
    assert not spiky.result.memory_is_lower_bound
    assert spiky.metrics.peak_rss_bytes > 200 * MB


def test_the_peak_leaves_out_the_resident_data(train, device):
    metrics = train("dataset=synthetic", "dataset.limit=65000", "steps=5", f"device={device}").metrics
    assert metrics.data_bytes == 65_100 * (3072 + 8)
    weights_gradients_and_adam = 4 * 4 * 820_874
    assert weights_gradients_and_adam * (device != "cpu") <= metrics.peak_memory_bytes < 150 * MB


def test_where_the_systems_peak_cannot_be_reset_the_figure_is_a_labelled_lower_bound(train, monkeypatch):
    monkeypatch.setattr(process_memory, "recent_peak_rss", lambda: 10**12)  # an earlier, higher peak
    monkeypatch.setattr(process_memory, "reset_peak_rss", lambda: False)
    result = train(*planted("holds")).result
    assert result.memory_is_lower_bound
    assert result.metrics.peak_memory_bytes == pytest.approx(200 * MB, rel=0.2)


def test_memory_is_logged_over_time(train, device):
    trained = train(f"device={device}", "epochs=3")
    names = {"cpu": [], "mps": ["allocated", "driver"], "cuda": ["allocated", "reserved"]}[device]
    for name in ("rss", *names):
        assert len(trained.series("memory", f"{name}_bytes")) >= 3
        assert min(trained.series("memory", f"{name}_bytes")) > MB


def test_a_model_that_cannot_be_counted_keeps_its_result(train, monkeypatch):
    monkeypatch.setattr(flops, "flops_per_sample", lambda *_: [][0])
    result = train("epochs=3").result
    assert (result.status, result.metrics.flops_per_sample) == ("ok", None)
    assert any("FLOP/s could not be measured" in sentence for sentence in result.warnings)


def test_flops_match_a_count_by_hand(train, device):
    metrics = train(f"device={device}", "epochs=3").metrics
    first, rest = 3072 * 256, 256 * 128 + 128 * 10
    assert metrics.flops_per_sample == 2 * (2 * first + 3 * rest)  # the input needs no gradient
    assert metrics.flops_per_second == pytest.approx(metrics.flops_per_sample * metrics.samples_per_second)
    assert metrics.ceiling_share == pytest.approx(metrics.flops_per_second / metrics.ceiling_flops_per_second)


@pytest.mark.cuda
def test_energy_is_read_from_the_card(train):
    pynvml = pytest.importorskip("pynvml")
    metrics = train("device=cuda", "steps=1000000", "eval_every=1000000", "stop_after=3").metrics
    card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties().uuid}")
    assert 1 < metrics.mean_watts < 1.2 * pynvml.nvmlDeviceGetEnforcedPowerLimit(card) / 1000
