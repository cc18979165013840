"""Opening the MLflow store and the experiment, safely beside other sweeps."""

import sqlite3
from contextlib import closing
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

from runner.outputs import replacing
from runner.tracking.locations import ARTIFACTS, DATABASE, is_server, sqlite_uri


def open_client(uri: str | None) -> MlflowClient:
    if uri is None:
        _create_database(DATABASE.absolute())
    return MlflowClient(uri or sqlite_uri(DATABASE))


def _create_database(path: Path) -> None:
    """Under a lock and another name: two creators collide, and a half-made database never opens."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(".mlflow.lock")):
        if path.exists():
            return
        with replacing(path) as scratch:
            SqlAlchemyStore(sqlite_uri(scratch), ARTIFACTS.absolute().as_uri()).engine.dispose()
            with closing(sqlite3.connect(scratch)) as database:
                database.execute("PRAGMA journal_mode=WAL")  # so that an open UI never blocks a write


def open_experiment(client: MlflowClient, name: str, uri: str | None) -> str:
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
    return str(experiment.experiment_id)
