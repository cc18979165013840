"""The targets of other labelled data, in the class numbers and the scale that the trial learned."""

import unicodedata
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from runner.common.text import some_of
from runner.data.sources.targets import Columns, Place, as_names, read_targets, split_labels
from runner.errors import RequestError
from runner.records.targets import TargetInfo


def encode_targets(columns: Columns, info: TargetInfo, place: Place) -> Tensor:
    if info.kind == "masks":
        raise RequestError("The trial segments images, so it needs their masks. Use dataset=masks.")
    if info.kind == "classes" and len(columns) == 1:
        return class_numbers(as_names(*columns.values()), info, place)
    if info.kind == "labels" and len(columns) == 1 < len(info.names):
        listed = split_labels(*columns.values())
        rows = np.repeat(np.arange(len(listed)), list(map(len, listed)))
        numbers = class_numbers(
            [label for labels in listed for label in labels], info, lambda n: place(rows[n])
        )
        marks = torch.zeros(len(listed), len(info.names))
        marks[torch.from_numpy(rows), numbers] = 1
        return marks
    if len(columns) != len(info.names):
        raise RequestError(
            f"The data has {len(columns)} targets, and the trial learned {some_of(info.names)}. Give those."
        )
    if set(columns) == set(info.names):
        columns = {name: columns[name] for name in info.names}
    values = read_targets(
        columns, "numbers" if info.kind == "numbers" or len(columns) == 1 else "labels", place
    )[0]
    if info.kind == "classes":
        if (odd := np.flatnonzero(values.sum(1) != 1)).size:
            raise RequestError(f"{place(odd[0])} is not marked as exactly one class. Correct it.")
        return torch.from_numpy(values.argmax(1))
    if info.mean and info.std:
        values = (values - np.array(info.mean)) / np.array(info.std)
    return torch.from_numpy(values.astype(np.float32))


def class_numbers(names: Sequence[str], info: TargetInfo, place: Place) -> Tensor:
    known = {unicodedata.normalize("NFC", name): number for number, name in enumerate(info.names)}
    numbers = torch.tensor([known.get(unicodedata.normalize("NFC", name), -1) for name in names]).long()
    if unknown := (numbers < 0).nonzero().flatten().tolist():
        raise RequestError(
            f"{place(unknown[0])} has the class '{names[unknown[0]][:60]}', which the trial did not learn. "
            f"It knows {some_of(info.names, 12)}. Correct the label, or take such samples out."
        )
    return numbers


def named(labels: np.ndarray, own_names: Sequence[str], info: TargetInfo) -> np.ndarray:
    """A class number stands for one of the data's own names or, if it has none, for one of the trial's."""
    names = own_names or ([] if any(name.lstrip("-").isdecimal() for name in info.names) else info.names)
    by_number = {str(number): name for number, name in enumerate(names)}
    return np.array([by_number.get(name, name) for name in as_names(labels)])


def resized_mask(classes: np.ndarray, input_shape: tuple[int, ...]) -> Tensor:
    planes = torch.tensor(classes, dtype=torch.float32)[None, None]
    return functional.interpolate(planes, input_shape[1:], mode="nearest-exact")[0, 0].long()
