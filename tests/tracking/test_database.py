"""outputs/mlflow.db: moved, damaged, or made by another version of MLflow."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import mlflow.db
import pytest

from runner.old_paths import current_target
from tests.support import ROOT, command, mlflow_runs, small, sweep_folder

AS_STORED = [("lr=0.01", "FINISHED"), ("⚠ lr=1e+38", "FAILED"), ("⚠ lr=0.02", "KILLED")]
RELEASED = ROOT / "tests/fixtures/format-1"


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """What the first release stored, with the installed MLflow's schema. Migrating it once saves seconds."""
    folder = shutil.copytree(RELEASED, tmp_path_factory.mktemp("upgraded") / "project")
    mlflow.db.commands.main(["upgrade", f"sqlite:///{folder}/outputs/mlflow.db"], standalone_mode=False)
    return folder


@pytest.fixture
def project(upgraded, run, tmp_path):
    os.chdir(folder := shutil.copytree(upgraded, tmp_path / "moved here %20 é?"))
    return folder


def sql(file, statement):
    with closing(sqlite3.connect(file)) as database, database:
        return database.execute(statement).fetchall()


def runs_in(project):
    return [(run.info.run_name, run.info.status) for run in mlflow_runs(project)[1]]


def held_by_mlflow(project):
    """All that a person can see of each run."""
    client, runs = mlflow_runs(project)
    held = []
    for run in runs:
        run_id = run.info.run_id
        curves = {
            key: sorted((point.step, point.value) for point in client.get_metric_history(run_id, key))
            for key in run.data.metrics
        }
        files = sorted(file.path for file in client.list_artifacts(run_id))
        # A rebuilt run spells each `_target_` as this version does.
        params = {key: current_target(value) for key, value in run.data.params.items()}
        held.append((run.info.run_name, run.info.status, params, curves, files))
    return held


def test_artifacts_follow_a_moved_folder_which_mlflow_alone_cannot_do(project, run, tmp_path):
    client, runs = mlflow_runs(project)
    assert not client.list_artifacts(runs[0].info.run_id)
    assert run("sync")[0] == 0
    assert runs_in(project) == AS_STORED
    moved = client.get_run(runs[0].info.run_id).info.artifact_uri
    assert moved.startswith((project / "outputs/artifacts").as_uri())
    copy = mlflow.artifacts.download_artifacts(f"{moved}/report.html", dst_path=str(tmp_path))
    assert Path(copy).read_bytes() == (sweep_folder(project) / "report.html").read_bytes()


@pytest.mark.parametrize("fate", ["deleted", "overwritten", "cut off"])
def test_sync_rebuilds_the_database_and_is_safe_to_repeat(project, run, fate):
    original = shutil.copytree(project, project.with_name("original"))
    os.chdir(original)
    run("sync")
    os.chdir(project)
    database = project / "outputs/mlflow.db"
    if fate == "deleted":
        database.unlink()
    elif fate == "overwritten":
        database.write_text("not a database" * 99)
    else:
        os.truncate(database, database.stat().st_size // 2)
    for expected in ("3 runs added", "up to date"):
        status, printed = run("sync")
        assert (status, expected in printed) == (0, True)
        assert held_by_mlflow(project) == held_by_mlflow(original)
    assert len(list(project.glob("outputs/mlflow.damaged-*.db"))) == (fate != "deleted")


@pytest.fixture
def outdated(run, tmp_path):
    """The released database, which an earlier MLflow than the installed one made or could have made."""
    from alembic.command import downgrade
    from mlflow.store.db.utils import _get_alembic_config

    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    database = tmp_path / "outputs/mlflow.db"
    downgrade(_get_alembic_config(f"sqlite:///{database}"), "-1")
    return database


def test_a_database_of_an_earlier_mlflow_is_upgraded_and_a_copy_is_kept(outdated, run, tmp_path):
    revision = sql(outdated, "SELECT * FROM alembic_version")
    status, printed = run("sync")
    assert (status, "was upgraded" in printed) == (0, True)
    assert runs_in(tmp_path) == AS_STORED
    (kept,) = outdated.parent.glob("mlflow.before-upgrade-*.db")
    assert (
        sql(kept, "SELECT * FROM alembic_version")
        == revision
        != sql(outdated, "SELECT * FROM alembic_version")
    )


def test_an_upgrade_that_fails_half_way_changes_nothing(outdated, run, monkeypatch):
    def fail(arguments, **_):
        sql(arguments[1].removeprefix("sqlite:///"), "DELETE FROM runs")
        raise OSError("No space left on device")

    monkeypatch.setattr(mlflow.db.commands, "main", fail)
    status, printed = run("sync")
    assert (status, "which is unchanged" in printed, "No space left" in printed) == (1, True, True)
    assert sql(outdated, "SELECT count(*) FROM runs") == [(3,)]


@pytest.mark.slow
def test_a_database_of_a_later_mlflow_is_left_alone_and_costs_no_result(project):
    sql("outputs/mlflow.db", "UPDATE alembic_version SET version_num = 'ffffffffffff'")
    done = command(project, *small())
    assert (done.returncode, done.stderr) == (0, "")
    assert "later version of MLflow" in " ".join(done.stdout.split())
    assert sql("outputs/mlflow.db", "SELECT count(*) FROM runs") == [(3,)]
