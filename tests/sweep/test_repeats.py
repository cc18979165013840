"""`repeats`, from the order of trials to one real sweep with its ending, report and MLflow runs."""

import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlflow import MlflowClient
from scipy import stats

from runner.cli import compare
from runner.config.composer import Composer
from runner.config.plan import Plan, interleave
from runner.errors import RequestError
from runner.tracking.locations import sqlite_uri
from tests.support import command, require, small, stored_results, sweep_folder


@given(st.integers(1, 30), st.integers(2, 9))
def test_a_steady_drift_favours_no_setting(settings, repeats):
    order = interleave(settings, repeats)
    rounds = np.reshape(order, (repeats, settings))
    assert rounds[0].tolist() == list(range(settings))
    assert (np.sort(rounds) == np.arange(settings)).all()
    lateness = np.bincount(order, weights=range(len(order)))
    cannot_be_even = sum(range(len(order))) % settings > 0
    assert np.ptp(lateness) == cannot_be_even


def test_the_plan_repeats_each_setting_but_shows_it_once():
    plan = Plan(Composer(["model=mlp", "batch=8,16,32", "repeats=2"]))
    assert [spec.batch for spec in plan.specs] == [8, 16, 32, 32, 16, 8]
    assert len(plan.trial_overrides()) == 3
    assert plan.in_running_order() == plan.trials


@pytest.mark.parametrize("draws", ["seed=0,1,2", "folds=3"])
def test_settings_take_turns_with_their_seeds_and_folds(draws):
    plan = Plan(Composer(["model=mlp", "batch=8,16,32", draws]))
    order = plan.in_running_order()
    assert [trial.spec.batch for trial in order] == [8, 16, 32, 16, 32, 8, 32, 8, 16]
    assert sorted(order, key=lambda trial: trial.number) == plan.trials


def test_an_interpolation_follows_the_swept_value():
    plan = Plan(
        Composer(["model=mlp", "batch=8,16", "seed=${batch}", "tracking.experiment=a${model.dropout}"])
    )
    assert [(spec.seed, spec.tracking.experiment) for spec in plan.specs] == [(8, "a0.0"), (16, "a0.0")]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["repeats=2,3"], "repeats cannot be swept"),
        (["batch=2,3", "repeats=${batch}"], "repeats cannot be swept"),
        (["repeats=often"], "should be auto, or a whole number"),
        (["repeats=0"], "should be auto, or a whole number"),
        (["repeats=auto", "max_repeats=2"], "max_repeats should be greater than or equal to 3"),
        (["repeats=auto", "max_repeats=6", "seed=1,2"], "more than 10 trials"),
        (["repeats=auto", "hydra/sweeper=optuna", "lr=interval(0.01,0.1)"], "searching sweeper"),
        (["margin=0.1,0.2"], "margin holds for the whole sweep"),
        (["margin=5"], "margin should be less than 1"),
        (["repeats=6", "seed=1,2"], "more than 10 trials"),
        (["repeats=2", "hydra/sweeper=optuna", "lr=interval(0.01,0.1)"], "searching sweeper"),
    ],
)
def test_repeats_that_cannot_work_are_refused(overrides, message, monkeypatch):
    monkeypatch.setattr("runner.config.plan.MAX_TRIALS", 10)
    if "hydra/sweeper=optuna" in overrides:
        require(find_spec("optuna"), "hydra-optuna-sweeper")
    with pytest.raises(RequestError, match=message):
        Plan(Composer(["model=mlp", *overrides]))


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repeats")
    done = command(folder, *small("batch=8,16", "repeats=2"))
    assert done.returncode == 0, done.stderr
    return folder, done.stdout.splitlines()


@pytest.mark.slow
def test_a_real_sweep_gives_means_of_its_processes(swept, capsys):
    folder, lines = swept
    results = stored_results(folder)
    assert [result["config"]["batch"] for result in results] == [8, 16, 16, 8]
    speeds = [result["metrics"]["samples_per_second"] for result in results]
    first, second = speeds[::3], speeds[1:3]

    compare.main([str(sweep_folder(folder)), "--format", "json"])
    rows = json.loads(capsys.readouterr().out)
    assert [row["samples_per_second"] for row in rows] == pytest.approx(
        [stats.gmean(first), stats.gmean(second)]
    )
    is_clear = stats.ttest_ind(np.log(first), np.log(second), equal_var=False).pvalue < 0.04
    matters = abs(np.log(rows[1]["ratio"])) > np.log(1.05)
    assert (rows[1]["verdict"] in ("faster", "slower")) == (is_clear and matters)
    assert any(f"{stats.gmean(second):,.0f} " in line and rows[1]["verdict"] in line for line in lines)
    assert lines[-1].startswith("http://127.0.0.1:")


@pytest.mark.slow
def test_a_real_sweep_logs_its_report_and_counts_its_time(swept):
    folder, _ = swept
    report = sweep_folder(folder) / "report.html"
    sweep = json.loads(report.with_name("sweep.json").read_text())
    assert report.stat().st_mtime < sweep["started"] + sweep["wall_seconds"]
    assert " s in all" in report.read_text()

    client = MlflowClient(sqlite_uri(folder / "outputs" / "mlflow.db"))
    first, *others = sorted(client.search_runs([sweep["experiment_id"]]), key=lambda r: r.data.tags["trial"])
    logged = client.download_artifacts(first.info.run_id, "report.html", str(folder))
    assert Path(logged).read_bytes() == report.read_bytes()
    assert first.data.tags["speed_verdict"] == "baseline"
    assert others[0].data.tags["speed_verdict"] in ("faster", "slower", "same", "cannot tell")
    link = f"runs/{first.info.run_id}/artifacts/report.html"
    assert [link in run.data.tags["mlflow.note.content"] for run in others] == [True] * 3
