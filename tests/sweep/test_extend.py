import shutil

import pytest

from runner.cli.main import main
from tests.support import mlflow_runs
from tests.support.stored import compared, store, trial
from tests.sweep.project import SETTINGS, losses, record_of, snapshot, succeed, trial_in, write_project


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = write_project(tmp_path_factory.mktemp("project"))
    (folder / "conf/model/mine.yaml").write_text("_target_: mine.Net\nwidth: ${batch}\n")
    succeed(folder, *SETTINGS, "epochs=1", "batch=16,32", "name=grid")
    return folder


@pytest.mark.slow
def test_only_the_new_trials_run_and_they_complete_the_grid(project, tmp_path):
    folder = shutil.copytree(
        project, tmp_path / "copy", ignore=shutil.ignore_patterns("mlflow.db*", "artifacts")
    )
    (folder / "conf/model/mine.yaml").write_text("_target_: mine.Net\nwidth: 5\n")
    before = snapshot(folder / "outputs/grid/0") | snapshot(folder / "outputs/grid/1")
    succeed(folder, "extend", "grid", "batch=32,64")
    said = succeed(folder, "extend", "grid", "lr=0.02")

    assert snapshot(folder / "outputs/grid/0") | snapshot(folder / "outputs/grid/1") == before
    configs = [trial_in(folder, "grid", number).read_config() for number in range(6)]
    grid = [(batch, batch, lr) for lr in (0.01, 0.02) for batch in (16, 32, 64)]
    assert [(config["batch"], config["model"]["width"], config["lr"]) for config in configs] == grid
    assert losses(trial_in(folder, "grid", 5)) != losses(trial_in(folder, "grid", 2))
    assert (record_of(folder, "grid")["trials"], "# batch lr" in said) == (6, True)
    names = [run.info.run_name for run in mlflow_runs(folder)[1]]
    assert [f"batch={batch} lr={lr}" in name for name, (batch, _, lr) in zip(names, grid, strict=True)] == [
        True
    ] * 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("batch=16", "has batch=16 already"),
        ("batch=0", "batch"),
        ("repeats=3", "holds for the whole sweep"),
        ("model._target_=absent.Net", "no absent.py"),
    ],
)
def test_a_wrong_request_changes_nothing(project, monkeypatch, capsys, setting, message):
    monkeypatch.chdir(project)
    before = snapshot(project / "outputs/grid")
    assert main(["extend", "grid", setting]) == 2
    assert message in capsys.readouterr().err
    assert snapshot(project / "outputs/grid") == before


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"status": "interrupted"}, "is not finished"),
        ({"search": {"objective": "loss"}}, "hydra.sweeper.n_trials"),
        ({}, "ran with epochs=7, but its command now gives 4"),
    ],
)
def test_a_sweep_that_cannot_be_extended_is_refused(tmp_path, monkeypatch, capsys, fields, message):
    monkeypatch.chdir(tmp_path)
    store(tmp_path / "outputs/old", [trial({"epochs": 7})], arguments=["model=mlp", "device=cpu"], **fields)
    assert main(["extend", "old", "batch=8"]) == 2
    assert message in capsys.readouterr().err


def test_seeds_that_an_earlier_version_ran_are_pooled_with_the_new_ones(tmp_path):
    old, new = trial({"seed": 0}), trial({"seed": 1})
    del old[1]["config"]["ema"]
    (row,) = compared(store(tmp_path / "a", [old, new], ["seed"], extensions=[["seed=1"]])).rows
    assert row.seeds == [0, 1]
