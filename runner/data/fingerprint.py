"""A checksum of the data. A trial that resumed on other data could validate on what it has learned."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from runner.data.sources.labelled import probes


def of_splits(splits: Mapping[str, Any], classes: list[str], reads_files: bool) -> int:
    """Covers each part's labels and, since files can be renamed or replaced, a few of their samples."""
    tensors = [split.labels for split in splits.values()]
    if reads_files:
        samples = [split.sample(row) for split in splits.values() for row in probes(len(split))]
        # Earlier releases cached whole numbers as floats, and their trials must still resume.
        tensors += [sample if sample.dtype == torch.uint8 else sample.float() for sample in samples]
    return of_tensors(tensors, classes)


def of_tensors(tensors: Iterable[Tensor], classes: list[str]) -> int:
    checksum = zlib.crc32(ascii(classes).encode())
    for tensor in tensors:
        checksum = zlib.crc32(tensor.contiguous().numpy().data, checksum + len(tensor))
    return checksum
