"""Finding the trial that `predict`, `evaluate`, `export` and `runner.load` are to use."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from runner.config.stored import read_changes, stored_spec
from runner.errors import RequestError
from runner.records.inference import ChosenTrial, Weights
from runner.records.outputs import OUTPUTS, SweepFolder, TrialFolder
from runner.records.scores import is_judged_by_best, ranking_score

# These describe the machine that trained, and say nothing of the weights.
_ON_THIS_MACHINE = {
    "processes": 1,
    "parallel": 1,
    "launcher": "local",
    "memory_limit": None,
    "activations": "keep",
    "compile": False,
    "profile": False,
}
# Half precision would round each answer differently in another batch.
_FULL_PRECISION = {"precision": "fp32", "tf32": False}
PREDICTING_KEYS = (
    *("device", "batch", "precision", "threads", "keras.python", "keras.backend"),
    *("dataset.inputs_key", "dataset.image_column", "dataset.image_dir", "dataset.path", "data_dir"),
)


def for_predicting(
    name: str | os.PathLike[str], weights: Weights | None, settings: Sequence[str], device: str = "auto"
) -> ChosenTrial:
    changes = read_changes(settings, PREDICTING_KEYS)
    return choose(find_trial(name), weights, {"device": device, **_FULL_PRECISION, **changes})


def find_trial(name: str | os.PathLike[str]) -> TrialFolder:
    """A trial's folder, wherever it lies, or the best trial of a sweep."""
    given = Path(name).expanduser()
    for path in (given, OUTPUTS / given):
        if (path / "sweep.json").is_file():
            break
        if TrialFolder(path).config_file.is_file():
            return TrialFolder(path.resolve())
    else:
        if given.is_dir() or given.name.isdecimal():
            raise RequestError(f"{name} is no trial's folder. Give one that holds a config.yaml, or a sweep.")
    return _best_trial(SweepFolder.find(str(given)))


def _best_trial(sweep: SweepFolder) -> TrialFolder:
    results = ((trial, trial.read_result()) for trial in sweep.trials())
    scored = [(s.cost, t) for t, r in results if r and r.status == "ok" and (s := ranking_score(r))]
    if not scored:
        raise RequestError(f"{sweep.argument} has no finished trial. Train one, or resume the sweep.")
    return min(scored, key=lambda each: each[0])[1]


def choose(trial: TrialFolder, weights: Weights | None, changes: Mapping[str, Any]) -> ChosenTrial:
    """Without `weights`, those are taken by which the trial is judged."""
    if weights not in (None, "best", "last"):
        raise RequestError(f"weights={weights!r} is unknown. Use 'best' or 'last'.")
    result = trial.read_result()
    spec = stored_spec(trial, {**_ON_THIS_MACHINE, **changes})
    usual: Weights = "best" if result and is_judged_by_best(result) else "last"
    chosen = ChosenTrial(path=trial.path, spec=spec, weights=weights or usual)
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
