"""What the readers of labelled data share."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import Tensor

from runner.data.loaders.loaders import Loader
from runner.errors import RequestError
from runner.inference.inputs import Inputs
from runner.inference.loader import PreparedLoader
from runner.inference.predictor import Predictor
from runner.records.targets import TargetInfo

T = TypeVar("T")
Parts = dict[str, Loader]


def scored(parts: Mapping[str, T]) -> dict[str, T]:
    """Data that comes in parts is scored on its validation and test sets. Any other is scored whole."""
    return {name: parts[name] for name in ("val", "test") if name in parts} or {"all": parts["train"]}


def paired(
    predictor: Predictor, inputs: Inputs, targets: Iterable[Tensor], count: int | None = None
) -> Loader:
    """Each input with its target. `count` is needed if the inputs do not say how many they are."""

    def read() -> Iterator[tuple[int, Any]]:
        remaining = iter(targets)
        for batch in predictor.batches(inputs):
            yield len(batch.names), (batch.inputs, torch.stack(list(islice(remaining, len(batch.names)))))

    return PreparedLoader(count or inputs.count or 0, predictor.batch, read)


def target_info(predictor: Predictor) -> TargetInfo:
    if (info := predictor.preprocessing.targets) is None:
        raise RequestError("Only the trial's task can read its samples. Give a Dataset like its own.")
    return info
