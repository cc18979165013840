"""Several users of one `mlflow server` with basic authentication, on loopback."""

import shutil

import pytest
import requests
from mlflow import MlflowClient

from runner.records.files import write_record
from tests.support import stored
from tests.support.servers import MlflowServer

pytestmark = pytest.mark.slow

PASSWORD = "a password for tests"
# MLflow's defaults, but for the cache, without which every request hashes the password.
SETTINGS = f"""[mlflow]
default_permission = READ
database_uri = sqlite:///users.db
admin_username = admin
admin_password = {PASSWORD}
auth_cache_ttl_seconds = 600
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, empty_database):
    pytest.importorskip("flask_wtf")
    folder = tmp_path_factory.mktemp("server")
    (folder / "auth.ini").write_text(SETTINGS)
    env = {"MLFLOW_AUTH_CONFIG_PATH": str(folder / "auth.ini"), "MLFLOW_FLASK_SERVER_SECRET_KEY": "for tests"}
    database = f"sqlite:///{shutil.copy(empty_database, folder)}"
    server = MlflowServer(database, folder, "--app-name=basic-auth", env=env)
    try:
        server.start()
        yield server
    finally:
        server.kill()


@pytest.fixture
def log_in(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", PASSWORD)
    return lambda user: monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", user)


def as_admin(server, action, **body):
    response = requests.post(f"{server.uri}/api/{action}", json=body, auth=("admin", PASSWORD), timeout=60)
    response.raise_for_status()


def runs_in(server, experiment, sweep):
    client = MlflowClient(server.uri)
    experiment_id = client.get_experiment_by_name(experiment).experiment_id
    runs = client.search_runs([experiment_id], f"tags.sweep = '{sweep}'", order_by=["tags.trial"])
    return [(run.info.status, run.data.metrics["samples_per_second"]) for run in runs]


def test_a_user_who_may_only_read_the_experiment_gets_their_own(server, log_in, run, store_sweep):
    for user in ("first", "second"):
        as_admin(server, "2.0/mlflow/users/create", username=user, password=PASSWORD)
        log_in(user)
        store_sweep(user, tracking_uri=server.uri)
        status, printed = run("sync", user)
        assert (status, "the runs are in 'runner-second'" in printed) == (0, user == "second")
    whole = [("FINISHED", 80), ("FINISHED", 160)]
    assert runs_in(server, "runner", "first") == runs_in(server, "runner-second", "second") == whole
    assert run("sync", "second") == (0, "second: up to date.\n")


def test_a_user_who_may_not_delete_can_still_replace_a_restarted_trial(server, log_in, run, store_sweep):
    log_in("admin")
    experiment_id = MlflowClient(server.uri).create_experiment("team")
    as_admin(server, "2.0/mlflow/users/create", username="editor", password=PASSWORD)
    grant = {"resource_type": "experiment", "resource_id": experiment_id, "permission": "EDIT"}
    as_admin(server, "3.0/mlflow/users/permissions/grant", username="editor", **grant)
    log_in("editor")
    trial = store_sweep(experiment="team", tracking_uri=server.uri).trial(0)
    assert run("sync")[0] == 0

    result, _ = stored.trial({"batch": 8}, 99)
    write_record(trial.result_file, result)
    trial.metrics_file.write_text(
        "".join(f"{event.model_dump_json()}\n" for event in stored.training(rate=1))
    )
    assert run("sync") == (0, "sweep: 1 run added.\n")
    assert runs_in(server, "team", "sweep") == [("FINISHED", 99), ("FINISHED", 160)]
    assert runs_in(server, "team", "sweep, abandoned") == [("KILLED", 80)]
