"""What the table is made of, read back with MLflow's client. test_ui.py looks at it in a browser."""

import json
import math
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.records.files import write_record
from runner.records.metrics_log import MetricsLog
from runner.records.result import Best, Monitor, Result, Sweep
from runner.sweep.watcher import Watcher
from runner.tracking import labels
from runner.tracking.mirror import Mirror
from runner.tracking.removal import remove_runs
from tests.support import mlflow_runs, stored
from tests.tracking import sweeps


def view_of(client, name="sweep"):
    saved = client.get_experiment_by_name("runner").tags[f"mlflow.sharedViewState.{name}"]
    return json.loads(json.loads(saved)["state"])


def test_cells_fill_while_a_trial_trains_and_are_withdrawn_if_it_fails(client, tmp_path):
    trials = [sweeps.ran({"lr": 0.1}, 100, 0), sweeps.ran({"lr": 9.0}, 9000, 1, status="diverged")]
    folder = sweeps.store(tmp_path / "outputs/sweep", trials, ["lr"])
    trial, result = folder.trial(1), trials[1][0]
    trial.result_file.unlink()
    draft = Result(status="killed", config={}, monitor=Monitor(name="rmse", higher_is_better=False))
    write_record(trial.draft_file, draft)
    shown = []
    mirror = Mirror(folder, folder.read(), None)
    mirror.announce(lambda sweep: shown.append((sweep.experiment_id, len(mlflow_runs(tmp_path)[1]))))
    watcher = Watcher(folder, mirror)

    def running_after(*events):
        log = MetricsLog(trial.metrics_file)
        for kind, values in events:
            log.add(kind, 999, values)
        log.flush()
        watcher.catch_up()
        return mlflow_runs(tmp_path)[1][1]

    run = running_after(("memory", {"peak_bytes": 7e6}), ("val", {"rmse": 3.0, "epoch": 1}))
    cells = [
        run.data.metrics.get(key) for key in ("samples_per_second", "peak_memory_mb", "val_rmse", "val_epoch")
    ]
    assert (cells, run.info.run_name, run.data.tags["outcome"]) == ([9000, 7, 3, None], "lr=9.0", "running")
    assert (shown, "metrics.`val_rmse`" in view_of(client)["selectedColumns"]) == ([("1", 0)], True)
    # Four seconds at 9,000 a second, and then four at 1,000.
    run = running_after(("window", {"steps": 80, "samples": 4000, "seconds": 4}))
    assert run.data.metrics["samples_per_second"] == 5000

    write_record(trial.result_file, result)
    run = running_after()
    assert (run.info.run_name, math.isnan(run.data.metrics["samples_per_second"])) == ("⚠ lr=9.0", True)
    for order in ("metrics.samples_per_second DESC", "metrics.peak_memory_mb ASC"):
        assert client.search_runs(["1"], order_by=[order])[0].info.run_name == "lr=0.1"
    assert mirror.problem is None


def test_a_mean_keeps_a_fold_at_chance_and_is_marked_only_if_none_learned(client, run, tmp_path):
    cases = [(0.1, False), (0.1, True), (0.2, False), (0.2, False)]
    trials = [
        stored.trial({"lr": lr, "folds": 2, "dataset.fold": number % 2}, learned=learned)
        for number, (lr, learned) in enumerate(cases)
    ]
    stored.store(tmp_path / "outputs/sweep", trials, ["lr", "dataset.fold"], label="Bob's <b>")
    assert run("sync")[0] == 0
    runs = mlflow_runs(tmp_path)[1]
    assert [(each.info.run_name, each.data.tags["setting"]) for each in runs] == [
        ("⚠ lr=0.1 fold=0", "lr=0.1"),
        ("lr=0.1 fold=1", "lr=0.1"),
        ("⚠ lr=0.2 fold=0", "⚠ lr=0.2 (learned nothing)"),
        ("⚠ lr=0.2 fold=1", "⚠ lr=0.2 (learned nothing)"),
    ]
    assert (runs[0].data.tags["name"], bool(view_of(client)["groupBy"])) == ("Bob's <b>", True)

    client.update_run(runs[0].info.run_id, name="look into this")
    client.set_tag(runs[0].info.run_id, "mlflow.note.content", "My notes")
    assert run("sync")[0] == 0
    kept = client.get_run(runs[0].info.run_id)
    assert (kept.info.run_name, kept.data.tags["mlflow.note.content"]) == ("look into this", "My notes")


