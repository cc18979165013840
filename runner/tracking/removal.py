"""Takes a sweep out of MLflow."""

import shutil

from runner.errors import RequestError
from runner.records.result import Sweep
from runner.tracking.experiment import delete_view, is_deleted, runs_of
from runner.tracking.locations import ARTIFACTS, DATABASE
from runner.tracking.retries import explain
from runner.tracking.store import open_client


def remove_runs(sweep: Sweep, uri: str | None) -> int:
    """Delete the sweep's runs, their models and its view, and return how many runs there were.

    MLflow keeps deleted runs until `mlflow gc`. In outputs/, their files are freed at once. A model that is
    in the registry stays.
    """
    if uri is None and not DATABASE.exists():
        return 0
    try:
        client = open_client(uri, print)
        # The id in the record may be that of another machine's store.
        experiment = client.get_experiment_by_name(sweep.experiment)
        if experiment is None or experiment.lifecycle_stage == "deleted":
            return 0
        sweep = sweep.model_copy(update={"experiment_id": experiment.experiment_id})
        runs = runs_of(client, sweep)
        for run in runs:
            run_id = run.info.run_id
            models = [output.model_id for output in run.outputs.model_outputs] if run.outputs else []
            if models and client.search_model_versions(f"run_id = '{run_id}'", max_results=1):
                models = []
            if not is_deleted(run):
                for model_id in models:
                    client.delete_logged_model(model_id)
                client.delete_run(run_id)
            for files in [run_id, *(f"models/{model_id}" for model_id in models)] if uri is None else ():
                shutil.rmtree(ARTIFACTS / files, ignore_errors=True)
        delete_view(client, experiment, sweep)
    except Exception as error:  # MLflow lets through the errors of SQLAlchemy, requests and the disk.
        raise RequestError(f"The runs of {sweep.name} could not be deleted. {explain(error, uri)}") from None
    return sum(not is_deleted(run) for run in runs)
