"""Energy, from stand-ins for Apple's counters and Linux's, on a fake clock and in real trials."""

import importlib.metadata
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.common import suspension
from runner.devices import energy as meters
from runner.devices.energy import AppleMeter, RaplMeter
from runner.errors import TrialWarning, UnsupportedError
from runner.records.outputs import TrialFolder
from runner.records.result import Metrics, Result
from runner.trial import energy
from runner.trial.energy import EnergyGauge
from runner.trial.stopwatch import Stopwatch, Timings
from runner.trial.trial import Trial
from tests import mps_sim
from tests.mps_sim.site import zeus_apple_silicon as zeus
from tests.support import small, spec_of

SPEED = 100
Monitor = zeus.AppleEnergyMonitor


class Time:
    now = 1000.0

    def __call__(self):
        return self.now

    def run(self, seconds):
        self.now += seconds


@pytest.fixture
def time(monkeypatch):
    """The fake clock of a Mac whose counters all move."""
    monkeypatch.setitem(sys.modules, "zeus_apple_silicon", zeus)
    monkeypatch.setattr(Monitor, "clock", clock := Time())
    monkeypatch.delenv("MPS_SIM_MACOS", raising=False)
    return clock


def measure(meter, time, seconds=10, timings=None):
    """Windows of half a second, with a warm-up before them and an evaluation after each."""
    timings = timings or Timings()
    stopwatch = Stopwatch(timings, lambda: None, [EnergyGauge(timings.energy, meter, time)], time)
    for warm in [False, *[True] * int(2 * seconds)]:
        stopwatch.start(warm)
        time.run(0.5)
        stopwatch.stop()
        time.run(0.1)
    result = Result(status="ok", config={}, metrics=Metrics(samples_per_second=SPEED))
    stopwatch.report(result)
    return result


def summary(result):
    watts = result.metrics.mean_watts
    assert result.metrics.joules_per_sample == (watts and pytest.approx(watts / SPEED))
    return watts and round(watts, 1), result.energy_method, result.energy_lacks


def bend(monkeypatch, counter, reading):
    """`reading` gives the time up to which this counter has counted."""
    true = Monitor.millijoules
    monkeypatch.setattr(
        Monitor,
        "millijoules",
        lambda self, name, at: true(self, name, reading(at) if name == counter else at),
    )


def test_the_parts_that_a_trial_uses_are_added_up(time):
    assert summary(measure(AppleMeter("M2", True), time)) == (20, "IOReport: CPU + GPU + memory", [])
    assert summary(measure(AppleMeter("M2", False), time)) == (8, "IOReport: CPU + memory", [])


@pytest.mark.parametrize(("gpu", "watts", "lacks"), [(12, 21, []), (0, 8, ["GPU"])])
def test_the_gpus_own_memory_counts_with_it(time, monkeypatch, gpu, watts, lacks):
    monkeypatch.setitem(zeus.WATTS, "gpu_sram_mj", 1)
    monkeypatch.setitem(zeus.WATTS, "gpu_mj", gpu)
    assert summary(measure(AppleMeter("M2", True), time))[::2] == (watts, lacks)


def test_a_short_trial_has_no_figure(time):
    assert summary(measure(AppleMeter("M2", True), time, 1.5)) == (None, None, [])


def test_a_missing_counter_leaves_a_labelled_partial_sum(time, monkeypatch):
    monkeypatch.setitem(zeus.WATTS, "dram_mj", None)
    assert summary(measure(AppleMeter("M1", True), time)) == (18, "IOReport: CPU + GPU", ["memory"])


def test_stalled_counters_are_unknown_and_never_zero(time, monkeypatch):
    monkeypatch.setenv("MPS_SIM_MACOS", "27")
    assert summary(measure(AppleMeter("M2", True), time)) == (12, "IOReport: GPU", ["CPU", "memory"])
    assert summary(measure(AppleMeter("M2", False), time)) == (None, None, ["CPU", "memory"])


@pytest.mark.parametrize(
    "reading",
    [lambda at: min(at, 1008), lambda at: 0 if at < 1006.3 else at],
    ids=["stops", "wakes with all that it held back"],
)
def test_a_counter_that_stalls_for_part_of_the_trial_is_unknown(time, monkeypatch, reading):
    bend(monkeypatch, "cpu_total_mj", reading)
    assert summary(measure(AppleMeter("M2", True), time)) == (14, "IOReport: GPU + memory", ["CPU"])


