"""Saves a trial as a folder in MLflow's model format."""

import shutil
import tempfile
from pathlib import Path

import mlflow.pyfunc
import numpy as np
from mlflow.models import Model, ModelSignature, infer_signature

import runner
from runner.inference.restoring import in_project
from runner.records.inference import ChosenTrial
from runner.serving import dependencies, runner_model
from runner.serving.examples import Example, example_for


def save_model(trial: Path, destination: Path, description: Model) -> None:
    """The weights are those by which the trial is judged."""
    model = runner_model.TrainedModel()
    model.predictor = runner.load(trial)
    chosen, example = model.predictor.restored.trial, example_for(model.predictor.preprocessing)
    model.takes = example.takes if example else "samples"
    signature = _signature(model, example) if example else None
    targets = (chosen.spec.model.target, chosen.spec.task.target, chosen.spec.loss.target)
    with tempfile.TemporaryDirectory() as scratch:
        code, files = Path(scratch, "code"), Path(scratch, "trial")
        _copy_trial(chosen, files)
        with in_project(chosen):  # Only here are the trial's stored modules among the imported ones.
            requirements = dependencies.requirements(dependencies.copy_code(code), targets)
        mlflow.pyfunc.save_model(
            destination,
            mlflow_model=description,
            python_model=runner_model.__file__,
            artifacts={"trial": str(files)},
            code_paths=[str(path) for path in code.iterdir()],
            model_config={"takes": model.takes, "weights": chosen.weights, "device": "cpu"},
            signature=signature,
            input_example=example and example.inputs,
            pip_requirements=requirements,
        )


def _signature(model: runner_model.TrainedModel, example: Example) -> ModelSignature:
    answers = model.predict(None, example.inputs, {"length": 1} if example.params else None)
    # MLflow has no type for the bytes of a mask, but it has one for lists of integers.
    answers = answers.map(lambda cell: cell.tolist() if isinstance(cell, np.ndarray) else cell)
    # MLflow's annotation leaves out None, which is its own default.
    return ModelSignature(example.schema, infer_signature(answers).inputs, example.params)  # type: ignore[arg-type]


def _copy_trial(chosen: ChosenTrial, destination: Path) -> None:
    """Without the other weights, and without what only describes the training."""
    folder = chosen.folder
    other = chosen.model_copy(update={"weights": "last" if chosen.weights == "best" else "best"})
    records = (folder.log_file, folder.metrics_file, folder.confusion_file, folder.diagnostics_file)
    states = (folder.resume_file, folder.state_dir)
    left_out = {other.weights_file, other.task_file, folder.profile_dir, *states, *records}
    shutil.copytree(
        folder.path,
        destination,
        ignore=lambda parent, names: [name for name in names if Path(parent, name) in left_out],
    )
