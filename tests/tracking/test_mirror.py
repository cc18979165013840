"""What reaches MLflow, read back with its own client from a real SQLite store."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric

from runner.records.result import Event
from runner.tracking import entries
from tests.support import mlflow_runs, spec_of, stored

WHOLE = [("FINISHED", "ok", 80), ("FINISHED", "ok", 160)]
FILES = {"config.yaml", "result.json"}


def results_in(project):
    return [
        (run.info.status, run.data.tags.get("status"), run.data.metrics.get("samples_per_second"))
        for run in mlflow_runs(project)[1]
    ]


def test_a_refused_artifact_costs_no_result_and_is_sent_by_the_next_sync(client, run, store_sweep, tmp_path):
    (obstacle := tmp_path / "bucket").touch()  # Permissions would not stop root, but a file in the way does.
    client.create_experiment("runner", (obstacle / "artifacts").as_uri())
    store_sweep()
    status, printed = run("sync")
    assert (status, "Some files could not be uploaded" in printed) == (1, True)
    assert results_in(tmp_path) == WHOLE

    obstacle.unlink()
    assert run("sync") == (0, "sweep: up to date.\n")
    for each in mlflow_runs(tmp_path)[1]:
        assert {file.path for file in client.list_artifacts(each.info.run_id)} == FILES
        assert len(client.get_metric_history(each.info.run_id, "samples_per_second")) == 1


def test_curves_with_names_that_mlflow_refuses_are_renamed_and_kept_apart(client, run, store_sweep, tmp_path):
    values = {"grad/": 1, "a//b": 2, "../up": 3, "acc@1": 4, "acc#1": 5}
    store_sweep(events=[Event(kind="hook", step=1, time=1, values=values)])
    assert run("sync")[0] == 0
    assert results_in(tmp_path) == WHOLE
    metrics = mlflow_runs(tmp_path)[1][0].data.metrics
    assert {key: value for key, value in metrics.items() if key.startswith("hook/")} == {
        "hook/grad_": 1,
        "hook/a/_b": 2,
        "hook/_./up": 3,
        "hook/acc_1": 4,
        "hook/acc_1_2": 5,
    }


def test_the_scores_of_any_task_are_metrics(client, run, tmp_path):
    stored.store(tmp_path / "outputs/sweep", [stored.scored({"loss": 0.25, "rmse": 0.5, "r2": None})])
    assert run("sync")[0] == 0
    metrics = mlflow_runs(tmp_path)[1][0].data.metrics
    assert {key: metrics[key] for key in metrics if "val_" in key} == {"val_loss": 0.25, "val_rmse": 0.5}


NAMES = st.text("./a ", max_size=6) | st.text()


@given(NAMES, NAMES)
@example("", "")
@example(".", "..")
@example("a" * 249, "b")
@example("a" * 248, ".b")
def test_mlflow_accepts_the_key_of_any_curve(kind, name):
    (point,) = entries.curves(Event(kind=kind, step=1, time=1, values={name: 1}))
    _validate_metric(point.key, point.value, point.timestamp, point.step)


def test_a_deleted_run_stays_deleted(client, run, store_sweep, tmp_path):
    store_sweep()
    run("sync")
    client.delete_run(mlflow_runs(tmp_path)[1][0].info.run_id)
    assert run("sync") == (0, "sweep: up to date.\n")
    assert results_in(tmp_path) == WHOLE[1:]


def test_a_deleted_experiment_takes_new_runs_without_reviving_its_old_ones(
    client, run, store_sweep, tmp_path
):
    store_sweep("old")
    run("sync")
    first, second = mlflow_runs(tmp_path)[1]
    client.delete_run(first.info.run_id)
    client.delete_experiment(first.info.experiment_id)
    store_sweep("new")
    status, printed = run("sync")
    assert (status, "Its earlier runs stay deleted" in printed) == (0, True)
    assert [each.data.tags["sweep"] for each in mlflow_runs(tmp_path)[1]] == ["new", "new"]
    assert client.get_run(second.info.run_id).data.metrics["samples_per_second"] == 160


@pytest.mark.parametrize(
    ("variables", "overrides", "experiment"),
    [
        ({}, [], "runner"),
        ({"MLFLOW_EXPERIMENT_NAME": "team_x"}, [], "team_x"),
        ({"MLFLOW_EXPERIMENT_ID": "1"}, [], "existing"),
        ({"MLFLOW_EXPERIMENT_ID": "77"}, [], "id:77"),
        ({"MLFLOW_EXPERIMENT_NAME": "team_x"}, ["tracking.experiment=mine"], "mine"),
    ],
)
def test_mlflows_variables_choose_the_experiment(
    client, run, store_sweep, tmp_path, monkeypatch, variables, overrides, experiment
):
    assert client.create_experiment("existing", (tmp_path / "files").as_uri()) == "1"
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    store_sweep(experiment=spec_of(*overrides).tracking.experiment)
    status, printed = run("sync")
    assert (status, "no experiment with the id 77" in printed) == (0, experiment == "id:77")
    runs = mlflow_runs(tmp_path)[1]
    assert [client.get_experiment(each.info.experiment_id).name for each in runs] == [experiment] * 2


def test_mlflows_run_context_tags_every_run(client, run, store_sweep, tmp_path, monkeypatch):
    store_sweep()
    monkeypatch.setenv("MLFLOW_RUN_CONTEXT", "team=vision")
    status, printed = run("sync")
    assert (status, "MLFLOW_RUN_CONTEXT must be a JSON object" in printed) == (1, True)
    monkeypatch.setenv("MLFLOW_RUN_CONTEXT", '{"team": "vision", "sweep": "not ours"}')
    assert run("sync")[0] == 0
    tags = [each.data.tags for each in mlflow_runs(tmp_path)[1]]
    assert [(each["team"], each["sweep"]) for each in tags] == [("vision", "sweep")] * 2
