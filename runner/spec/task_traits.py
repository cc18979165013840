"""What each built-in task learns from. It is stated here because the parent cannot import their modules."""

from typing import Literal

# One class, one or more numbers, any number of labels, a class for each pixel, or the next token.
TargetKind = Literal["classes", "numbers", "labels", "masks", "tokens"]
# How a data source is to read the targets. With "auto" it asks if in doubt. With None it never asks.
Wanted = TargetKind | Literal["auto"] | None

_WANTED: dict[str, Wanted] = {
    "runner.tasks.auto": "auto",
    "runner.tasks.classification": "classes",
    "runner.tasks.multilabel": "labels",
    "runner.tasks.regression": "numbers",
    "runner.tasks.segmentation": "masks",
}
_OF_DATASETS: dict[str, TargetKind] = {
    "runner.data.builtin": "classes",
    "runner.data.text": "tokens",
    "runner.data.sources.texts.jsonl": "tokens",
}


def wanted_by(task_target: str) -> Wanted:
    return _WANTED.get(task_target.rpartition(".")[0])


def foreseen_kind(task_target: str, dataset_target: str) -> TargetKind | None:
    """The kind of a built-in task's targets, if that is known before the data is read."""
    if task_target.startswith("runner.tasks.language_model."):
        return "tokens"
    wanted = wanted_by(task_target)
    return _OF_DATASETS.get(dataset_target.rpartition(".")[0]) if wanted == "auto" else wanted
