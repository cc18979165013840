"""Telling whether a resumed trial still has its data, or would validate on samples that it has learned."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from runner.data.custom import probes


def of_splits(splits: Mapping[str, Any], classes: list[str], reads_files: bool) -> int:
    """The labels of each part and, since files can be renamed or replaced, a few of their samples."""
    tensors = [split.labels for split in splits.values()]
    if reads_files:
        tensors += [split.sample(row) for split in splits.values() for row in probes(len(split))]
    return of_tensors(tensors, classes)


def of_tensors(tensors: Iterable[Tensor], classes: list[str]) -> int:
    checksum = zlib.crc32(ascii(classes).encode())
    for tensor in tensors:
        checksum = zlib.crc32(tensor.contiguous().numpy().data, checksum + len(tensor))
    return checksum
