"""Checks a database's schema, and creates, upgrades and repairs the SQLite database in outputs/."""

import secrets
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

import mlflow.db
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from filelock import FileLock
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from sqlalchemy import NullPool, create_engine, make_url
from sqlalchemy.exc import DBAPIError

from runner.common.text import first_line
from runner.errors import RequestError
from runner.records.files import remove_scratch_files, replacing, writing
from runner.tracking.locations import ARTIFACTS, DATABASE, Notify, is_sqlite, sqlite_uri

_BUSY_SECONDS = 30
_ARTIFACT_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "storage_location"),
)


def prepare(uri: str | None, notify: Notify) -> None:
    """Make the database at `uri`, or the one in outputs/ if it is None, ready for MLflow's client.

    MLflow's client migrates a database that lacks one of its tables, in place and without a backup.
    So the schema is checked here, before the client sees it.
    """
    if uri is None:
        _prepare_default_database(notify)
    elif is_sqlite(uri):
        if (file := Path(make_url(uri).database or "")).is_file():
            with _locked(file), _explaining_errors(file):
                _upgrade_if_outdated(file, notify)
    elif _is_outdated(uri, "The database"):
        # Upgrading it would lock out the team's server and everyone on the earlier version.
        raise RequestError(
            "The database is from an earlier version of MLflow. Track through its server, install that "
            "version, or back it up and run: mlflow db upgrade URI"
        )


def renew_if_damaged(notify: Notify) -> None:
    with _locked(DATABASE):
        if DATABASE.exists() and not _is_intact():
            kept = _backup_path(DATABASE, "damaged")
            for suffix in ("-wal", ""):
                if (file := Path(f"{DATABASE}{suffix}")).exists():
                    file.rename(f"{kept}{suffix}")
            notify(f"{DATABASE} was damaged, and is kept as {kept}.")
        if not DATABASE.exists():
            _create(DATABASE.absolute())


def _prepare_default_database(notify: Notify) -> None:
    with _locked(DATABASE):
        if DATABASE.exists() and DATABASE.stat().st_size:
            with _explaining_errors(DATABASE):
                _upgrade_if_outdated(DATABASE, notify)
                _follow_move()
        else:
            if ARTIFACTS.exists():
                notify(f"{DATABASE} was missing. To bring earlier sweeps back: python -m runner sync")
            _create(DATABASE.absolute())


@contextmanager
def _locked(database: Path) -> Iterator[None]:
    """MLflow crashes if two processes create or migrate one database at the same time."""
    with writing(database):
        database.parent.mkdir(exist_ok=True)
        with FileLock(database.with_name(".mlflow.lock")):
            yield


@contextmanager
def _explaining_errors(database: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.DatabaseError, DBAPIError) as error:
        cause = getattr(error, "orig", error)  # SQLAlchemy wraps the driver's error.
        problem = "is damaged" if _means_damage(cause) else "cannot be used"
        raise RequestError(f"{database} {problem}: {cause}") from None


def _create(path: Path) -> None:
    """Build the database under a scratch name, because MLflow cannot open a half-built one."""
    remove_scratch_files(path.parent, path.name)
    for suffix in ("-wal", "-shm"):  # SQLite would replay an old write-ahead log into the new database.
        Path(f"{path}{suffix}").unlink(missing_ok=True)
    root = ARTIFACTS.absolute().as_uri()
    with replacing(path) as scratch:
        SqlAlchemyStore(sqlite_uri(scratch), root).engine.dispose()
        with _connect(scratch) as database:
            database.execute("PRAGMA journal_mode=WAL")  # In this mode an open UI never blocks a write.
    # In a notebook, MLflow may still hold connections to a database that was at this path before.
    SqlAlchemyStore(sqlite_uri(path), root).engine.dispose()


def _follow_move() -> None:
    """Point the stored artifact paths, which are absolute, at where outputs/ is now.

    This is SQL because MLflow's API cannot change the artifact location of an experiment, a run or a model.
    tests/tracking/test_database.py shows that MLflow alone loses the files of a moved folder.
    """
    new_root = ARTIFACTS.absolute().as_uri()
    with _connect(DATABASE) as database, database:
        # The default experiment was created with the database, so its location gives the old root.
        query = "SELECT artifact_location FROM experiments WHERE experiment_id = 0"
        for (location,) in database.execute(query).fetchall():
            if (old_root := location.removesuffix("/0")) != new_root:
                for table, column in _ARTIFACT_COLUMNS:
                    database.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, :length + 1) "
                        f"WHERE substr({column} || '/', 1, :length + 1) = :old || '/'",
                        {"new": new_root, "old": old_root, "length": len(old_root)},
                    )


def _upgrade_if_outdated(file: Path, notify: Notify) -> None:
    """Migrate a copy and then write it back in one transaction, so that a failure changes nothing."""
    if not _is_outdated(sqlite_uri(file), str(file)):
        return
    backup = _backup_path(file, "before-upgrade")
    scratch = file.with_name(f".{file.name}.{secrets.token_hex(4)}")
    remove_scratch_files(file.parent, file.name)
    try:
        _copy(file, scratch)
        try:
            mlflow.db.commands.main(["upgrade", sqlite_uri(scratch)], standalone_mode=False)
        except Exception as error:
            raise RequestError(
                f"MLflow could not upgrade {file}, which is unchanged. Move that file away. "
                f"The cause: {first_line(error)}"
            ) from None
        _copy(file, backup)
        _copy(scratch, file)
    finally:
        remove_scratch_files(file.parent, file.name)
    notify(f"{file} was upgraded for this version of MLflow. The old one is kept as {backup}.")


def _is_outdated(uri: str, name: str) -> bool:
    """Whether an earlier MLflow made the database. Raises if a later one did."""
    with create_engine(uri, poolclass=NullPool).connect() as connection:
        revision = MigrationContext.configure(connection).get_current_revision()
    latest, *earlier = _known_revisions()
    if revision not in (None, latest, *earlier):
        raise RequestError(f"{name} is from a later version of MLflow. Upgrade mlflow, or move it away.")
    return revision in earlier


@cache
def _known_revisions() -> list[str]:
    """The schema versions that the installed MLflow knows, newest first."""
    migrations = ScriptDirectory(str(Path(mlflow.__file__).parent / "store" / "db_migrations"))
    return [script.revision for script in migrations.walk_revisions()]


def _copy(source: Path, destination: Path) -> None:
    """Unlike a file copy, SQLite's backup includes the write-ahead log and is safe beside readers."""
    with _connect(source) as original, _connect(destination) as copy:
        original.backup(copy)


def _connect(file: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(file, timeout=_BUSY_SECONDS))


def _backup_path(file: Path, reason: str) -> Path:
    return file.with_stem(f"{file.stem}.{reason}-{time.strftime('%Y-%m-%d_%H-%M-%S')}")


def _is_intact() -> bool:
    try:
        with _connect(DATABASE) as database:
            database.execute("SELECT count(*) FROM runs")
            return bool(database.execute("PRAGMA quick_check(1)").fetchone()[0] == "ok")
    except sqlite3.DatabaseError as error:
        return not _means_damage(error)


def _means_damage(error: BaseException) -> bool:
    """False for a database that is only busy, read-only or on a full disk."""
    return not isinstance(error, sqlite3.OperationalError) or "no such" in str(error)
