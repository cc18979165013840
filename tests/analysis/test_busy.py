"""Timings from a busy machine are shown and marked, and decide nothing."""

import pytest

from runner.analysis import columns, formats
from runner.analysis.captions import captions
from runner.analysis.check import check
from runner.analysis.findings import findings
from runner.analysis.ranking import rankings
from runner.analysis.report import standing
from runner.analysis.report.page import render
from tests.support.stored import compared, store, trial


def sweep(path, speeds, key="batch", **shared):
    """A negative speed is one that was measured on a busy machine."""
    trials = [
        trial({key: value, "repeats": len(own)} | shared, abs(speed), busy=speed < 0)
        for value, own in speeds.items()
        for speed in own
    ]
    return store(path, trials, [key])


def test_a_busy_repeat_is_left_out_of_the_timings_only(tmp_path):
    trials = [
        trial({}, 100),
        trial({}, 100),
        trial({}, 9, busy=True, metrics={"peak_memory_bytes": 4 * 10**8}),
    ]
    comparison = compared(store(tmp_path / "a", trials))
    (row,) = comparison.rows
    assert (row.speed.mean, row.speed.count, row.is_busy) == (pytest.approx(100), 2, False)
    assert row.metric("peak_memory_bytes").mean == pytest.approx(1e8)
    assert "The timings leave out 1 of the runs, in which the machine was busy." in captions(comparison)


def test_a_busy_row_is_marked_and_is_neither_baseline_nor_fastest(tmp_path):
    speeds = {8: [-900, -901, -902], 16: [100, 101, 102], 32: [200, 201, 202]}
    comparison = compared(sweep(tmp_path / "a", speeds))
    assert columns.row_labels(comparison) == ["0~", "3", "6"]
    assert [(row["busy"], row["baseline"], row["verdict"]) for row in formats.records(comparison)] == [
        (True, False, None),
        (False, True, None),
        (False, False, "faster"),
    ]
    text = " ".join(findings(comparison))
    assert "Not ranked by speed, because the machine was busy: batch=8." in text
    assert "batch=32 is the fastest" in text
    assert "<mark>busy machine</mark>" in render(comparison, tmp_path)


def test_a_busy_row_can_still_have_the_best_score(tmp_path):
    trials = [trial({"lr": 0.1}), trial({"lr": 0.2}, busy=True, metrics={"val_accuracy": 0.99})]
    comparison = compared(store(tmp_path / "a", trials, ["lr"]))
    assert rankings(comparison)[0].winner is standing.best_first(comparison, comparison.rows)[0]
    assert rankings(comparison)[0].winner.label == "1"


def test_a_busy_twin_is_no_regression(tmp_path):
    before = sweep(tmp_path / "a", {8: [100, 101, 102]})
    for name, sign in (("quiet", 1), ("busy", -1)):
        comparison = compared(before, sweep(tmp_path / name, {8: [sign * 50, sign * 51, sign * 52]}))
        assert bool(check(comparison).failures) == ("slower" in " ".join(findings(comparison))) == (sign > 0)
    assert "Not judged for #B0: speed, which was measured on a busy machine." in check(comparison).remarks


@pytest.mark.parametrize("busy", [False, True])
def test_a_busy_row_decides_no_crossover_or_latency(tmp_path, busy):
    trials = [
        trial({"device": device, "batch": batch}, speed, busy=busy and device == "cpu", metrics=latency)
        for device, speed, latency in (("cpu", 50, {"latency_ms_p50": 9}), ("mps", 90, {"latency_ms_p50": 5}))
        for batch in (8, 16)
    ]
    text = " ".join(findings(compared(store(tmp_path / "a", trials, ["device", "batch"]))))
    assert ("beats the CPU" in text, "lowest median latency" in text) == (not busy, not busy)
