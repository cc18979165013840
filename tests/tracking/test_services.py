"""Hosted stores. A local client stands in for each, so no request leaves this process."""

import os

import pytest

from runner.tracking import mirror
from runner.tracking.locations import sweep_link

SERVICES = ["databricks", "databricks://profile", "azureml://workspace.invalid/mlflow"]


@pytest.fixture
def created(client, monkeypatch, tmp_path):
    """The name and artifact root of each experiment that was asked for."""
    requests, create = [], client.create_experiment

    def record(name, artifact_root):
        requests.append((name, artifact_root))
        return create(name, (tmp_path / "service").as_uri())

    monkeypatch.setattr(client, "create_experiment", record)
    monkeypatch.setattr(mirror, "open_client", lambda uri, notify: client)
    return requests


@pytest.mark.parametrize(
    ("uri", "asked", "name"),
    [
        (SERVICES[0], "runner", "/Shared/runner"),
        (SERVICES[1], "/Users/me/vision", "/Users/me/vision"),
        (SERVICES[2], "runner", "runner"),
    ],
)
def test_a_service_chooses_its_own_artifact_root_and_no_trial_waits_for_it(
    created, store_sweep, uri, asked, name
):
    folder = store_sweep(experiment=asked, tracking_uri=uri)
    tracker = mirror.Mirror(folder, folder.read(), uri)
    assert (tracker.connect_if_local(), created) == (False, [])
    tracker.connect()
    assert (tracker.problem, created) == (None, [(name, None)])
    assert sweep_link(uri, folder.read()) == f"The experiment '{name}' at {uri}, with tags.sweep = 'sweep'"


def test_a_shared_database_keeps_artifacts_where_its_owner_does(client, created, store_sweep, tmp_path):
    (root := tmp_path / "outputs/artifacts").mkdir()
    assert client.get_experiment("0").artifact_location == f"{root.as_uri()}/0"
    folder = store_sweep()
    (elsewhere := tmp_path / "another user").mkdir()
    os.chdir(elsewhere)
    mirror.Mirror(folder, folder.read(), "postgresql://db.invalid/runs").connect()
    assert created == [("runner", root.as_uri())]
