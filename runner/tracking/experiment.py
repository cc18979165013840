"""The MLflow experiment that a sweep logs to: finding or creating it, and its runs and saved views."""

import getpass
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from mlflow import MlflowClient
from mlflow.entities import Experiment, ViewType
from mlflow.entities import Run as StoredRun
from mlflow.exceptions import MlflowException
from mlflow.utils.credentials import read_mlflow_creds

from runner.records.result import Sweep
from runner.tracking import entries
from runner.tracking.locations import (
    ARTIFACTS,
    Notify,
    is_databricks,
    is_server,
    is_shared_database,
    sweep_filter,
    view_key,
)
from runner.tracking.view import saved_view


def open_experiment(
    client: MlflowClient, sweep: Sweep, uri: str | None, notify: Notify, view: str | None = None
) -> Experiment:
    """Return the experiment that the sweep names, or the user's own if they may not write to that one."""

    def open_writable(name: str) -> Experiment:
        experiment = _open(client, name, uri, notify)
        # This first write also shows whether the user may write at all.
        save_view(client, experiment.experiment_id, [sweep], view or saved_view(sweep))
        return experiment

    name = sweep.experiment
    try:
        return open_writable(name)
    except MlflowException as error:
        if not is_denied(error):
            raise
    # With authentication, an experiment is read-only for everyone but its creator by default.
    user = read_mlflow_creds().username or unquote(urlsplit(uri or "").username or "") or getpass.getuser()
    own = open_writable(f"{name}-{user}")
    notify(f"You may not write to the MLflow experiment '{name}', so the runs are in '{own.name}'.")
    return own


def is_denied(error: MlflowException) -> bool:
    return bool(error.error_code == "PERMISSION_DENIED")


def is_deleted(run: StoredRun) -> bool:
    return bool(run.info.lifecycle_stage == "deleted")


def save_view(client: MlflowClient, experiment_id: str, sweeps: Sequence[Sweep], view: str) -> None:
    """With a name and a date, the view is also listed under Views in the UI."""
    name, started = (
        " and ".join(entries.text(sweep.title, 100) for sweep in sweeps),
        max(sweep.started for sweep in sweeps),
    )
    saved = {"name": name, "createdAt": int(1000 * started), "state": view}
    try:
        client.set_experiment_tag(experiment_id, _view_tag(sweeps), json.dumps(saved))
    except MlflowException as error:
        if error.error_code != "INVALID_PARAMETER_VALUE":  # Runs are still useful without the saved view.
            raise


def delete_view(client: MlflowClient, experiment: Experiment, sweep: Sweep) -> None:
    if (tag := _view_tag([sweep])) in experiment.tags:
        client.delete_experiment_tag(experiment.experiment_id, tag)


def _view_tag(sweeps: Sequence[Sweep]) -> str:
    return f"mlflow.sharedViewState.{view_key(sweeps)}"


def runs_of(client: MlflowClient, sweep: Sweep) -> list[StoredRun]:
    """The sweep's runs, deleted ones included."""
    return list(search_runs(client, str(sweep.experiment_id), sweep_filter(sweep)))


def search_runs(client: MlflowClient, experiment_id: str, filter_string: str = "") -> Iterator[StoredRun]:
    """Yield the matching runs from every page of results, deleted runs included."""
    token = None
    while True:
        page = client.search_runs([experiment_id], filter_string, ViewType.ALL, page_token=token)
        yield from page
        if not (token := page.token):
            return


def _open(client: MlflowClient, name: str, uri: str | None, notify: Notify) -> Experiment:
    if is_databricks(uri) and not name.startswith("/") and not _experiment_id(name):
        name = f"/Shared/{name}"
        notify(f"Databricks names experiments by their path, so the runs are in '{name}'.")
    if (experiment := _find(client, name)) is None:
        experiment = _create(client, name, _artifact_root(client, uri, notify))
        if missing := _experiment_id(name):
            notify(f"MLflow has no experiment with the id {missing}, so the runs are in a new one, '{name}'.")
    if experiment.lifecycle_stage == "deleted":
        _restore_empty(client, experiment.experiment_id)
        notify(
            f"The experiment '{experiment.name}' had been deleted in MLflow, and is restored for new runs. "
            "Its earlier runs stay deleted; the UI can restore them."
        )
    return experiment


def _experiment_id(name: str) -> str | None:
    """`id:7` stands for the experiment with that id, as MLFLOW_EXPERIMENT_ID gives it."""
    found = re.fullmatch(r"id:([0-9]+|[0-9a-f-]{32,36})", name)
    return found[1] if found else None


def _find(client: MlflowClient, name: str) -> Experiment | None:
    if not (experiment_id := _experiment_id(name)):
        return client.get_experiment_by_name(name)
    try:
        return client.get_experiment(experiment_id)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
    return client.get_experiment_by_name(name)


def _create(client: MlflowClient, name: str, artifact_root: str | None) -> Experiment:
    try:
        return client.get_experiment(client.create_experiment(name, artifact_root))
    except MlflowException:
        # Another sweep may have created it since we looked.
        if experiment := client.get_experiment_by_name(name):
            return experiment
        raise


def _artifact_root(client: MlflowClient, uri: str | None, notify: Notify) -> str | None:
    """Where a new experiment keeps its files. Left to itself, a client of a database picks ./mlruns."""
    if is_server(uri):
        return None
    if is_shared_database(uri):
        # The default experiment shows where the database's owner keeps artifacts.
        root: str = client.get_experiment("0").artifact_location.removesuffix("/0")
        if _is_reachable(root):
            return root
        notify(
            f"The database's own artifact store cannot be reached from here, so the new experiment keeps its "
            f"files in {ARTIFACTS.absolute()}. To share them, track through the team's MLflow server."
        )
    return ARTIFACTS.absolute().as_uri()


def _is_reachable(artifact_root: str) -> bool:
    parts = urlsplit(artifact_root)
    if parts.scheme in ("", "file"):
        return Path(unquote(parts.path)).is_dir()
    return parts.scheme != "mlflow-artifacts"  # That scheme works only through a server.


def _restore_empty(client: MlflowClient, experiment_id: str) -> None:
    """Restore a deleted experiment, whose name cannot be reused, without bringing back its runs.

    MLflow restores every run along with it, and keeps no record of which had been deleted one by one.
    """
    deleted = [run.info.run_id for run in search_runs(client, experiment_id)]
    client.restore_experiment(experiment_id)
    for run_id in deleted:
        client.delete_run(run_id)
