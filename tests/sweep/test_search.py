"""Searching with Hydra's Optuna sweeper. The quick tests put a formula in the place of training."""

import json
import math
import re
import signal
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import yaml

from runner.analysis.comparison import compare
from runner.analysis.search_findings import best_found
from runner.analysis.stored import read_sweep
from runner.cli.main import main
from runner.config.composer import Composer
from runner.config.multirun import Multirun
from runner.config.plan import Plan
from runner.config.sweeper import Rounds, Sweeper
from runner.errors import RequestError
from runner.records.files import write_record
from runner.records.outputs import SweepFolder
from runner.records.result import Metrics, Result, SearchRecord, Sweep
from runner.sweep.search import Search
from tests.support import (
    command,
    mlflow_runs,
    planted,
    require,
    small,
    start,
    stored_results,
    sweep_folder,
    wait_until,
)

RATES = "lr=tag(log,interval(0.0001,1))"


@pytest.fixture(autouse=True)
def _optuna():
    require(find_spec("optuna"), "hydra-optuna-sweeper")


def searching(trials, *overrides):
    return small("hydra/sweeper=optuna", f"hydra.sweeper.n_trials={trials}", *overrides)


def accuracy_at(lr):
    """Best at 0.01. None where training would diverge."""
    return None if lr > 0.1 else 1 - abs(math.log10(lr) + 2) / 4


def by_formula(folder, trials):
    for number, spec, _ in trials:
        accuracy = accuracy_at(spec.lr)
        # A failed trial can hold a splendid figure.
        metrics = Metrics(val_accuracy=accuracy or 1, val_loss=1 - (accuracy or 1))
        result = Result(status="ok" if accuracy else "diverged", config=spec.as_config(), metrics=metrics)
        write_record(folder.trial(number).result_file, result)


def search(path, overrides, run=by_formula):
    """Starts a search or resumes it, and returns the results of its trials."""
    plan, folder = Plan(Composer(overrides)), SweepFolder(path)
    if not (path / "sweep.json").exists():
        record = SearchRecord(objective=plan.specs[0].objective)
        folder.write(
            Sweep(name="s", arguments=[], started=0, keys=[], trials=None, experiment="e", search=record)
        )
    launcher = SimpleNamespace(launch=lambda trials: run(folder, trials))
    Search(Multirun(plan, path), folder, folder.read(), launcher, {}).run(print)
    return [trial.read_result() for trial in folder.trials()]


def plain_optuna(trials, told_as_failed=()):
    """The rates that Optuna picks by itself."""
    import optuna

    def objective(trial):
        accuracy = accuracy_at(trial.suggest_float("lr", 0.0001, 1, log=True))
        return -math.inf if accuracy is None or trial.number in told_as_failed else accuracy

    sampler = optuna.samplers.TPESampler(seed=0, n_startup_trials=2)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.optimize(objective, trials)
    return [trial.params["lr"] for trial in study.trials]


LEARNING = (RATES, "hydra.sweeper.n_jobs=1", "hydra.sweeper.sampler.n_startup_trials=2")


@pytest.mark.parametrize("objective", ["accuracy", pytest.param("loss", marks=pytest.mark.slow)])
def test_it_picks_what_optuna_picks_and_goes_on_past_failures(tmp_path, objective):
    results = search(tmp_path, searching(7, *LEARNING, f"objective={objective}"))
    rates = [result.config["lr"] for result in results]
    assert rates == plain_optuna(7)
    assert "diverged" in [result.status for result in results[:-1]]
    found = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert found["best_params"] == {"lr": max(rates, key=lambda lr: accuracy_at(lr) or 0)}


def test_a_killed_trial_that_is_made_good_later_does_not_derail_the_search(tmp_path):
    def kills_the_first(folder, trials):
        by_formula(folder, trials)
        if trials[0].number == 0:
            write_record(folder.trial(0).result_file, Result(status="killed", config={}))

    overrides = [*LEARNING, "objective=accuracy"]
    search(tmp_path, searching(3, *overrides), kills_the_first)
    first = SweepFolder(tmp_path).trial(0)
    made_good = Result(status="ok", config=first.read_config(), metrics=Metrics(val_accuracy=0.99))
    write_record(first.result_file, made_good)
    rates = [result.config["lr"] for result in search(tmp_path, searching(4, *overrides))]
    assert rates == plain_optuna(4, told_as_failed=[0]) != plain_optuna(4)


