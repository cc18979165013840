"""Timings from a busy machine are shown and marked, and decide nothing."""

import time
from types import SimpleNamespace

import pytest

from runner.analysis import columns, formats
from runner.analysis.captions import captions
from runner.analysis.check import check
from runner.analysis.findings import findings
from runner.analysis.ranking import rankings
from runner.analysis.report import standing
from runner.analysis.report.page import render
from runner.cli import best
from runner.config.tune_request import TuneRequest
from runner.records.files import write_record
from runner.records.tuning import Tuning
from runner.tune.probing import Probing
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


def test_a_busy_row_lends_and_borrows_no_time_to_target(tmp_path):
    trials = [
        trial({"lr": lr, "target_accuracy": 0.9}, busy=lr == 1, metrics={"time_to_target_seconds": 9 / lr})
        for lr in (1, 3)
    ]
    assert "lr=3 reached 90% accuracy in 3.00 s." in findings(compared(store(tmp_path / "a", trials, ["lr"])))
    alone = findings(compared(store(tmp_path / "b", trials[:1], ["lr"])))
    assert "lr=1 reached 90% accuracy, on a busy machine." in alone


def test_a_search_passes_over_a_failed_check_and_marks_a_busy_winner(tmp_path):
    trials = [trial({"lr": 1}, 900, verified=False), trial({"lr": 2}, 500, busy=True), trial({"lr": 3}, 100)]
    folder = store(tmp_path / "a", trials, ["lr"], search={"objective": "speed"})
    assert findings(compared(folder))[0].endswith("#1, lr=2, with 500 samples/s on a busy machine.")


@pytest.mark.parametrize("busy", [False, True])
def test_tune_claims_no_gain_over_a_busy_probe(tmp_path, busy):
    trials = [trial({"batch": 8}, 100, busy=busy), trial({"batch": 32}, 300), trial({"batch": 32}, 300)]
    folder = store(tmp_path / "a", trials, ["batch"])
    write_record(folder.tuning_file, Tuning(time_budget=60, memory_bytes=10**8, confirmations=[2], winner=2))
    assert ("3.00x the speed" in " ".join(findings(compared(folder)))) == (not busy)


def tuned_under_load(path, is_busy):
    """Batch 256 is the fastest. A trial whose number `is_busy` runs at a tenth of its speed."""
    speeds, folder, batches = {16: 400, 64: 800, 256: 1000}, store(path, [], ["batch"]), []

    def run(number, spec):
        batches.append(spec.batch)
        speed = speeds[spec.batch] / (10 if is_busy(number) else 1)
        metrics = {"train_samples": 5000}
        result, files = trial({"batch": spec.batch}, speed, busy=is_busy(number), metrics=metrics)
        folder.trial(number).write_config(files["config"])
        write_record(folder.trial(number).result_file, result)
        return result

    fixed = ["precision=fp32", "activations=keep", "accumulation=1"]
    request = TuneRequest(["model=mlp", "batch=16,64,256", *fixed], None, None)
    tuning = Tuning(time_budget=180, memory_bytes=10**10)
    Probing(request, request.space, folder, tuning).search(SimpleNamespace(run=run), time.monotonic())
    return batches, " ".join(findings(compared(folder)))


@pytest.mark.parametrize("disturbed", range(3))
def test_tune_tries_a_busy_run_again(tmp_path, disturbed):
    quiet, _ = tuned_under_load(tmp_path / "a", lambda number: False)
    batches, said = tuned_under_load(tmp_path / "b", lambda number: number == disturbed)
    assert batches == [*quiet[: disturbed + 1], *quiet[disturbed:]]
    assert "Fastest that fits: batch=256 " in said
    assert "at 1,000 samples/s" in said
    assert "Tune again" not in said


def test_tune_stops_trying_again_where_the_load_lasts(tmp_path):
    quiet, _ = tuned_under_load(tmp_path / "a", lambda number: False)
    batches, said = tuned_under_load(tmp_path / "b", lambda number: True)
    assert batches == [quiet[0], *quiet]
    assert "Tune again" in said


@pytest.mark.parametrize("busy", [False, True])
def test_best_gives_no_busy_speed(tmp_path, capsys, monkeypatch, busy):
    monkeypatch.chdir(tmp_path)
    assert best.main([str(store(tmp_path / "a", [trial(busy=busy)]).path)]) == 0
    assert ("samples/s" in capsys.readouterr().out) == (not busy)
