"""Finding the trial that `predict`, `evaluate`, `export` and `runner.load` are to use."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.analysis.ranking import find_trial
from runner.common.text import some_of
from runner.config.stored import read_changes, stored_spec
from runner.errors import RequestError
from runner.records.inference import ChosenTrial, Weights
from runner.records.outputs import TrialFolder
from runner.records.scores import is_judged_by_best
from runner.spec.framework import KerasSpec

# These describe the machine that trained, and say nothing of the weights.
_ON_THIS_MACHINE = {
    "processes": 1,
    "parallel": 1,
    "streams": "auto",
    "launcher": "local",
    "memory_limit": None,
    "activations": "keep",
    "compile": False,
    "profile": False,
}
# Half precision would round each answer differently in another batch.
_FULL_PRECISION = {"precision": "fp32", "tf32": False}
# These say where a fine-tuned trial's frozen weights are now.
BASE_KEYS = ("model.repo", "model.pretrained")
PREDICTING_KEYS = (
    "device",
    "batch",
    "precision",
    "threads",
    "keras.python",
    "keras.backend",
    "dataset.path",
    "data_dir",
    *BASE_KEYS,
)
# These say how to read the inputs, whatever the trial's own data was.
READING_KEYS = ("dataset.inputs_key", "dataset.image_column", "dataset.image_dir", "dataset.sheet")


def for_predicting(
    name: str | os.PathLike[str], weights: Weights | None, settings: Sequence[str], device: str = "auto"
) -> ChosenTrial:
    changes = read_changes(settings, (*PREDICTING_KEYS, *READING_KEYS))
    reading = {key.partition(".")[2]: changes.pop(key) for key in READING_KEYS if key in changes}
    trial = choose(find_trial(name), weights, {"device": device, **_FULL_PRECISION, **changes})
    return trial.model_copy(update={"reading": reading})


def choose(trial: TrialFolder, weights: Weights | None, changes: Mapping[str, Any]) -> ChosenTrial:
    """Without `weights`, those are taken by which the trial is judged."""
    if weights not in (None, "best", "last"):
        raise RequestError(f"weights={weights!r} is unknown. Use 'best' or 'last'.")
    result = trial.read_result()
    if result and result.config.get("mode") == "inference":
        raise RequestError(
            f"{trial.path} only timed a model, with mode=inference. Give a trial that trained."
        )
    spec = stored_spec(trial, {**_ON_THIS_MACHINE, **changes})
    if spec.keras.backend and not any(key.startswith("keras.") for key in changes):
        spec = stored_spec(trial, {**_ON_THIS_MACHINE, **_keras_here(spec.keras), **changes})
    check_code(trial)
    usual: Weights = "best" if result and is_judged_by_best(result) else "last"
    chosen = ChosenTrial(
        path=trial.path, spec=spec, weights=weights or usual, uses_stored_code=trial.code_dir.is_dir()
    )
    if chosen.weights_file.is_file():
        return chosen
    other = chosen.model_copy(update={"weights": "last" if chosen.weights == "best" else "best"})
    if other.weights_file.is_file():
        fix = f"It has {other.weights_file.name}: use --weights {other.weights}."
    elif result is None or result.status != "ok":
        fix = f"Its status is {result.status if result else 'unfinished'}. Resume it, or choose another."
    else:
        fix = "Restore the file from a copy, or train again."
    raise RequestError(f"{trial.path} has no {chosen.weights_file.name}. {fix}")


def check_code(trial: TrialFolder) -> None:
    """Says so if a module that the trial ran was too large to store, or has been edited or removed since."""
    if missing := trial.missing_code():
        print(
            f"{shown_path(trial.path)} does not hold {some_of(missing)} as it ran. Its answers may differ.",
            file=sys.stderr,
        )


def _keras_here(stored: KerasSpec) -> dict[str, None]:
    """Keras's weights suit any of its back ends, so what this machine lacks gives way to the default."""
    if stored.python and not stored.why_no_interpreter:
        return {}
    return dict.fromkeys(["keras.python", *["keras.backend"] * (stored.backend != "torch")])


def describe_choice(trial: ChosenTrial) -> str:
    result = trial.folder.read_result()
    caveat = ". The trial learned nothing" if result and result.learned is False else ""
    return f"{shown_path(trial.weights_file)} (the {trial.weights} weights){caveat}"


def shown_path(path: Path) -> str:
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def writable(file: Path, flag: str) -> Path:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise RequestError(f"Cannot create {file.parent}: {error.strerror}. Give another {flag}.") from None
    if not os.access(file.parent, os.W_OK):
        raise RequestError(f"Cannot write in {file.parent}. Give another {flag}.")
    return file.absolute()
