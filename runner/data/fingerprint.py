"""A checksum of the data. A trial that resumed on other data could validate on what it has learned."""

import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runner.data.sources.labelled import probes

_BLOCKS, _BLOCK_BYTES = 64, 1_000_000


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


def of_file(path: Path | None) -> str:
    """Covers all of a small file, or evenly spaced blocks of a large one. Empty unless it is a file."""
    if not (path and os.access(path, os.R_OK) and path.is_file()):
        return ""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        checksum = zlib.crc32(str(size).encode())
        for start in range(0, size, max(_BLOCK_BYTES, -(-size // _BLOCKS))):
            file.seek(start)
            checksum = zlib.crc32(file.read(_BLOCK_BYTES), checksum)
    return f"{checksum:08x}"
