"""The record of what ran, and `rerun`, `predict` and `runner.load` after the user's files have changed."""

import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn

import runner
from runner.cli.main import main
from runner.common import own_code
from tests.support import ROOT, command, require, small
from tests.sweep.project import (
    SETTINGS,
    change_activation,
    losses,
    record_of,
    same_weights,
    snapshot,
    succeed,
    trial_in,
    write_project,
)

pytestmark = pytest.mark.slow


def git(folder, *arguments):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.run(
        ["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, text=True
    ).stdout


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """`first` ran with uncommitted changes, and `second` after the activation changed."""
    require(shutil.which("git"), "git")
    folder = write_project(tmp_path_factory.mktemp("project"))
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "Start")
    for name in ("mine.py", "unused.py", "conf/model/mine.yaml", "conf/model/unused.yaml"):
        with (folder / name).open("a") as file:
            file.write(f"# An edit of {name}\n")
    succeed(folder, *SETTINGS, "name=first")
    change_activation(folder)
    (folder / "conf/model/mine.yaml").write_text("_target_: mine.Net\nwidth: 99\n")
    (folder / "conf/config.yaml").write_text("clip: 0.001\n")
    succeed(folder, "rerun", "first", "code=current", "name=second")
    return folder


@pytest.fixture
def copy(project, tmp_path):
    return shutil.copytree(
        project, tmp_path / "copy", ignore=shutil.ignore_patterns("mlflow.db*", "artifacts")
    )


def test_the_record_holds_what_ran_and_nothing_else(project):
    sweep, result = project / "outputs/first", trial_in(project, "first").read_result()
    assert set(result.provenance.code) == {"mine.py", "parts/layers.py"}
    assert "ReLU" in (sweep / "0/code/parts/layers.py").read_text()
    assert "width: 16" in (sweep / "conf/model/mine.yaml").read_text()
    assert result.provenance.packages["torch"] == torch.__version__
    assert result.environment.git_commit == git(project, "rev-parse", "HEAD").strip() + "-dirty"
    assert not [
        file for file, content in snapshot(sweep).items() if b"unused.py" in content or b"stray" in content
    ]


def test_the_commit_and_the_diff_give_the_files_that_ran(project, tmp_path):
    git(tmp_path, "clone", str(project), ".")
    git(tmp_path, "apply", str(project / "outputs/first/uncommitted.diff"))
    assert git(tmp_path, "diff", "--name-only").split() == ["conf/model/mine.yaml", "mine.py"]
    assert (tmp_path / "mine.py").read_bytes() == (project / "outputs/first/0/code/mine.py").read_bytes()


def test_rerun_is_bit_identical_without_the_users_files_and_leaves_the_original_alone(copy):
    before = snapshot(copy / "outputs/first")
    (copy / "mine.py").unlink()
    shutil.rmtree(copy / "parts")
    said = succeed(copy, "rerun", "first", "-m", "seed=0,1", "name=again")
    assert "with its stored mine.py, parts/layers.py" in said
    assert "differs" not in said
    first, same, other = trial_in(copy, "first"), trial_in(copy, "again"), trial_in(copy, "again", 1)
    assert losses(same) == losses(first) != losses(other)
    assert same_weights(same, first)
    assert same.read_config() == first.read_config()
    assert snapshot(copy / "outputs/first") == before
    assert record_of(copy, "again")["origin"]["trial"] == "outputs/first/0"

    shutil.rmtree(copy / "outputs/first")
    weights = same.checkpoint_file.read_bytes()
    same.result_file.unlink()
    assert "It runs the code that is stored" in succeed(copy, "resume", "again")
    assert same.checkpoint_file.read_bytes() == weights


def test_other_code_gives_another_result_and_compare_shows_why(project):
    first, second = trial_in(project, "first"), trial_in(project, "second")
    assert first.read_config() == second.read_config()
    assert losses(first) != losses(second)
    said = succeed(project, "compare", "first", "second")
    assert "The code differs: parts/layers.py of #A0 against #B0." in said
    assert "- return nn.ReLU() + return nn.Tanh()" in said
    (page,) = project.glob("outputs/comparisons/*.html")
    assert '<span class="added">+    return nn.Tanh()</span>' in page.read_text()


def test_viewing_runs_no_stored_code_and_rerun_refuses_code_that_was_edited(copy):
    (copy / "outputs/first/0/code/mine.py").write_text("open('ran', 'w')")
    for arguments in (
        ["compare", "first", "second"],
        ["best", "first"],
        ["sync", "first"],
        ["list", "sweeps"],
    ):
        succeed(copy, *arguments)
    done = command(copy, "rerun", "first")
    assert (done.returncode, "does not hold mine.py as it ran" in done.stderr) == (2, True)
    assert not list(copy.rglob("ran"))


def test_evaluate_uses_the_stored_code(copy):
    (copy / "mine.py").write_text("raise SystemExit")
    loss = trial_in(copy, "first").read_result().metrics.val_loss
    assert f"{loss:.3f}"[:-1] in succeed(copy, "evaluate", "first")


def test_load_gives_each_trial_its_own_code_and_leaves_the_callers_modules_alone(copy, monkeypatch):
    monkeypatch.chdir(copy)
    monkeypatch.syspath_prepend(copy)
    try:
        from parts import layers

        assert [type(runner.load(name).module[2]) for name in ("first", "second")] == [nn.ReLU, nn.Tanh]
        assert sys.modules["parts.layers"] is layers
    finally:
        for name in ("mine", "parts", "parts.layers"):
            sys.modules.pop(name, None)


def test_a_trial_of_the_first_release_runs_todays_code_and_says_so(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format-1/outputs", tmp_path / "outputs")
    (old,) = tmp_path.glob("outputs/*/0")
    said = succeed(tmp_path, "rerun", str(old), "name=new")
    assert said.startswith(f"outputs/{old.parent.name}/0 was stored without its code, so this runs today's.")
    assert losses(trial_in(tmp_path, "new")) == pytest.approx(
        losses(trial_in(tmp_path, old.parent.name)), rel=1e-3
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["code=old"], "give code=stored or code=current"),
        (["bacth=3"], "batch"),
        (["name=second"], "is taken"),
    ],
)
def test_a_wrong_request_makes_no_sweep(project, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(project)
    monkeypatch.setenv(own_code.IMPORT_FROM, "")
    before = set(project.glob("outputs/*/sweep.json"))
    assert main(["rerun", "first", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert set(project.glob("outputs/*/sweep.json")) == before


@pytest.mark.long
def test_a_model_logged_from_stored_code_keeps_its_requirements(tmp_path):
    (tmp_path / "own.py").write_text("import joblib\nfrom runner.models.small import mlp\n")
    succeed(tmp_path, *small("model._target_=own.mlp", "name=first"))
    (tmp_path / "own.py").unlink()
    succeed(tmp_path, "rerun", "first", "tracking.log_model=true")
    (requirements,) = tmp_path.rglob("requirements.txt")
    assert "joblib==" in requirements.read_text()


@pytest.mark.long
def test_timing_a_trial_with_changed_code_warns(copy):
    said = succeed(copy, "mode=inference", "trial=first/0", "device=cpu", "steps=5")
    assert "It ran today's parts/layers.py, which has changed" in said