def test_all_scores_are_mirrored_and_the_view_leads_with_those_that_judge(client, run, tmp_path):
    last, best = ({"val": {"loss": x, "f1": x + 1}, "test": {"f1": x + 2}} for x in (0.5, 0.25))
    ranked = {"monitor": Monitor(name="f1", higher_is_better=True), "best": Best(steps=7, scores=best)}
    patient = stored.trial({"patience": 2}, metrics={"best_val_loss": 0.125}, scores=last, **ranked)
    stored.store(tmp_path / "outputs/sweep", [patient])
    timed = stored.trial({"mode": "inference"}, metrics={"val_accuracy": None, "latency_ms_p50": 2.0})
    stored.store(tmp_path / "outputs/timed", [timed])
    assert run("sync")[0] == 0
    (metrics,) = (
        each.data.metrics for each in mlflow_runs(tmp_path)[1] if each.data.tags["sweep"] == "sweep"
    )
    expected = {"val_loss": 0.5, "val_f1": 1.5, "test_f1": 2.5, "best_val_loss": 0.125, "best/steps": 7}
    expected |= {"best/val_loss": 0.25, "best/val_f1": 1.25, "best/test_f1": 2.25}
    assert expected.items() <= metrics.items()
    assert view_of(client)["selectedColumns"][2] == "metrics.`best/val_f1`"
    assert view_of(client, "timed")["selectedColumns"][2] == "metrics.`latency_ms_p50`"


@given(st.text("abc012", min_size=1))
def test_colours_do_not_repeat_and_show_on_white_and_on_black(name):
    sweep = Sweep(name=name, arguments=[], started=0, keys=[], trials=None, experiment="runner")
    colours = [labels.colour(sweep, number) for number in range(100)]
    assert len(set(colours)) == 100
    for colour in colours:
        parts = [(byte / 255) ** 2.2 for byte in bytes.fromhex(colour[1:])]
        luminance = 0.2126 * parts[0] + 0.7152 * parts[1] + 0.0722 * parts[2]
        assert min(1.05 / (luminance + 0.05), (luminance + 0.05) / 0.05) > 1.4  # WCAG's contrast ratios


def test_removing_a_sweep_leaves_the_others(client, run, store_sweep, tmp_path):
    gone, _ = store_sweep("gone"), store_sweep("kept")
    run("sync")
    sweep = gone.read()
    shutil.rmtree(gone.path)
    assert [remove_runs(sweep, None), remove_runs(sweep, None)] == [2, 0]
    runs = mlflow_runs(tmp_path)[1]
    assert [each.data.tags["sweep"] for each in runs] == ["kept", "kept"]
    assert {path.name for path in tmp_path.glob("outputs/artifacts/*")} == {each.info.run_id for each in runs}
    assert list(client.get_experiment_by_name("runner").tags) == ["mlflow.sharedViewState.kept"]


@pytest.mark.parametrize("port", ["99999", "0", "-1", "http"])
def test_a_number_that_is_no_port_is_called_so(run, port):
    status, printed = run("ui", f"--port={port}")
    assert (status, f"{port} is not a port" in printed) == (2, True)


def test_energy_has_its_method_and_a_busy_repeat_stays_out_of_the_mean(client, run, tmp_path):
    energy = {"metrics": {"mean_watts": 12.0}, "energy_method": "IOReport: GPU", "energy_lacks": ["CPU"]}
    trials = [stored.trial({"lr": 0.1, "repeats": 2}, busy=busy, **energy) for busy in (False, True)]
    stored.store(tmp_path / "outputs/sweep", trials, ["lr"])
    assert run("sync")[0] == 0
    quiet, busy = (each.data for each in mlflow_runs(tmp_path)[1])
    assert (quiet.tags["setting"], busy.tags["setting"]) == ("lr=0.1", "⚠ lr=0.1 (busy machine)")
    shown = quiet.metrics["mean_watts"], quiet.params["energy_method"], quiet.tags["energy_lacks"]
    assert shown == (12, "IOReport: GPU", "CPU")