def test_a_counter_that_moves_in_batches_needs_a_long_trial(time, monkeypatch):
    bend(monkeypatch, "cpu_total_mj", lambda at: at // 2.13 * 2.13)
    assert measure(AppleMeter("M5 Max", True), time, 5).energy_lacks == ["CPU"]
    assert summary(measure(AppleMeter("M5 Max", True), time, 60))[::2] == (pytest.approx(20, rel=0.03), [])


@pytest.mark.parametrize(("version", "lacks"), [("1.1.0", ["CPU"]), ("1.2.0", [])])
def test_half_of_an_ultras_cpu_is_not_taken_for_the_whole(time, monkeypatch, version, lacks):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    assert measure(AppleMeter("Apple M2 Ultra", True), time).energy_lacks == lacks


def test_a_counter_that_fails_warns_once_and_is_unknown(time, monkeypatch):
    bend(monkeypatch, "gpu_mj", lambda at: at / (at < 1006))
    with pytest.warns(TrialWarning, match="energy use could not be read") as caught:
        assert measure(AppleMeter("M2", True), time).metrics.mean_watts is None
    assert len(caught) == 1


def test_a_window_in_which_the_trial_was_suspended_is_left_out(time, monkeypatch):
    timings = Timings()
    stopwatch = Stopwatch(
        timings, lambda: None, [EnergyGauge(timings.energy, AppleMeter("M2", True), time)], time
    )
    stopwatch.start(warm=True)
    time.run(60)
    monkeypatch.setattr(suspension.clock, "suspended_seconds", suspension.clock.suspended_seconds + 60)
    stopwatch.stop()
    assert timings.energy.parts == {}


def test_a_mac_without_counters_gives_the_reason(time, monkeypatch):
    def refuse(self):
        raise RuntimeError("Failed to create IOReport subscription.")

    monkeypatch.setattr(Monitor, "__init__", refuse)
    with pytest.raises(UnsupportedError, match="virtual machine: Failed to create"):
        AppleMeter("M1", True)
    monkeypatch.setitem(sys.modules, "zeus_apple_silicon", None)
    with pytest.raises(UnsupportedError, match="pip install zeus-apple-silicon"):
        AppleMeter("M1", True)


class Powercap(Time):
    """Linux's files for two sockets. Their counters wrap every 130 J."""

    RANGE = 130_000_000

    def __init__(self, folder, monkeypatch, with_dram=True):
        monkeypatch.setattr(meters, "_POWERCAP", folder)
        zones = {"intel-rapl:0": ("package-0", 50), "intel-rapl:1": ("package-1", 40)}
        zones |= {"intel-rapl:0:0": ("core", 30), "intel-rapl:2": ("psys", 200)}
        zones |= {"intel-rapl-mmio:0": ("package-0", 50)} | (
            {"intel-rapl:0:1": ("dram", 7)} if with_dram else {}
        )
        self.watts = {folder / zone: watts for zone, (_, watts) in zones.items()}
        for zone, (name, _) in zones.items():
            (folder / zone).mkdir()
            (folder / zone / "name").write_text(f"{name}\n")
            (folder / zone / "max_energy_range_uj").write_text(f"{self.RANGE}\n")
        self.run(0)

    def run(self, seconds):
        super().run(seconds)
        for zone, watts in self.watts.items():
            (zone / "energy_uj").write_text(f"{round(1e6 * watts * self.now) % self.RANGE}\n")


@pytest.mark.parametrize(
    ("with_dram", "expected"),
    [(True, (97, "RAPL: CPU + memory", [])), (False, (90, "RAPL: CPU", ["memory"]))],
)
def test_rapl_counts_each_zone_once_across_wraps(tmp_path, monkeypatch, with_dram, expected):
    linux = Powercap(tmp_path, monkeypatch, with_dram)
    assert summary(measure(RaplMeter(), linux)) == expected


def test_one_sockets_stalled_counter_is_not_hidden_by_the_other(tmp_path, monkeypatch):
    linux = Powercap(tmp_path, monkeypatch)
    del linux.watts[tmp_path / "intel-rapl:1"]
    assert summary(measure(RaplMeter(), linux)) == (7, "RAPL: memory", ["CPU"])


def test_rapl_that_is_hidden_or_unreadable_gives_the_reason(tmp_path, monkeypatch):
    Powercap(tmp_path, monkeypatch)
    (tmp_path / "intel-rapl:1" / "energy_uj").unlink()  # Root could read it whatever its mode.
    with pytest.raises(UnsupportedError, match="Only root"):
        RaplMeter()
    monkeypatch.setattr(meters, "_POWERCAP", tmp_path / "none")
    with pytest.raises(UnsupportedError, match="no RAPL counters"):
        RaplMeter()


def test_a_resumed_trial_adds_to_its_energy_unless_the_meter_is_another(time, tmp_path, monkeypatch):
    timings = Timings()
    assert [measure(AppleMeter("M2", False), time, 1.5, timings).energy_lacks for _ in "ab"] == [[], []]
    assert timings.energy.seconds == pytest.approx(3)
    linux = Powercap(tmp_path, monkeypatch)
    assert summary(measure(RaplMeter(), linux, 2.5, timings)) == (97, "RAPL: CPU + memory", [])


@given(st.lists(st.tuples(st.floats(0.01, 1), st.sampled_from([None, 0, -1, 1, 1, 1, 1])), min_size=1))
def test_a_figure_is_never_zero_and_never_above_the_truth(windows):
    part = energy.PartEnergy()
    for seconds, works in windows:
        part.add(works and works * 30 * seconds, seconds)
    assert part.watts is None or 0 < part.watts <= 30.0001
    if all(works == 1 for _, works in windows):
        assert part.watts == pytest.approx(30)


@pytest.mark.mps
@pytest.mark.skipif(not mps_sim.is_active(), reason="knows the simulated Mac's power")
@pytest.mark.parametrize("mode", [small("epochs=3"), ["model=mlp", "mode=inference", "steps=20"]])
def test_a_trial_on_the_simulated_mac(tmp_path, monkeypatch, mode):
    monkeypatch.setattr(energy, "MIN_ENERGY_SECONDS", 0)
    monkeypatch.setenv("MPS_SIM_MACOS", "27")
    spec = spec_of(*mode).model_copy(update={"device": "mps"})
    result = Trial(spec, TrialFolder(tmp_path)).run()
    assert (result.energy_method, result.energy_lacks) == ("IOReport: GPU", ["CPU", "memory"])
    assert result.metrics.mean_watts == pytest.approx(12, rel=0.2)
    assert result.metrics.joules_per_sample == result.metrics.mean_watts / result.metrics.samples_per_second


def test_a_trial_says_why_it_lacks_its_objective(train):
    assert "no figure for objective=energy. It needs 2 s" in " ".join(
        train("objective=energy").result.warnings
    )
