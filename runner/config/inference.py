"""Completing a request for `mode=inference`, which may take its model and its data from a stored trial."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.common.redaction import with_secrets
from runner.common.text import format_command
from runner.errors import RequestError
from runner.records.outputs import OUTPUTS, TrialFolder
from runner.records.scores import judged_weights
from runner.spec import GROUPS
from runner.spec.inference import INFERENCE_OBJECTIVES, TRAINING_KEYS

_FROM_THE_TRIAL = (*(group for group in GROUPS if group not in TRAINING_KEYS), "seed", "framework")


def allow_moved_data(overrides: list[str]) -> list[str]:
    """A stored trial's dataset may have a path, though the default one, in whose place it comes, has none."""
    if not any(override.startswith("trial=") for override in overrides):
        return overrides
    return [f"++{word}" if word.startswith("dataset.path=") else word for word in overrides]


def complete_inference(settings: dict[str, Any], overrides: Sequence[str]) -> None:
    """Only typed keys are refused, since a user's config may hold its training settings for any mode."""
    typed = [override.lstrip("+~").partition("=")[0] for override in overrides]
    if unused := _under(typed, TRAINING_KEYS):
        them = "it" if len(unused) == 1 else "them"
        instead = " steps= and stop_after= set its length." * ("epochs" in unused)
        raise RequestError(f"mode=inference has no use for {', '.join(unused)}. Leave {them} out.{instead}")
    if "objective" not in typed and settings.get("objective") not in INFERENCE_OBJECTIVES:
        settings["objective"] = "latency"
    if settings["objective"] not in INFERENCE_OBJECTIVES:
        raise RequestError(f"With mode=inference, objective is one of {', '.join(INFERENCE_OBJECTIVES)}.")
    if settings.get("trial") is None:
        return
    if fixed := [key for key in _under(typed, _FROM_THE_TRIAL) if key != "dataset.path"]:
        raise RequestError(f"trial= brings its own model and data. Leave out {', '.join(fixed)}.")
    trial = _find(str(settings["trial"]))
    config, path = with_secrets(trial.read_config()), settings["dataset"].get("path")
    weights = trial.best_file if judged_weights(trial) == "best" else trial.checkpoint_file
    if config.get("framework", "torch") == "torch" and not weights.is_file():
        raise RequestError(
            f"There is no {weights}. Give a trial that has finished training, and kept its weights."
        )
    settings |= {key: config[key] for key in _FROM_THE_TRIAL if key in config}
    if "dataset.path" in typed:
        settings["dataset"]["path"] = path
    # Tables show it, so it stays short where it can.
    is_near = trial.path.is_relative_to(Path.cwd())
    settings["trial"] = os.path.relpath(trial.path) if is_near else str(trial.path)


def _under(keys: Sequence[str], parents: Sequence[str]) -> list[str]:
    return [key for key in keys if f"{key}.".startswith(tuple(f"{parent}." for parent in parents))]


def _find(name: str) -> TrialFolder:
    for path in (Path(os.path.expanduser(name)), OUTPUTS / name):  # noqa: PTH111 (pathlib raises on `~nobody`)
        if os.path.isfile(TrialFolder(path).config_file):  # noqa: PTH113 (pathlib raises without permission)
            return TrialFolder(path.resolve())
        if os.path.isfile(path / "sweep.json"):  # noqa: PTH113
            raise RequestError(
                f"{name} is a sweep. Give one of its trials, as in trial={Path(name, '0')}. "
                f"This names its best: {format_command(['best', name])}"
            )
    raise RequestError(f"There is no trial in {name}. Give a folder that holds a config.yaml.")
