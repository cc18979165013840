"""Ways to make a batch of a Dataset's samples: stacked, padded or listed."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from runner.common.text import first_line
from runner.errors import RequestError
from runner.records.sample_format import LENGTHS, Key, SampleFormat
from runner.records.targets import TargetInfo

Collate = Callable[[list[Any]], Any]

# The label that torch's losses ignore.
_IGNORED = -100


def stack(samples: list[Any]) -> Any:
    """As torch's default_collate, except that a tuple stays one, and a list of numbers becomes a row."""
    return _combine(samples, default_collate)


def as_lists(samples: list[Any]) -> Any:
    """Each member's values in a list, as models for detection take them."""
    return _by_member(samples, lambda _, values: values) if members(samples[0]) else samples


@dataclass(frozen=True)
class Padding:
    """Pads the first dimension at its end, and adds the lengths as the batch's last member."""

    format: SampleFormat

    def __call__(self, samples: list[Any]) -> Any:
        sequence = self.format.sequence
        if not members(samples[0]):
            samples = [(sample,) for sample in samples]
        batch = _by_member(samples, self._pad_member)
        if sequence is None:
            return batch
        lengths = torch.tensor([len(sample[sequence]) for sample in samples])
        return batch | {LENGTHS: lengths} if isinstance(batch, dict) else (*batch, lengths)

    def _pad_member(self, key: Key, values: list[Any]) -> Any:
        return _combine(values, partial(_pad, is_target=key == self.format.target))


def built_in(format: SampleFormat) -> Collate:
    ways: dict[str, Collate] = {"pad": Padding(format), "list": as_lists}
    return ways.get(format.collate, stack)


@dataclass(frozen=True)
class Labelling:
    """Makes a batch, and from it the pair of inputs and targets that a built-in task takes."""

    collate: Collate
    format: SampleFormat
    info: TargetInfo
    # The class number of each label. It is empty if they are class numbers already.
    numbers: Mapping[int | str, int]

    def __call__(self, samples: list[Any]) -> tuple[Any, Tensor]:
        inputs, targets = self.format.split_batch(self.collate(samples))
        targets = stack(targets) if isinstance(targets, list) else targets
        if not isinstance(targets, list):
            rows = torch.as_tensor(targets).reshape(len(samples), -1)
            if not self.info.classes:
                return inputs, rows.float()
            targets = (rows.argmax(1) if rows.shape[1] > 1 else rows[:, 0]).tolist()
        return inputs, torch.tensor(list(map(self._number, targets)))

    def _number(self, label: Any) -> int:
        number = self.numbers.get(label, -1) if self.numbers else label
        if number not in range(len(self.info.classes)):
            raise RequestError(
                f"The dataset has the label {label!r}, which is not among the {len(self.info.classes)} "
                "classes of its first samples. Number the classes from 0, and set dataset.num_classes."
            )
        return int(number)


def members(sample: Any) -> dict[Key, Any]:
    """Empty unless the sample is a dict or a tuple."""
    if isinstance(sample, Mapping):
        return dict(sample)
    is_tuple = isinstance(sample, tuple) or (isinstance(sample, list) and as_array(sample) is None)
    return dict(enumerate(sample)) if is_tuple else {}


def as_array(value: Any) -> Tensor | np.ndarray | None:
    """None unless the value is an array, a number, or a list of numbers."""
    if isinstance(value, Tensor):
        return value
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    if isinstance(value, np.ndarray) or isinstance(first, int | float | np.generic | list):
        with suppress(ValueError, TypeError, RuntimeError):
            if (array := np.asarray(value)).dtype.kind in "biufc":
                return array
    return None


def _combine(values: list[Any], leaves: Collate) -> Any:
    first = values[0]
    if first is None or (isinstance(first, list) and first and isinstance(first[0], str)):
        return values
    if members(first):
        return _by_member(values, lambda _, column: _combine(column, leaves))
    try:
        return leaves(list(map(np.asarray, values)) if isinstance(first, list) else values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise RequestError(
            f"The samples cannot be stacked into a batch: {first_line(error)[:120].rstrip('.')}. "
            "Return tensors of one shape, or add +dataset.collate= with pad, list or a function of yours. "
            "+dataset.ignore= leaves out a member that is no input."
        ) from error


def _by_member(samples: list[Any], combine: Callable[[Key, list[Any]], Any]) -> Any:
    first, each = samples[0], list(map(members, samples))
    if odd := next((own.keys() ^ each[0].keys() for own in each if own.keys() != each[0].keys()), None):
        raise RequestError(
            f"Only some of the dataset's samples have the member {odd.pop()!r}. Make them alike, "
            "or add +dataset.collate= with a function of yours."
        )
    columns = {key: combine(key, [own[key] for own in each]) for key in each[0]}
    if isinstance(first, Mapping):
        return columns
    return type(first)(*columns.values()) if hasattr(first, "_fields") else tuple(columns.values())


def _pad(values: list[Any], is_target: bool) -> Any:
    if not getattr(values[0], "ndim", 0):
        return default_collate(values)
    tensors = list(map(torch.as_tensor, values))
    holds_labels = is_target and tensors[0].dtype == torch.int64
    return pad_sequence(tensors, batch_first=True, padding_value=_IGNORED if holds_labels else 0)