def test_with_folds_the_objective_is_their_mean(tmp_path):
    def with_luck(folder, trials):
        """The first fold alone prefers high rates. Where training diverges, it does so in one fold."""
        for number, spec, _ in trials:
            accuracy, sign = accuracy_at(spec.lr), (1, -1)[spec.dataset.fold]
            status = "ok" if accuracy or sign > 0 else "diverged"
            metrics = Metrics(val_accuracy=(accuracy or 1) + sign * math.log(spec.lr))
            result = Result(status=status, config=spec.as_config(), metrics=metrics)
            write_record(folder.trial(number).result_file, result)

    overrides = [*LEARNING, "objective=accuracy", "folds=2"]
    search(tmp_path, searching(3, *overrides), with_luck)
    rates = rates_of(search(tmp_path, searching(6, *overrides), with_luck))
    assert rates[::2] == rates[1::2] == plain_optuna(6)
    best = max(rates, key=lambda lr: accuracy_at(lr) or 0)
    (sentence,) = best_found(compare([read_sweep(SweepFolder(tmp_path))]))
    assert sentence.startswith(f"Best of 6 for objective=accuracy: #{rates.index(best)},")
    assert f"{accuracy_at(best):.1%} accuracy as the mean of 2 folds" in sentence


def rates_of(results):
    return [result.config["lr"] for result in results]


WIDE = (RATES, "parallel=8")


@pytest.mark.slow
def test_in_wide_rounds_only_the_first_round_is_random(tmp_path):
    def prefers_high_rates(folder, trials):
        for number, spec, _ in trials:
            result = Result(status="ok", config=spec.as_config(), metrics=Metrics(val_loss=-spec.lr))
            write_record(folder.trial(number).result_file, result)

    for name in "ab":
        (tmp_path / name).mkdir()
    low = rates_of(search(tmp_path / "a", searching(10, *WIDE)))
    high = rates_of(search(tmp_path / "b", searching(10, *WIDE), prefers_high_rates))
    assert [one == other for one, other in zip(low, high, strict=True)] == [True] * 8 + [False] * 2


@pytest.mark.slow
def test_a_wide_search_of_the_first_release_resumes_with_the_picks_it_had(tmp_path):
    """That release stored no search.json, and left Optuna its 10 start-up trials."""
    before = rates_of(search(tmp_path, searching(9, *WIDE, "hydra.sweeper.sampler.n_startup_trials=10")))
    (tmp_path / "search.json").unlink()
    assert rates_of(search(tmp_path, searching(10, *WIDE)))[:9] == before


@pytest.mark.parametrize(
    ("overrides", "size", "startup_trials", "random"),
    [
        ("", 2, 10, None),
        ("parallel=8", 8, 8, None),
        ("parallel=16", 16, 10, 16),
        ("parallel=8 hydra.sweeper.sampler.n_startup_trials=10", 8, None, 16),
        ("parallel=8 hydra/sweeper/sampler=random", 8, None, None),
        ("launcher=slurm", 5, 10, None),
        ("launcher=slurm hydra.sweeper.n_jobs=2", 2, 10, None),
        ("launcher=slurm slurm.at_once=3", 3, 9, None),
    ],
)
def test_the_rounds_of_twenty_trials(overrides, size, startup_trials, random):
    sweeper = Sweeper(Plan(Composer(searching(20, *overrides.split()))))
    rounds = sweeper.fitted_rounds()
    assert rounds == Rounds(size=size, startup_trials=startup_trials)
    warning = sweeper.why_mostly_random(rounds, None)
    assert f"{random} of the 20 are picked at random" in warning if random else warning is None


def test_settings_that_have_changed_stop_a_resumed_search(tmp_path):
    search(tmp_path, searching(1, RATES))
    with pytest.raises(RequestError, match="trial 0 had batch=64, and would now have batch=8"):
        search(tmp_path, searching(2, RATES, "batch=8"))


