"""Splitting a user's Datasets whose samples may be anything, because the task knows how to read them."""

from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

from runner.data.custom import OVERLAP_ADVICE, by_part
from runner.data.dataset_hashes import hash_input
from runner.data.sources.labelled import probes, split_rows
from runner.data.sources.overlap import UNKNOWN, warn_of_overlap
from runner.devices.torch_private import tree_leaves
from runner.spec.components import DatasetSpec

# Every trial repeats the check for shared samples, so it reads only this many of each part.
_MAX_HASHED = 2_000


def split_datasets(made: Any, spec: DatasetSpec) -> dict[str, Subset[Any]]:
    datasets = by_part(made, spec)
    ends = np.cumsum([len(dataset) for dataset in datasets.values()])
    rows = dict(zip(datasets, np.split(np.arange(ends[-1]), ends), strict=False))
    splits = {}
    # With all samples in one class, the stratified split is a plain random one.
    for part, chosen in split_rows(rows, np.zeros(ends[-1], np.int64), [""], spec).items():
        source = next(name for name, own in rows.items() if own[0] <= chosen[0] <= own[-1])
        splits[part] = Subset(datasets[source], (chosen - rows[source][0]).tolist())
    warn_of_overlap({part: _hashes(split) for part, split in splits.items()}, OVERLAP_ADVICE)
    return splits


def input_shape(split: Subset[Any]) -> tuple[int, ...]:
    """The shape of the samples, or of their first members, if those are arrays that all have one shape."""
    samples = (split[row] for row in probes(len(split)))
    firsts = [sample[0] if isinstance(sample, tuple | list) else sample for sample in samples]
    shapes = {tuple(first.shape) if isinstance(first, Tensor | np.ndarray) else () for first in firsts}
    return shapes.pop() if len(shapes) == 1 else ()


def _hashes(split: Subset[Any]) -> np.ndarray:
    hashes = np.full(len(split), UNKNOWN, np.uint64)
    with suppress(Exception):  # A sample that cannot be read is reported when training reaches it.
        for row in range(min(len(split), _MAX_HASHED)):
            leaves = [hash(x) if isinstance(x, str) else hash_input(x) for x in tree_leaves(split[row])]
            hashes[row] = UNKNOWN if UNKNOWN in leaves else hash(tuple(leaves)) % 2**64
    return hashes
