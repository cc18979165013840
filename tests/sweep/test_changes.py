"""The user's files change under a sweep, or are wrong for one of its later trials."""

import shutil
from importlib.util import find_spec

import pytest

from tests.support import command, mlflow_runs, require, small, stored_results, sweep_folder
from tests.support.pictures import make_folder, settings

pytestmark = pytest.mark.slow

NET = """from pathlib import Path
from torch import nn

def net(in_features, num_classes, width):
    Path("conf/model/mine.yaml").write_text("width: [")
    return nn.Sequential(nn.Flatten(), nn.Linear(in_features, {}), nn.Linear({}, num_classes))
"""


def write_model(folder, width="width"):
    (folder / "conf/model").mkdir(parents=True, exist_ok=True)
    (folder / "conf/model/mine.yaml").write_text("_target_: mine.net\nwidth: 4\n")
    (folder / "mine.py").write_text(NET.format(width, width))


def test_trials_run_as_checked_and_one_run_again_replaces_its_run(tmp_path):
    write_model(tmp_path)  # Each trial spoils the YAML.
    done = command(tmp_path, *small("model=mine", "seed=0,1"))
    assert (done.returncode, done.stderr) == (0, "")
    before = [run.info.run_id for run in mlflow_runs(tmp_path)[1]]

    write_model(tmp_path, width=32)
    (sweep_folder(tmp_path) / "0/result.json").unlink()
    assert command(tmp_path, "resume").returncode == 0
    result = stored_results(tmp_path)[0]
    for rebuilt in (False, True):
        if rebuilt:
            shutil.copytree(sweep_folder(tmp_path), tmp_path / "other/outputs/copy")
            tmp_path = tmp_path / "other"
        assert command(tmp_path, "sync").returncode == 0
        client, (again, other) = mlflow_runs(tmp_path)
        assert rebuilt or (again.info.run_id != before[0] and other.info.run_id == before[1])
        assert again.data.params["applied.parameters"] == str(result["applied"]["parameters"])
        (point,) = client.get_metric_history(again.info.run_id, "val/loss")
        assert point.value == result["metrics"]["val_loss"]
        assert again.info.run_id in other.data.tags["mlflow.note.content"]
        assert "report.html" in {file.path for file in client.list_artifacts(again.info.run_id)}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=resnet18,mlp model.pretrained=true", "mlp has no published weights"),
        ("optimizer=sgd,adamw ++optimizer.momentum=0.9", "unexpected keyword argument 'momentum'"),
    ],
)
def test_a_later_trials_wrong_argument_stops_the_sweep_before_it_begins(tmp_path, overrides, message):
    done = command(tmp_path, *small(*overrides.split()))
    assert (done.returncode, message in done.stderr) == (2, True)
    assert not (tmp_path / "outputs").exists()


def test_files_left_out_are_named_first_and_resume_keeps_two_paths_apart(tmp_path):
    one, two = (make_folder(tmp_path / name) for name in ("one", "two"))
    (one / "cat/notes.dng").write_text("no image")
    done = command(tmp_path, *small(*settings("folder", one), f"dataset.path={one},{two}", "timeout=0.001"))
    assert done.stdout.index("notes.dng") < done.stdout.index("Sweep ")
    done = command(tmp_path, "resume", "timeout=100", f"dataset.path={one}")
    assert (done.returncode, "read different data" in done.stderr) == (2, True)


def test_what_resume_was_given_holds_for_the_trials_of_a_later_resume(tmp_path):
    require(find_spec("optuna"), "hydra-optuna-sweeper")
    search = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=1", "lr=interval(0.001,0.01)", "timeout=0.001")
    command(tmp_path, *small(*search))
    command(tmp_path, "resume", "timeout=500")
    command(tmp_path, "resume", "hydra.sweeper.n_trials=2")
    assert [(r["status"], r["config"]["timeout"]) for r in stored_results(tmp_path)] == [("ok", 500)] * 2
