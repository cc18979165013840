"""Noticing other programs: from made-up counters, and from a real process that takes the trial's core."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from runner.common import cpu_load, suspension
from runner.common.cpu_load import CpuLoad
from runner.devices import metal_clients
from runner.records.result import Metrics, Result
from runner.trial.contention import Contention, CpuGauge, GpuGauge, busy_warnings

CORES = 8
START = CpuLoad({1: 50.0}, own=100, everyone=900, idle=5000, stolen=3, throttlings=0)


@pytest.fixture(autouse=True)
def _marking(monkeypatch):
    monkeypatch.delenv("RUNNER_IGNORE_BUSY")


@pytest.fixture
def time(monkeypatch):
    time = SimpleNamespace(now=1.0)
    monkeypatch.setattr(suspension, "clock", lambda: time.now)
    return time


def judged(contention, seconds):
    result = Result(status="ok", config={}, metrics=Metrics(timed_seconds=seconds))
    contention.report(result)
    return result


def after_a_window(monkeypatch, time, own, waited, others, stolen=0, throttlings=0, seconds=10):
    """The figures are in cores."""
    idle = CORES - own - others - stolen
    grown = [seconds * cores for cores in (waited, own, own + others, idle, stolen)]
    before = [START.waiting[1], START.own, START.everyone, START.idle, START.stolen]
    waiting, *rest = map(sum, zip(before, grown, strict=True))
    readings = iter([START, CpuLoad({1: waiting}, *rest, throttlings)])
    monkeypatch.setattr(cpu_load, "read", lambda groups: next(readings))
    gauge = CpuGauge(contention := Contention(), [])
    gauge.start()
    time.now += seconds
    gauge.stop(counts=True)
    return judged(contention, seconds)


@pytest.mark.parametrize(
    ("load", "share", "busy"),
    [
        pytest.param({"own": 8, "waited": 0.01, "others": 0}, 0, False, id="alone"),
        pytest.param({"own": 4, "waited": 0.02, "others": 3}, 0.02, False, id="others on free cores"),
        pytest.param({"own": 7.98, "waited": 8, "others": 0.02}, 0.02, False, id="more threads than cores"),
        pytest.param({"own": 1.5, "waited": 0.2, "others": 1}, 0, False, id="threads that wake often"),
        pytest.param({"own": 7.5, "waited": 0.5, "others": 0.5}, 0.5, True, id="half a core is taken"),
        pytest.param({"own": 0.7, "waited": 0, "others": 0, "stolen": 0.3}, 0.3, True, id="by the host"),
        pytest.param({"own": 4, "waited": 4, "others": 4, "throttlings": 9}, None, False, id="a quota"),
        pytest.param({"own": 7, "waited": 1, "others": 1, "seconds": 0.05}, 1, False, id="too short"),
    ],
)
def test_a_trial_is_busy_only_if_it_waited_while_others_ran(monkeypatch, time, load, share, busy):
    result = after_a_window(monkeypatch, time, **load)
    assert (result.metrics.cpu_contention, result.busy) == (pytest.approx(share), busy)
    assert ["took the CPU" in warning for warning in busy_warnings(result)] == [True] * busy


def test_the_mark_can_be_turned_off_and_the_figure_stays(monkeypatch, time):
    monkeypatch.setenv("RUNNER_IGNORE_BUSY", "1")
    result = after_a_window(monkeypatch, time, own=7.5, waited=0.5, others=0.5)
    assert (result.metrics.cpu_contention, result.busy, busy_warnings(result)) == (0.5, False, [])


@pytest.mark.parametrize(
    ("shares", "share", "busy"),
    [([0.1, 0.1], 0.1, False), ([0, 0.9], 0.45, True), ([None, 0.3], 0.3, True), ([None, None], None, False)],
)
def test_the_gpus_share_is_a_mean_over_the_time_that_has_readings(time, shares, share, busy):
    readings = iter([None, *shares])
    device = SimpleNamespace(share_of_others=lambda own: next(readings))
    gauge = GpuGauge(contention := Contention(), [], device)
    for _ in range(20):
        gauge.start()
        time.now += 0.5
        gauge.stop(counts=True)
    result = judged(contention, 10)
    assert (result.metrics.gpu_contention, result.busy) == (pytest.approx(share), busy)


def test_a_macs_other_gpu_clients_are_added_up(monkeypatch):
    def listing(*clients):
        return "".join(
            "+-o AGXDeviceUserClient  <class AGXDeviceUserClient>\n"
            f'  "IOUserClientCreator" = "pid {pid}, a b"\n'
            f'  "AppUsage" = ({{"API"="Metal","accumulatedGPUTime"={int(1e9 * seconds)}}})\n'
            for pid, seconds in clients
        )

    before, after = [(7, 1), (8, 30), (9, 99)], [(7, 6), (8, 31), (8, 2), (10, 1)]
    listings, times = iter([listing(*before), listing(*after), ""]), iter([0, 10, 20])
    ioreg = SimpleNamespace(run=lambda *_, **__: SimpleNamespace(stdout=next(listings)))
    monkeypatch.setattr(metal_clients, "subprocess", ioreg)
    monkeypatch.setattr(metal_clients, "time", SimpleNamespace(monotonic=lambda: next(times)))
    clients = metal_clients.MetalClients()
    assert [clients.share_of_others({7}) for _ in range(3)] == [None, pytest.approx(0.4), None]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="only Linux can pin a process to a core")
def test_a_program_on_the_trials_core_marks_it(train, monkeypatch):
    # A real trial has a process group of its own. Here, pytest's other workers share it.
    monkeypatch.setattr(cpu_load, "members", lambda groups: [os.getpid()])
    if cpu_load.read([os.getpgrp()]) is None:
        pytest.skip("this kernel does not count waiting")
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        spinning = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
        with subprocess.Popen(spinning, stdout=subprocess.PIPE, process_group=0) as other:
            try:
                other.stdout.readline()
                result = train("steps=1000000", "eval_every=1000000", "stop_after=1").result
            finally:
                other.kill()
    finally:
        os.sched_setaffinity(0, cores)
    if result.metrics.cpu_contention is None:
        pytest.skip("this job's CPU quota paused it")
    assert (result.busy, result.metrics.cpu_contention > 0.3) == (True, True)
    assert any("Other programs took the CPU" in warning for warning in result.warnings)