def test_no_best_is_named_when_every_trial_failed(tmp_path):
    assert [result.status for result in search(tmp_path, searching(1, "lr=interval(0.5,1)"))] == ["diverged"]
    assert not (tmp_path / "optimization_results.yaml").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["objective=acuracy"], "Did you mean 'accuracy'"),
        (["objective=time_to_target"], "needs a target"),
        (["objective=loss,speed"], "Give it one value"),
        (["objective=speed", "hydra.sweeper.direction=minimize"], "Leave out hydra.sweeper.direction"),
        (["batch=interval(8,64)"], "batch should be a valid integer"),
        (["precision=fp32,fp99"], "precision=fp99"),
        (["lr=tag(log,interval(0,1))"], "The sweeper cannot search this"),
        (["hydra.sweeper.n_jobs=0"], "at least 1"),
        (["optimizer=glob(*)"], "List the values"),
        (["hydra.sweeper.storage=sqlite:///study.db"], "Leave out hydra.sweeper.storage"),
    ],
)
def test_a_wrong_search_is_refused_before_anything_runs(tmp_path, monkeypatch, capsys, overrides, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert main(searching(2, RATES, *overrides)) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_real_search_survives_crashes_and_values_that_clash(tmp_path):
    space = ("seed=0,3", "dataset.size=32,40", "dataset.resize=40,32", "hydra/sweeper/sampler=grid")
    done = command(tmp_path, *searching(8, *planted("by_seed"), *space, "objective=speed", "epochs=9"))
    assert (done.returncode, done.stderr) == (1, "")
    results = stored_results(tmp_path)
    statuses = [result["status"] for result in results]
    assert [statuses.count(status) for status in ("ok", "killed", "unsupported", "error")] == [2, 3, 2, 1]
    speeds = [r["metrics"]["samples_per_second"] if r["status"] == "ok" else 0 for r in results]
    best = f"Best of 8 for objective=speed: #{speeds.index(max(speeds))},"
    assert best in done.stdout
    assert best in re.sub("<.*?>", "", (sweep_folder(tmp_path) / "report.html").read_text())
    assert len(mlflow_runs(tmp_path)[1]) == 8


@pytest.mark.long
def test_a_killed_search_resumes_to_the_trials_of_an_unbroken_one(tmp_path):
    def outcome(folder):
        return [(r["config"]["lr"], r["metrics"]["val_loss"]) for r in stored_results(folder)]

    (whole := tmp_path / "whole").mkdir()
    (broken := tmp_path / "broken").mkdir()
    overrides = ("lr=tag(log,interval(0.0001,0.01))", "hydra.sweeper.sampler.n_startup_trials=2", "epochs=3")
    assert command(whole, *searching(5, *overrides)).returncode == 0
    with start(broken, *searching(4, *overrides)) as process:
        wait_until(lambda: any(broken.glob("outputs/*/2/metrics.jsonl")))
        process.kill()
    assert "Give a number from 4" in command(broken, "resume", "hydra.sweeper.n_trials=1").stderr
    done = command(broken, "resume", "hydra.sweeper.n_trials=5")
    assert (done.returncode, done.stderr) == (0, "")
    assert outcome(broken) == outcome(whole)
    assert json.loads((sweep_folder(broken) / "sweep.json").read_text())["status"] == "finished"
    assert [run.info.status for run in mlflow_runs(broken)[1]] == ["FINISHED"] * 5


@pytest.mark.slow
def test_time_to_target_prefers_any_trial_that_gets_there(tmp_path):
    target = ("objective=time_to_target", "target_accuracy=0.5", "stop_at_target=true", "epochs=20")
    done = command(tmp_path, *searching(2, "lr=0,0.001", "hydra/sweeper/sampler=grid", "parallel=2", *target))
    times = {r["config"]["lr"]: r["metrics"]["time_to_target_seconds"] for r in stored_results(tmp_path)}
    found = yaml.safe_load((sweep_folder(tmp_path) / "optimization_results.yaml").read_text())
    assert (times[0], found["best_params"], found["best_value"]) == (None, {"lr": 0.001}, times[0.001])
    assert "s to the target" in " ".join(done.stdout.split())


@pytest.mark.parametrize(("objective", "sign"), [("f1", 1), ("min:f1", -1)])
def test_any_score_is_searched_in_its_direction(tmp_path, objective, sign):
    def run(folder, trials):
        for number, spec, _ in trials:
            accuracy = accuracy_at(spec.lr)
            result = Result(
                status="ok", config=spec.as_config(), scores={"val": {"f1": accuracy and sign * accuracy}}
            )
            write_record(folder.trial(number).result_file, result)

    results = search(tmp_path, searching(6, *LEARNING, f"objective={objective}"), run)
    assert [result.config["lr"] for result in results] == plain_optuna(6)
