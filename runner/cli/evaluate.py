"""`python -m runner evaluate TRIAL [dataset overrides]`: a trial's scores on its own or on other data."""

import json
import math
from collections.abc import Sequence
from typing import Any

from omegaconf import OmegaConf

from runner.analysis.ranking import find_trial
from runner.cli.flags import Parser, split_settings
from runner.cli.jobs import add_weights_flag, run_job
from runner.cli.rows import print_download, print_row
from runner.cli.trained import BASE_KEYS, choose, describe_choice
from runner.config.composer import Composer, explaining
from runner.config.stored import read_changes
from runner.data.sources.download import download_missing
from runner.errors import RequestError
from runner.records.inference import ChosenTrial
from runner.records.result import Result, Scores
from runner.records.scores import judged_scores
from runner.spec.components import DatasetSpec
from runner.spec.values import absolute

_JOB = "runner.inference.evaluating:evaluate"
_KEYS = (
    "device",
    "batch",
    "precision",
    "threads",
    "data_dir",
    "metrics",
    "keras.python",
    "keras.backend",
    *BASE_KEYS,
)
# These decide what the model's inputs look like, so they stay as in training.
_PREPROCESSING = ("size", "resize", "mean", "std", "fit", "channels", "context", "images")
_SPLITTING = ("val_share", "split_seed", "holdout", "limit", "fold", "folds", "group", "time")


def main(arguments: Sequence[str]) -> int:
    words, settings = split_settings(arguments)
    flags = _parser().parse_intermixed_args(words)
    of_dataset = [each for each in settings if each.lstrip("+").startswith(("dataset=", "dataset."))]
    changes = read_changes([each for each in settings if each not in of_dataset], _KEYS)
    folder = find_trial(flags.trial)
    result = folder.read_result()
    # The device that trained it rounds as it did then.
    trained_on = (result and result.environment.device) or "auto"
    trial = choose(folder, flags.weights, {"device": trained_on, **changes})
    dataset = _dataset(trial, of_dataset)
    if (repo := dataset.arguments.get("repo")) and of_dataset and absolute(repo).is_dir():
        dataset = dataset.model_copy(update={"repo": str(absolute(repo))})  # The child changes its folder.
    if dataset.published:
        download_missing(dataset.published, trial.spec.data_dir, print_download)
    options = {"dataset": dataset.model_dump(mode="json"), "may_change_device": "device" not in changes}
    found = run_job(_JOB, "Evaluating", trial, **options)
    if flags.format == "json":
        found["scores"] = {part: _finite(scores) for part, scores in found["scores"].items()}
        print(json.dumps({"weights": str(trial.weights_file), **found}, indent=2))
    else:
        _show(trial, found, result)
    return 0


def _parser() -> Parser:
    parser = Parser(
        "evaluate", "Score a trained model on its own validation data, or on other labelled data."
    )
    parser.add_argument("trial", help="a trial's folder, or a sweep for its best trial")
    add_weights_flag(parser)
    parser.add_argument("--format", choices=["text", "json"], default="text")
    parser.epilog = f"Settings are key=value: dataset, its keys such as dataset.path, and {', '.join(_KEYS)}."
    return parser


def _dataset(trial: ChosenTrial, overrides: list[str]) -> DatasetSpec:
    keys = [override.lstrip("+").partition("=")[0] for override in overrides]
    if fixed := [key for key in keys if key.removeprefix("dataset.") in _PREPROCESSING]:
        raise RequestError(f"Any data is prepared as the trial's own was. Leave out {', '.join(fixed)}.")
    if fixed := [key for key in keys if key.removeprefix("dataset.") in _SPLITTING]:
        raise RequestError(
            f"The trial's own data is split as in training, and other data is not. "
            f"Leave out {', '.join(fixed)}."
        )
    own = trial.spec.dataset.model_dump(mode="json")
    with explaining():
        if "dataset" in keys:
            composer = Composer(overrides)
            config = composer.compose(composer.overrides)
            given: Any = OmegaConf.to_container(config.dataset, resolve=True, throw_on_missing=True)
            return DatasetSpec.model_validate({"name": config.hydra.runtime.choices.dataset, **given})
        changes = read_changes(overrides, [f"dataset.{key}" for key in own])
        dataset = DatasetSpec.model_validate(own | {key.partition(".")[2]: v for key, v in changes.items()})
    if unused := dataset.unused_keys:
        raise RequestError(
            f"dataset={dataset.name} has no use for dataset.{unused[0]}. For your own data, add its kind, "
            "as in dataset=folder."
        )
    return dataset


def _show(trial: ChosenTrial, found: dict[str, Any], result: Result | None) -> None:
    print_row("weights", describe_choice(trial))
    print_row("device", found["device"])
    field, stored = _stored_scores(trial, result) if result and found["is_own_data"] else ("", {})
    for part, scores in found["scores"].items():
        width, before = max(map(len, scores)), stored.get(part, {})
        lines = [f"{name:<{width}}  {value!r}" for name, value in scores.items()]
        now = _finite(scores)
        if differing := [
            f"{name} {value!r}" for name, value in before.items() if now.get(name, value) != value
        ]:
            lines.append(f"{field}.{part} in result.json has {', '.join(differing)}.")
        elif before:
            lines.append(f"The same as {field}.{part} in result.json.")
        print_row(part, f"{found['samples'][part]:,} samples", *lines)


def _stored_scores(trial: ChosenTrial, result: Result) -> tuple[str, Scores]:
    if trial.weights == "best":
        return "best.scores", result.best.scores if result.best else {}
    return ("scores", result.scores) if result.scores else ("metrics", judged_scores(result))


def _finite(scores: dict[str, float]) -> dict[str, float | None]:
    return {name: value if math.isfinite(value) else None for name, value in scores.items()}
