"""Opening the MLflow store and the experiment: safely beside other sweeps, and wherever outputs/ now is."""

import sqlite3
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

from runner.errors import RequestError
from runner.records.outputs import OUTPUTS, remove_scratch_files, replacing, writing
from runner.tracking.locations import ARTIFACTS, DATABASE, is_server, sqlite_uri

# Called with a sentence about something that had to be put right.
Tell = Callable[[str], None]

_BUSY_SECONDS = 30


def open_client(uri: str | None, tell: Tell) -> MlflowClient:
    if uri is None:
        with writing(DATABASE), _lock():
            if DATABASE.exists() and DATABASE.stat().st_size:
                _follow_move()
                _follow_upgrade(tell)
            else:
                if ARTIFACTS.exists():
                    tell(f"{DATABASE} was missing. To bring earlier sweeps back: python -m runner sync")
                _create(DATABASE.absolute())
    return MlflowClient(uri or sqlite_uri(DATABASE))


def renew_if_damaged(tell: Tell) -> None:
    """Leave a sound database in outputs/. A damaged one is kept under another name."""
    with writing(DATABASE), _lock():
        if DATABASE.exists() and not _is_sound():
            kept = _set_aside_name("damaged")
            for ending in ("-wal", ""):
                if (file := Path(f"{DATABASE}{ending}")).exists():
                    file.rename(f"{kept}{ending}")
            tell(f"{DATABASE} was damaged, and is kept as {kept}.")
        if not DATABASE.exists():
            _create(DATABASE.absolute())


def open_experiment(client: MlflowClient, name: str, uri: str | None, tell: Tell) -> str:
    experiment = client.get_experiment_by_name(name)
    if experiment is None:
        try:
            # By default the artifacts would land in ./mlruns. A server decides for itself.
            return client.create_experiment(name, None if is_server(uri) else ARTIFACTS.absolute().as_uri())
        except MlflowException:
            experiment = client.get_experiment_by_name(name)  # Another sweep may have been quicker.
            if experiment is None:
                raise
    if experiment.lifecycle_stage == "deleted":
        client.restore_experiment(experiment.experiment_id)  # Its name cannot be used again otherwise.
        tell(f"The experiment '{name}' had been deleted in MLflow, and is restored with its runs.")
    return str(experiment.experiment_id)


def _lock() -> FileLock:
    OUTPUTS.mkdir(exist_ok=True)
    return FileLock(OUTPUTS / ".mlflow.lock")


def _create(path: Path) -> None:
    """Under another name, since a half-made database never opens."""
    remove_scratch_files(path.parent, path.name)
    for ending in ("-wal", "-shm"):  # An old log would be replayed into the new database.
        Path(f"{path}{ending}").unlink(missing_ok=True)
    root = ARTIFACTS.absolute().as_uri()
    with replacing(path) as scratch:
        SqlAlchemyStore(sqlite_uri(scratch), root).engine.dispose()
        with closing(sqlite3.connect(scratch)) as database:
            database.execute("PRAGMA journal_mode=WAL")  # so that an open UI never blocks a write
    # In a notebook, MLflow may still hold connections to a database that was here before.
    SqlAlchemyStore(sqlite_uri(path), root).engine.dispose()


def _follow_move() -> None:
    """MLflow stores each run's artifact folder as an absolute path."""
    here = ARTIFACTS.absolute().as_uri()
    try:
        with closing(sqlite3.connect(DATABASE, timeout=_BUSY_SECONDS)) as database, database:
            # The default experiment was made with the database, so it tells where that was.
            query = "SELECT artifact_location FROM experiments WHERE experiment_id = 0"
            for (location,) in database.execute(query).fetchall():
                if (before := location.removesuffix("/0")) != here:
                    for table, column in (("experiments", "artifact_location"), ("runs", "artifact_uri")):
                        database.execute(
                            f"UPDATE {table} SET {column} = :here || substr({column}, :length + 1) "
                            f"WHERE substr({column} || '/', 1, :length + 1) = :before || '/'",
                            {"here": here, "before": before, "length": len(before)},
                        )
    except sqlite3.DatabaseError as error:
        raise RequestError(
            f"{DATABASE} {'is damaged' if _is_damage(error) else 'cannot be used'}: {error}"
        ) from None


def _follow_upgrade(tell: Tell) -> None:
    """MLflow refuses a database that another version of it made."""
    try:
        MlflowClient(sqlite_uri(DATABASE))
        return
    except MlflowException as error:
        if "out-of-date database schema" not in str(error):
            raise
    kept = _set_aside_name("before-upgrade")
    with closing(sqlite3.connect(DATABASE)) as database, closing(sqlite3.connect(kept)) as copy:
        database.backup(copy)
    upgrade = [sys.executable, "-P", "-m", "mlflow", "db", "upgrade", sqlite_uri(DATABASE)]
    if subprocess.run(upgrade, capture_output=True).returncode:
        with closing(sqlite3.connect(DATABASE)) as database, closing(sqlite3.connect(kept)) as copy:
            copy.backup(database)
        kept.unlink()
        raise RequestError(
            f"{DATABASE} is from a later version of MLflow. Upgrade mlflow, or move that file away."
        )
    tell(f"{DATABASE} was upgraded for this version of MLflow. The old one is kept as {kept}.")


def _set_aside_name(why: str) -> Path:
    return DATABASE.with_name(f"mlflow.{why}-{time.strftime('%Y-%m-%d_%H-%M-%S')}.db")


def _is_sound() -> bool:
    try:
        with closing(sqlite3.connect(DATABASE, timeout=_BUSY_SECONDS)) as database:
            database.execute("SELECT count(*) FROM runs")
            return bool(database.execute("PRAGMA quick_check(1)").fetchone()[0] == "ok")
    except sqlite3.DatabaseError as error:
        return not _is_damage(error)


def _is_damage(error: sqlite3.DatabaseError) -> bool:
    """As against a database that is only busy, read-only or on a full disk."""
    return not isinstance(error, sqlite3.OperationalError) or "no such" in str(error)
