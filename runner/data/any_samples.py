"""Splitting a user's Datasets whose samples may be anything, because the task knows how to read them."""

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

from runner.data.custom import OVERLAP_ADVICE, by_part, split_pooled
from runner.data.dataset_hashes import as_bytes, hash_dataset
from runner.data.loaders.samples import seed_generators
from runner.data.sources.labelled import probes
from runner.data.sources.overlap import warn_of_overlap
from runner.spec.components import DatasetSpec


def split_datasets(made: Any, spec: DatasetSpec) -> dict[str, Subset[Any]]:
    datasets = by_part(made, spec)
    chosen = split_pooled(datasets, np.zeros(sum(map(len, datasets.values()))), [], spec)
    splits = {part: Subset(datasets[source], rows.tolist()) for part, (source, rows, _) in chosen.items()}
    warn_of_overlap(
        {part: hash_dataset(split, None, as_bytes) for part, split in splits.items()}, OVERLAP_ADVICE
    )
    return splits


def input_shape(split: Subset[Any]) -> tuple[int, ...]:
    """The shape of the samples, or of their first members, if those are arrays that all have one shape."""
    samples = (split[row] for row in probes(len(split)))
    firsts = [sample[0] if isinstance(sample, tuple | list) else sample for sample in samples]
    shapes = {tuple(first.shape) if isinstance(first, Tensor | np.ndarray) else () for first in firsts}
    return shapes.pop() if len(shapes) == 1 else ()


def fingerprint(splits: Iterable[Subset[Any]]) -> int:
    """Covers each part's rows, and a few samples if the dataset gives the same ones each time."""

    def read(split: Subset[Any]) -> bytes:
        seed_generators(0)
        return b"".join(as_bytes(split[row]).tobytes() for row in probes(len(split)))

    checksum = 0
    for split in splits:
        content = read(split)
        checksum = zlib.crc32(
            np.array(split.indices).tobytes() + content * (content == read(split)), checksum
        )
    return checksum
