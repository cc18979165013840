"""Telling, from a few samples and the settings, where a Dataset has its inputs and its target."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from runner.common.text import some_of
from runner.data.factory import Reading
from runner.data.loaders.collation import Collate, as_array, members
from runner.errors import RequestError
from runner.records.sample_format import LENGTHS, TARGET_NAMES, Key, SampleFormat

# Each member's values in a few samples.
Columns = dict[Key, list[Any]]


def of_samples(samples: list[Any], reading: Reading, may_pad: bool) -> SampleFormat:
    """With `may_pad`, inputs of different lengths are padded unasked, if each has a plain target."""
    each = list(map(members, samples))
    columns = {key: [own[key] for own in each if key in own] for key in each[0]}
    lengths = [_lengths(column) for column in columns.values()]
    counts = [key for key, column in columns.items() if (values := _singles(column)) and values in lengths]
    format = _choose_members(columns, reading, no_targets=counts)
    firsts: dict[Key | None, Any] = {key: column[0] for key, column in columns.items()} or {None: samples[0]}
    format.floats = [
        key for key, first in firsts.items() if "float" in str(getattr(as_array(first), "dtype", ""))
    ]
    ragged = [key for key in format.inputs if _is_ragged(columns[key])]

    if isinstance(reading.collate, str):
        format.collate = reading.collate
    elif any("boxes" in members(column[0]) for column in columns.values()):
        format.collate = "list"
    elif may_pad and ragged and has_plain_targets([format.split(sample)[1] for sample in samples]):
        format.collate = "pad"

    if format.collate == "pad" and not counts and LENGTHS not in columns:
        sequences = ragged or [key for key in format.inputs if _lengths(columns[key])][:1]
        if not columns:
            format.sequence = 0
        elif len({tuple(_lengths(columns[key])) for key in sequences}) == 1:
            format.sequence = sequences[0]
    return format


def of_batches(samples: list[Any], reading: Reading, collate: Collate) -> SampleFormat:
    """The user's function may add members, move them, and sort the samples."""
    given = members(collate(list(samples)))
    columns = {key: list(value) if _has_rows(value, len(samples)) else [None] for key, value in given.items()}
    labels = _singles([sample[1] for sample in samples]) if list(members(samples[0])) == [0, 1] else []

    def holds_labels(key: Key) -> bool:
        return sorted(map(str, _singles(columns[key]))) == sorted(map(str, labels))

    matching = list(filter(holds_labels, columns)) if labels else []
    format = _choose_members(columns, reading, sure=matching[0] if len(matching) == 1 else None)
    format.collate = "own"
    format.per_sample = [
        key for key, value in given.items() if type(value) in (tuple, list) and len(value) == len(samples)
    ]
    return format


def has_plain_targets(targets: list[Any]) -> bool:
    """Whether they are names, numbers, or rows of as many numbers each, which built-in tasks learn."""
    arrays = list(map(as_array, targets))
    shapes = {None if array is None or array.ndim > 1 else array.shape for array in arrays}
    return bool(_singles(targets)) or (len(shapes) == 1 and None not in shapes)


def are_convertible(inputs: list[Any]) -> bool:
    """Whether each input is one image or array, which the loaders of labelled samples convert."""
    first = inputs[0]
    if isinstance(first, tuple):
        return as_array(list(first)) is not None
    is_frames = (
        isinstance(first, list) and len({getattr(each, "shape", None) for each in first} - {None}) == 1
    )
    return is_frames or isinstance(first, Image.Image) or as_array(first) is not None


def note_target_type(format: SampleFormat, target: Any) -> None:
    array = as_array(target)
    tensor = torch.as_tensor(0 if array is None else array)
    format.target_shape = tuple(tensor.shape)
    format.target_dtype = (
        "float32" if tensor.is_floating_point() else str(tensor.dtype).removeprefix("torch.")
    )


def describe(format: SampleFormat) -> str:
    """As in "has the members 'x', 'y'"."""
    keys = [*format.inputs, *([] if format.target is None else [format.target])]
    return f"has the members {some_of(list(map(repr, keys)))}" if len(keys) > 1 else "has a single member"


def _choose_members(
    columns: Columns, reading: Reading, no_targets: list[Key] | None = None, sure: Key | None = None
) -> SampleFormat:
    ignored = [_find(key, "ignore", columns) for key in reading.ignore]
    kept = [key for key in columns if key not in ignored]
    if reading.target is not None:
        target: Key | None = _find(reading.target, "target", columns)
    elif sure in kept:
        target = sure
    elif any(isinstance(key, str) for key in kept):
        named = [key for key in kept if str(key).lower() in TARGET_NAMES]
        target = named[0] if len(named) == 1 else None
    else:
        possible = kept[1:] if len(kept) == 2 else [key for key in kept[1:] if key not in (no_targets or ())]
        # In (x, label, index) and (x, weight, label) alike, either number could be the target.
        is_clear = possible and not any(_singles(columns[key]) for key in possible[:-1])
        target = possible[-1] if is_clear else None
    inputs = [key for key in kept if key != target]
    if columns and not inputs:
        raise RequestError("The dataset's samples have a target, but no input. Check dataset.ignore.")
    return SampleFormat(inputs=inputs, target=target)


def _find(key: Key, setting: str, columns: Mapping[Key, Any]) -> Key:
    found = key + len(columns) if isinstance(key, int) and key < 0 else key
    if found not in columns:
        raise RequestError(
            f"dataset.{setting} names {key!r}, but the members of the dataset's samples are "
            f"{some_of(list(map(repr, columns))) or 'neither named nor numbered'}."
        )
    return found


def _singles(column: list[Any]) -> list[Any]:
    """The values, if each is one name or one number."""
    arrays = [np.asarray(value) if isinstance(value, str) else as_array(value) for value in column]
    are_single = all(array is not None and array.shape in ((), (1,)) for array in arrays)
    return [array.item() for array in arrays if array is not None] if are_single else []


def _lengths(column: list[Any]) -> list[int]:
    arrays = list(map(as_array, column))
    return [len(array) for array in arrays if array is not None and array.ndim]


def _is_ragged(column: list[Any]) -> bool:
    """Whether they are sequences of different lengths. Images of different sizes are not."""
    arrays = [array for array in map(as_array, column) if array is not None]
    are_images = any(array.ndim in (2, 3) and "uint" in str(array.dtype) for array in arrays)
    if are_images or any(array.ndim == 3 for array in arrays):
        return False
    return len({array.shape[1:] for array in arrays}) == 1 and len(set(_lengths(column))) > 1


def _has_rows(value: Any, count: int) -> bool:
    is_sequence = type(value) in (tuple, list) or getattr(value, "ndim", 0) > 0
    return is_sequence and len(value) == count
