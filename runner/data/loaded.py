"""A dataset as a trial has it: loaders, and what the model and the task need to know of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from runner.data.loaders.loaders import Loader
from runner.records.diagnostics import Piece
from runner.records.preprocessing import InputFormat
from runner.records.table_encoding import TableEncoding
from runner.records.targets import TargetInfo


@dataclass(frozen=True)
class Examples:
    """How the report shows a validation sample, given its position in that set."""

    name: Callable[[int], str] = str
    # Channels first, from 0 to 255. None if the samples are not images.
    pixels: Callable[[int], Tensor] | None = None
    # For a language model: a training sample, and the validation samples to answer, with their marks.
    sample: Sequence[Piece] = ()
    prompts: Sequence[tuple[list[int], list[int]]] = ()


@dataclass(frozen=True)
class Data:
    train: Loader
    val: Loader
    # Scored once, at the end.
    test: Loader | None
    # Empty where the data has no classes, or its samples have no one shape.
    classes: list[str]
    input_shape: tuple[int, ...]
    # What the factory of a model or a task may ask for.
    facts: dict[str, Any]
    workers: int
    # How often each class or token occurs in the validation set. None if it has none, or random ones.
    label_counts: Tensor | None
    fingerprint: int
    # What images are normalised by, if they are.
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    # None if only the task knows how to read the samples.
    target_info: TargetInfo | None = None
    # The share of the training set that has each class or label.
    train_shares: Tensor | None = None
    examples: Examples = Examples()
    # How a table's rows became the inputs.
    table_encoding: TableEncoding | None = None
    # How the inputs are prepared, which `predict` repeats.
    input_format: InputFormat = field(default_factory=InputFormat)

    @property
    def resident_bytes(self) -> int:
        return sum(loader.resident_bytes for loader in (self.train, self.val, self.test) if loader)
