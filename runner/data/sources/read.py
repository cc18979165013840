"""Reading the user's data files as the settings ask, first in the parent and then in each trial."""

import os
import pkgutil
from dataclasses import dataclass, replace

import numpy as np

from runner.common import targets
from runner.data.sources.bit_depth import warn_of_low_contrast
from runner.data.sources.cache import Cache
from runner.data.sources.labelled import Labelled, Parts, has_unlabelled_test_set, probes, split_rows
from runner.data.sources.overlap import warn_of_overlap
from runner.data.sources.targets import standardise
from runner.data.sources.texts.labelled_texts import LabelledTexts
from runner.errors import RequestError
from runner.records.table_encoding import TableEncoding
from runner.records.targets import TargetInfo
from runner.spec.components import DatasetSpec
from runner.spec.task_traits import Wanted


@dataclass(frozen=True)
class Features:
    """What a source returns if it splits the data itself, to fit its encoding on the training set."""

    # By part: what the model gets, what it learns, and each sample's row in the file.
    inputs: Parts
    labels: Parts
    rows: Parts
    target_info: TargetInfo
    table_encoding: TableEncoding | None = None


def read_own_files(
    dataset: DatasetSpec, cache: Cache, wanted: Wanted = "auto"
) -> Labelled | Features | LabelledTexts:
    """The source's function gets its YAML's keys, and those of `offered` below that it names."""
    reader = pkgutil.resolve_name(dataset.target)
    targets.check_arguments(dataset.target, reader, dataset.arguments)
    if dataset.path and not os.access(dataset.path, os.R_OK):
        raise RequestError(f"Cannot read {dataset.path}. Make it readable, or correct dataset.path.")
    offered = {
        "path": dataset.path,
        "cache": cache,
        "size": dataset.resize or dataset.size,
        "wanted": wanted,
        "dataset": dataset,
    }
    named = {name: value for name, value in offered.items() if name in targets.parameters(reader)}
    data: Labelled | Features | LabelledTexts = reader(**named, **dataset.arguments)
    return _split(data, dataset) if isinstance(data, Labelled) else data


def _split(data: Labelled, dataset: DatasetSpec) -> Labelled:
    if has_unlabelled_test_set(data.parts, data.labels, data.classes):
        data = _without_test_set(data)
    parts = split_rows(data.parts, data.labels, data.classes, dataset, data.splitter)

    samples = data.samples
    hashes = samples.hashes()
    warn_of_overlap({part: hashes[rows] for part, rows in parts.items()})
    if samples.are_pixels and samples.dtype != np.uint8 and not dataset.std:
        warn_of_low_contrast(samples.read(parts["train"][probes(len(parts["train"]))]))
    labels, target_info = standardise(data.labels, data.target_info, parts["train"])
    return replace(data, labels=labels, target_info=target_info, parts=parts)


def _without_test_set(data: Labelled) -> Labelled:
    """The test set's placeholder labels go too, or the model would get an output for each."""
    parts = {part: rows for part, rows in data.parts.items() if part != "test"}
    kept = np.unique(data.labels[np.concatenate(list(parts.values()))])
    target_info = data.target_info.model_copy(update={"names": [data.classes[n] for n in kept]})
    return replace(data, labels=np.searchsorted(kept, data.labels), target_info=target_info, parts=parts)
