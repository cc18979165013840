"""Tracking on a real `mlflow server` over PostgreSQL, which serves the artifacts too."""

import json
import signal
import socket
from pathlib import Path

import pytest

from runner.records.outputs import SweepFolder
from tests.support import ROOT, small, start, stored_results, sweep_folder, wait_until
from tests.support.gated import gate
from tests.support.servers import HOST, MlflowServer, postgresql
from tests.tracking.test_skinny import FOR_SQL, NOT_FOR_SQL, run_without

LACKING = "MLflow did not get everything"


@pytest.fixture(scope="module")
def _server(tmp_path_factory):
    pytest.importorskip("psycopg2")
    with postgresql() as database:
        server = MlflowServer(database, tmp_path_factory.mktemp("server"))
        try:
            yield server
        finally:
            server.kill()


@pytest.fixture
def server(_server):
    _server.start()
    _server.send(signal.SIGCONT)  # A test that failed may have left it stopped.
    return _server


def runs_on(server, project):
    from mlflow import MlflowClient

    client = MlflowClient(server.uri)
    experiments = [experiment.experiment_id for experiment in client.search_experiments()]
    runs = client.search_runs(experiments, f"tags.sweep = '{sweep_folder(project).name}'")
    return client, sorted(runs, key=lambda run: int(run.data.tags["trial"]))


def assert_mirrored(server, project):
    """One run per trial, with each point of its curve once, and its files as they are on disk."""
    client, runs = runs_on(server, project)
    folder = SweepFolder(sweep_folder(project))
    assert [int(run.data.tags["trial"]) for run in runs] == folder.numbers()
    reports = []
    for run, trial in zip(runs, folder.trials(), strict=True):
        run_id = run.info.run_id
        assert (run.info.status, run.info.artifact_uri.partition(":")[0]) == ("FINISHED", "mlflow-artifacts")
        curve = [
            (event.step, event.values["loss"]) for event in trial.read_history() if event.kind == "train"
        ]
        assert sorted((p.step, p.value) for p in client.get_metric_history(run_id, "train/loss")) == curve
        assert run.data.metrics["val_accuracy"] == pytest.approx(trial.read_result().metrics.val_accuracy)
        (copies := project / "copies" / run_id).mkdir(parents=True, exist_ok=True)
        client.download_artifacts(run_id, "", str(copies))
        for file in (trial.result_file, trial.config_file, trial.log_file):
            assert (copies / file.name).read_bytes() == file.read_bytes()
        reports += [file.read_bytes() for file in copies.glob("report.html")]
    assert reports == [folder.report_file.read_bytes()]
    assert {path.name for path in (project / "outputs").iterdir()} == {folder.path.name}


def has_a_curve(server, project, number):
    if not any(project.glob(f"outputs/*/{number}/metrics.jsonl")):
        return False
    return any("train/loss" in run.data.metrics for run in runs_on(server, project)[1][number:])


@pytest.mark.slow
def test_a_server_that_dies_is_made_whole_by_sync(server, tmp_path, run):
    sweep = small("seed=0,1,2", "steps=1000", "model.hidden=[]", *gate(tmp_path, trial=1))
    with start(tmp_path, *sweep, env={"MLFLOW_TRACKING_URI": server.uri}) as process:
        try:
            wait_until(lambda: has_a_curve(server, tmp_path, 1))
            server.kill()
            (tmp_path / "open").touch()
            stdout, stderr = process.communicate(timeout=300)
        finally:
            process.kill()
    assert (process.returncode, stderr, LACKING in stdout) == (0, "", True)
    assert [result["status"] for result in stored_results(tmp_path)] == ["ok"] * 3
    status, refusal = run("sync")
    assert (status, f"The server at {server.uri} did not answer" in refusal) == (1, True)

    server.start()
    assert run("sync") == (0, f"{sweep_folder(tmp_path).name}: 1 run added.\n")
    assert_mirrored(server, tmp_path)

    # What a request leaves that the server carries out after its sender has given up on it.
    client, runs = runs_on(server, tmp_path)
    client.create_run(runs[0].info.experiment_id, tags={"sweep": sweep_folder(tmp_path).name, "trial": "1"})
    assert "up to date" in run("sync")[1]
    assert_mirrored(server, tmp_path)


@pytest.mark.long
def test_trials_end_while_the_server_hangs_and_it_catches_up_when_it_is_back(server, tmp_path):
    sweep = small("seed=0,1,2", "steps=1000", "model.hidden=[]", *gate(tmp_path, trial=2))
    server.send(signal.SIGSTOP)
    patience = {"MLFLOW_HTTP_REQUEST_TIMEOUT": "9999"}  # so that whatever waited would wait for good
    with start(tmp_path, *sweep, f"tracking.uri={server.uri}", env=patience) as process:
        try:
            try:
                wait_until((tmp_path / "reached-2").exists)
            finally:
                server.kill()
            server.start()
            wait_until(lambda: has_a_curve(server, tmp_path, 2))
            link = next(line for line in process.stdout if line.startswith(f"{server.uri}/#/experiments/"))
            (tmp_path / "open").touch()
            stdout, stderr = process.communicate(timeout=300)
        finally:
            process.kill()
    assert (process.returncode, stderr, LACKING in stdout) == (0, "", False)
    assert stdout.endswith(link)  # It was first printed while a trial ran.
    assert_mirrored(server, tmp_path)


@pytest.mark.slow
def test_the_servers_database_can_be_written_directly(server, run, store_sweep, tmp_path):
    """Its `mlflow-artifacts:` root works only through the server, so the user is told where the files are."""
    store_sweep(experiment="direct", tracking_uri=server.database)
    status, printed = run("sync")
    assert (status, f"keeps its files in {tmp_path}/outputs/artifacts" in printed) == (0, True)
    assert [each.data.metrics["samples_per_second"] for each in runs_on(server, tmp_path)[1]] == [80, 160]


@pytest.mark.slow
def test_mlflow_skinny_alone_is_enough_for_a_server(server, run, store_sweep, tmp_path):
    folder = store_sweep("skinny")
    for file in (folder.report_file, *(trial.log_file for trial in folder.trials())):
        file.write_text(file.name)
    statuses, printed = run_without(f"{NOT_FOR_SQL} {FOR_SQL}", "sync", f"sync tracking.uri={server.uri}")
    assert (statuses, "Run: pip install alembic sqlalchemy" in printed) == ([2, 0], True)
    assert_mirrored(server, tmp_path)


@pytest.fixture
def silent_server():
    """It takes connections and never answers."""
    with socket.create_server((HOST, 0)) as listener:
        listener.setblocking(False)
        yield listener, f"http://{HOST}:{listener.getsockname()[1]}"


def test_tidying_up_a_killed_sweep_asks_no_server(tmp_path, run, silent_server):
    listener, uri = silent_server
    (stored,) = (ROOT / "tests/fixtures/format-1").glob("outputs/*/sweep.json")
    (folder := tmp_path / "outputs/killed").mkdir(parents=True)
    record = json.loads(stored.read_text()) | {"status": "running", "tracking_uri": uri}
    (folder / "sweep.json").write_text(json.dumps(record))
    (folder / ".running").touch()
    assert "python -m runner sync killed" in run("list")[1]
    with pytest.raises(BlockingIOError):
        listener.accept()


def test_an_address_without_its_scheme_is_refused(run, silent_server):
    address = silent_server[1].removeprefix("http://")
    status, refusal = run(*small(f"tracking.uri={address}"))
    assert (status, f"Write http://{address}" in refusal) == (2, True)
    assert not list(Path().iterdir())
