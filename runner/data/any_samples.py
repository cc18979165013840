"""A user's Datasets whose samples may be anything, because they go to a collate function as they are."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

from runner.data.custom import OVERLAP_ADVICE, by_part, split_pooled
from runner.data.dataset_hashes import as_bytes, hash_dataset
from runner.data.loaders.collating_loader import CollatingLoader
from runner.data.loaders.collation import Collate, as_array, members
from runner.data.loaders.loaders import Loader, LoaderOptions
from runner.data.loaders.model_inputs import model_facts
from runner.data.loaders.sampler import Sampler
from runner.data.loaders.samples import seed_generators
from runner.data.loaders.stream_loader import Stream, StreamLoader
from runner.data.sources.labelled import probes
from runner.data.sources.overlap import warn_of_overlap
from runner.records.sample_format import TARGET_NAMES
from runner.spec.components import DatasetSpec


@dataclass(frozen=True)
class Collated:
    """One part's samples, and how they become batches."""

    samples: Subset[Any]
    collate: Collate
    # Known only if a built-in task reads the targets.
    labels: Tensor | None = None
    # With a stream, `samples` are only its first, and training takes `steps` steps unless it has a length.
    stream: Stream | None = None
    steps: int = 0

    def count(self, step_samples: int) -> int:
        """The samples of an epoch."""
        return (self.stream.length or self.steps * step_samples) if self.stream else len(self.samples)

    def loader(self, sampler: Sampler, options: LoaderOptions) -> Loader:
        if self.stream:
            return StreamLoader(self.stream, sampler, self.collate, options.workers)
        return CollatingLoader(self.samples, sampler, self.collate, options)


def split_datasets(made: Any, spec: DatasetSpec) -> dict[str, Subset[Any]]:
    datasets = by_part(made, spec)
    chosen = split_pooled(datasets, np.zeros(sum(map(len, datasets.values()))), [], spec)
    splits = {part: Subset(datasets[source], rows.tolist()) for part, (source, rows, _) in chosen.items()}
    warn_of_overlap(
        {part: hash_dataset(split, None, as_bytes) for part, split in splits.items()}, OVERLAP_ADVICE
    )
    return splits


def describe_inputs(split: Subset[Any]) -> tuple[tuple[int, ...], dict[str, Any]]:
    """The shape of the samples' first arrays if they all have one, and what a model is told of them."""
    arrays = [_first_array(split[row]) for row in probes(len(split))]
    shapes = {() if array is None else tuple(array.shape) for array in arrays}
    longest = max(shapes)
    if len(shapes) == 1 and longest:
        return longest, model_facts(longest, 0)
    are_sequences = len(longest) == 2 and all(shape[1:] == longest[1:] for shape in shapes)
    return (), {"input_shape": longest} if are_sequences else {}


def _first_array(sample: Any) -> Tensor | np.ndarray | None:
    inputs = [value for key, value in members(sample).items() if key not in TARGET_NAMES]
    return _first_array(inputs[0]) if inputs else as_array(sample)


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
