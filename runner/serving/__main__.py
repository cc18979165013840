"""Logs trials' models to their runs. `runner.tracking.models` starts it, and gives it the job as JSON."""

import json
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

# It comes first, because it sets the variables that MLflow reads on import.
from runner.tracking.models import MODEL_TAG  # isort: split

from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput, LoggedModelStatus, Metric
from mlflow.exceptions import MlflowException
from mlflow.models import Model

from runner.common.targets import search_own_folder
from runner.records.outputs import TrialFolder
from runner.records.scores import is_judged_by_best
from runner.serving.dependencies import forget_users_modules
from runner.serving.saving import save_model
from runner.tracking.retries import explain
from runner.tracking.store import open_client


def log_model(client: MlflowClient, trial: TrialFolder, run_id: str) -> None:
    run = client.get_run(run_id)
    logged = client.create_logged_model(run.info.experiment_id, "model", run_id, params=run.data.params)
    model_id = logged.model_id
    try:
        with tempfile.TemporaryDirectory() as scratch:
            saved = Path(scratch, "model")
            description = Model(logged.artifact_location, run_id, model_uuid=model_id, model_id=model_id)
            save_model(trial.path, saved, description)
            client.log_model_artifacts(model_id, str(saved))
        client.finalize_logged_model(model_id, LoggedModelStatus.READY)
    except BaseException:
        with suppress(MlflowException):
            client.delete_logged_model(model_id)
        raise
    client.log_outputs(run_id, [LoggedModelOutput(model_id, step=0)])
    # MLflow's list of models shows only the metrics that name the model.
    result, now = trial.read_result(), int(time.time() * 1000)
    judged = ("best/val_", "best/test_") if result and is_judged_by_best(result) else ("val_", "test_")
    scores = {key: value for key, value in run.data.metrics.items() if key.startswith(judged)}
    metrics = [Metric(key, value, now, 0, model_id=model_id) for key, value in scores.items()]
    client.log_batch(run_id, metrics, synchronous=True)
    client.set_tag(run_id, MODEL_TAG, f"models:/{model_id}", synchronous=True)


def main() -> None:
    job = json.load(sys.stdin)
    search_own_folder(job["path"])
    client = open_client(job["uri"], print)
    failures = {}
    for run_id, path in job["trials"].items():
        try:
            log_model(client, TrialFolder(Path(path)), run_id)
        except Exception as error:  # The user's own code runs here too.
            failures[Path(path).name] = explain(error, job["uri"])
        forget_users_modules()
    Path(job["answer"]).write_text(json.dumps(failures))


if __name__ == "__main__":
    main()
