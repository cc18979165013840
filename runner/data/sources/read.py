"""Reading the user's data files as the settings ask, first in the parent and then in each trial."""

import os
import pkgutil
from dataclasses import replace

import numpy as np

from runner.common import targets
from runner.data.sources.bit_depth import warn_of_low_contrast
from runner.data.sources.cache import Cache
from runner.data.sources.labelled import Labelled, has_unlabelled_test_set, probes, split_rows
from runner.data.sources.overlap import warn_of_overlap
from runner.errors import RequestError
from runner.spec.components import DatasetSpec


def read_own_files(dataset: DatasetSpec, cache: Cache) -> Labelled:
    reader = pkgutil.resolve_name(dataset.target)
    targets.check_arguments(dataset.target, reader, dataset.arguments)
    assert dataset.path is not None
    if not os.access(dataset.path, os.R_OK):
        raise RequestError(f"Cannot read {dataset.path}. Make it readable, or correct dataset.path.")
    data: Labelled = reader(dataset.path, cache, size=dataset.resize or dataset.size, **dataset.arguments)
    if has_unlabelled_test_set(data.parts, data.labels, data.classes):
        data = _without_test_set(data)
    parts = split_rows(data.parts, data.labels, data.classes, dataset)

    samples = data.samples
    hashes = samples.hashes()
    warn_of_overlap({part: hashes[rows] for part, rows in parts.items()})
    if samples.are_pixels and samples.dtype != np.uint8 and not dataset.std:
        warn_of_low_contrast(samples.read(parts["train"][probes(len(parts["train"]))]))
    return replace(data, parts=parts)


def _without_test_set(data: Labelled) -> Labelled:
    """The test set's placeholder labels go too, or the model would get an output for each."""
    parts = {part: rows for part, rows in data.parts.items() if part != "test"}
    kept = np.unique(data.labels[np.concatenate(list(parts.values()))])
    return Labelled(data.samples, np.searchsorted(kept, data.labels), [data.classes[n] for n in kept], parts)
