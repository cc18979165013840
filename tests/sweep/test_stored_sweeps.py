"""The commands that find, repeat and tidy stored sweeps: `best`, `list sweeps`, `clean` and `delete`."""

import io
import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from runner.cli.flags import parse_hydra_flags
from runner.cli.main import main
from runner.common.locks import holding
from runner.config.composer import Composer
from runner.config.repeating import overrides_for
from runner.records.outputs import SweepFolder
from tests.support import command, mlflow_runs, small, spec_of
from tests.support.stored import store, trial

NAME = "Ann's 100%/best"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A named cross-validation, from an experiment that is gone afterwards, and then its winner again."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "conf/experiment").mkdir(parents=True)
    (folder / "conf/experiment/mine.yaml").write_text("model.hidden: [32]\noptimizer: sgd\nseed: ${batch}")
    first = command(folder, *small("experiment=mine", "lr=0,0.01", "folds=2", "batch=8", f"name={NAME}"))
    assert first.returncode == 0, first.stderr
    shutil.rmtree(folder / "conf")
    best = command(folder, "best", NAME)
    again = command(folder, *shlex.split(best.stdout.splitlines()[-1])[3:], "name=again")
    assert again.returncode == 0, again.stderr
    return folder, first.stdout, best.stdout


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RUNNER_DATA", str(tmp_path / "data"))
    return tmp_path


def test_a_cross_validation_is_one_row_per_setting(trained, monkeypatch, capsys):
    folder, printed, _ = trained
    monkeypatch.chdir(folder)
    assert "Scores are means of 2 folds" in printed
    assert main(["compare", NAME, "--format", "json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    scores = [each.read_result().scores["val"]["accuracy"] for each in SweepFolder.find(NAME).trials()]
    assert [row["val_accuracy"] for row in rows] == pytest.approx([sum(scores[:2]) / 2, sum(scores[2:]) / 2])
    assert scores[2] != scores[3]


def test_the_command_that_best_prints_trains_the_same_weights(trained, monkeypatch):
    folder, _, printed = trained
    monkeypatch.chdir(folder)
    assert "Best by val accuracy: #2, lr=0.01\n" in printed
    for old, new in zip(SweepFolder.find(NAME).trials()[2:], SweepFolder.find("again").trials(), strict=True):
        torch.testing.assert_close(
            torch.load(new.checkpoint_file), torch.load(old.checkpoint_file), rtol=0, atol=0
        )


def test_a_name_in_use_is_refused(trained, monkeypatch, capsys):
    monkeypatch.chdir(trained[0])
    assert main(small(f"name={NAME}")) == main(["tune", *small("name=again")]) == 2
    assert capsys.readouterr().err.count("is taken by outputs/") == 2


def test_delete_removes_one_sweep_with_its_runs(trained, tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(trained[0], tmp_path / "copy")
    monkeypatch.chdir(folder)
    for answer, status in (("n\n", 0), ("", 2)):
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        assert main(["delete", NAME]) == status
        assert (len(SweepFolder.stored()), len(mlflow_runs(folder)[1])) == (2, 6)
    assert "remove all its files (4 trials" in capsys.readouterr().out
    assert main(["delete", NAME, "--yes"]) == 0
    assert [sweep.path.name for sweep in SweepFolder.stored()] == ["again"]
    assert len(mlflow_runs(folder)[1]) == 2


@pytest.mark.parametrize(
    "overrides",
    [
        "recipe=nanogpt_cpu",
        "recipe=he_resnet20",
        "model=mlp ~model.dropout +model.note='true' +hooks.mine._target_=my.Hook memory_limit=2GB",
        "dataset=csv dataset.path=a,b.csv dataset.label_column='1.10' tracking.experiment=猫",
    ],
)
def test_stored_settings_can_be_typed_again(here, overrides):
    spec = spec_of(*overrides.split())
    flags = parse_hydra_flags(overrides_for(spec, [], None))
    composer = Composer(flags.overrides)
    assert composer.spec(composer.overrides) == spec


def with_weights(name, trials=None, **fields):
    trials = trials or [trial({"lr": n}, metrics={"val_accuracy": a}) for n, a in enumerate((0.5, 0.9, 0.7))]
    folder = store(Path("outputs", name), trials, ["lr"], **fields)
    for each in folder.trials():
        each.checkpoint_file.write_bytes(bytes(100_000))
        each.best_file.hardlink_to(each.checkpoint_file)
    return folder


def files_under(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


def test_clean_removes_only_weights_that_nothing_needs(here, monkeypatch, capsys):
    done, running = with_weights("done"), with_weights("running")
    with_weights("stopped", status="interrupted")
    with_weights(
        "killed", [trial(), trial({"model.pretrained": str(done.trial(2).best_file)}, status="killed")]
    )
    (done.trial(0).path / "mine.pt").write_text("The user's own.")
    elsewhere = shutil.move(with_weights("linked").path, here / "elsewhere")
    (here / "outputs/linked").symlink_to(elsewhere)
    (done.path / "3").symlink_to(elsewhere / "0")
    done.trial(0).task_file.symlink_to(elsewhere / "0/best.pt")
    (here / "data/.decoded").mkdir(parents=True)
    for name in (".decoded/a-b.samples", ".decoded/notes.txt", "download.gz"):
        (here / "data" / name).write_text("data")
    before = files_under(here)

    with holding(running.marker):
        monkeypatch.setattr("sys.stdin", io.StringIO("no\n"))
        assert main(["clean"]) == 0
        assert (
            "done: remove 200 kB of weights, of #0, #2; keep the best weights, of #1"
            in capsys.readouterr().out
        )
        assert files_under(here) >= before
        assert main(["clean", "--yes"]) == 0
        assert main(["delete", "running", "--yes"]) == 2
    assert before - files_under(here) == {
        f"outputs/done/{name}" for name in ("0/checkpoint.pt", "0/best.pt", "2/checkpoint.pt")
    }

    assert main(["clean", "linked", "--yes"]) == main(["delete", "linked/", "--yes"]) == 2
    assert main(["clean", "--best", "--yes"]) == 0
    removed = before - files_under(here)
    assert {"outputs/done/1/best.pt", "outputs/running/1/best.pt", "data/.decoded/a-b.samples"} <= removed
    assert len(removed) == 5 + 6 + 1


def test_list_sweeps(here, capsys):
    size = sum(file.stat().st_size for file in with_weights("a").path.rglob("*.*") if file.name != "best.pt")
    (with_weights("broken").path / "sweep.json").write_text("{")
    assert main(["list", "sweeps"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[2].startswith("broken - unreadable")
    assert lines[3].endswith(f"finished 3/3 val accuracy 90.0% {size / 1000:.0f} kB")
    assert "of which 600 kB are weights" in lines[4]
