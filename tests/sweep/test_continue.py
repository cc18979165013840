"""`continue`, and the disk that the final states take."""

import shutil

import pytest

from runner.cli.main import main
from runner.common import own_code
from runner.sweep import final_states
from runner.trial.trial import Trial
from tests.support import mlflow_runs, small, spec_of
from tests.support.stored import store, trial
from tests.sweep.project import (
    SETTINGS,
    change_activation,
    losses,
    same_weights,
    snapshot,
    succeed,
    trial_in,
    write_project,
)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = write_project(tmp_path_factory.mktemp("project"))
    succeed(folder, *SETTINGS, "scheduler=constant", "augment=crop_flip", "epochs=2,4", "name=first")
    change_activation(folder)
    return folder


@pytest.mark.slow
def test_two_epochs_and_two_more_are_four(project):
    before = snapshot(project / "outputs/first")
    said = succeed(project, "continue", "first/0", "epochs=4", "name=more")
    assert "The learning rate stays at 0.01." in said
    whole, more = trial_in(project, "first", 1), trial_in(project, "more")
    assert losses(more) == losses(whole)
    assert same_weights(more, whole)
    assert same_weights(more, whole, "best.pt")
    assert more.read_result().resumed_at_steps == [8]
    assert snapshot(project / "outputs/first") == before
    client, runs = mlflow_runs(project)
    (run,) = [run for run in runs if "continue" in run.data.tags["command"]]
    assert [point.step for point in client.get_metric_history(run.info.run_id, "val/loss")] == [4, 8, 12, 16]


@pytest.mark.slow
def test_it_says_what_another_schedule_will_do(project):
    said = succeed(project, "continue", "first/0", "epochs=4", "scheduler=cosine", "name=cosine")
    rates = [
        e.values["lr"] for e in trial_in(project, "cosine").read_history() if e.kind == "train" and e.step > 8
    ]
    assert rates[0] == pytest.approx(0.005)
    assert f"goes on from 0.005, having ended at 0.01, and ends at {rates[-1]:.3g}." in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "has trained 2 epochs, or 8 steps. Give a higher total, as in epochs=4."),
        (["epochs=4", "batch=8"], "batch cannot change"),
        (["epochs=4", "scheduler._target_=torch.optim.lr_scheduler.StepLR"], "Only a built-in schedule"),
    ],
)
def test_a_wrong_request_is_refused(project, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(project)
    monkeypatch.setenv(own_code.IMPORT_FROM, "")
    assert main(["continue", "first/0", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_clean_removes_the_state_and_continue_then_names_rerun(project, tmp_path, monkeypatch, capsys):
    shutil.copytree(project / "outputs/first", tmp_path / "outputs/first")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RUNNER_DATA", str(tmp_path))
    assert main(["clean", "first", "--yes"]) == 0
    (worse,) = [n for n in (0, 1) if not final_states.files_of(trial_in(tmp_path, "first", n))]
    assert main(["continue", f"first/{worse}", "epochs=9"]) == 2
    assert f"rerun outputs/first/{worse} epochs=N" in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings",
    [
        ["ema=0.9", "accumulation=2", "batch=24"],
        ["model=simplecnn", "dataset.size=8", "mixup=true", "shuffle=global", "optimizer=sgd"],
        ["monitor=max:loss"],  # This makes the first evaluation the best.
    ],
)
@pytest.mark.parametrize("steps", [6, 8])
def test_going_on_from_the_final_state_is_an_unbroken_run(train, tmp_path, settings, steps):
    settings = ["scheduler=constant", "state_limit=1GB", "eval_every=2", *settings]
    first, whole = train(*settings, f"steps={steps}"), train(*settings, "steps=14")
    (more := trial_in(tmp_path, "more")).path.mkdir(parents=True)
    final_states.start_from(first.folder, more)
    result = Trial(spec_of(*small(*settings, "steps=14")), more).run()
    assert (result.resumed_at_steps, result.best) == ([steps], whole.result.best)
    assert same_weights(more, whole.folder)
    assert same_weights(more, whole.folder, "best.pt")


@pytest.mark.parametrize("limit", ["null", "5MB"])
def test_a_state_over_the_limit_is_not_written(train, limit):
    trained = train(f"state_limit={limit}")
    assert (trained.result.status, trained.folder.state_dir.exists()) == ("ok", False)


def test_the_best_trials_keep_their_states_within_the_limit(tmp_path):
    trials = [trial(metrics={"val_accuracy": score}) for score in (0.5, 0.9, 0.7, 0.8)]
    folder = store(tmp_path / "sweep", [*trials, trial(status="diverged", metrics={"val_accuracy": 1.0})])
    for number in range(6):  # The last has no result, since it still runs.
        folder.trial(number).state_dir.mkdir(parents=True)
        (folder.trial(number).state_dir / "resume.pt").write_bytes(bytes(100))
    final_states.keep_best(folder, 250)
    assert [each.number for each in folder.trials() if each.state_dir.exists()] == [1, 3, 5]


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        (["dataset.limit=150"], "error", "The data has changed"),
        (["model.hidden=[9]"], "error", "The model has changed"),
        (["lr=0"], "ok", "the rate stayed at 0"),
    ],
)
def test_it_never_begins_again_or_stands_still_in_silence(train, tmp_path, change, status, words):
    origin = {"command": "continue", "trial": "first", "overrides": []}
    (more := store(tmp_path / "more", [], origin=origin).trial(0)).path.mkdir()
    final_states.start_from(train().folder, more)
    result = Trial(spec_of(*small("epochs=2", *change)), more).run()
    assert result.status == status
    assert words in " ".join([result.reason or "", *result.warnings])
