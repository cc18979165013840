"""Batches from a user's Dataset. Each sample draws from generators seeded for it and its epoch alone."""

import multiprocessing
import os
import pickle
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from runner.common.text import first_line
from runner.common.tracebacks import OwnCodeError, own_traceback
from runner.data.custom import CustomSplit
from runner.data.images import DiskSplit
from runner.data.loaders.loaders import HostLoader, LoaderOptions
from runner.data.loaders.sampler import INDEX, Sampler
from runner.data.loaders.samples import keeping_generators, seed_generators
from runner.data.loaders.transforms import BatchTransform, SampleTransform
from runner.data.numeric_targets import NumericSplit
from runner.devices import Device
from runner.devices.base import Batch
from runner.errors import RequestError

LabelledSplit = CustomSplit | NumericSplit | DiskSplit


@dataclass(frozen=True)
class SampleLayout:
    """How samples are converted, and what every one must then be."""

    convert: Callable[[Any], Tensor]
    shape: tuple[int, ...]
    dtype: torch.dtype
    classes: int
    transform: SampleTransform | None


class _SeededSampler(Sampler):
    def rows(self, epoch: int) -> Tensor:
        """With each sample's seed as a last column."""
        rows = super().rows(epoch)
        seeds = np.random.default_rng([self.seed, epoch, 1]).integers(2**32, size=self.samples)
        return torch.cat([rows, torch.from_numpy(seeds)[rows[:, INDEX], None]], dim=1)


class SeededBatches(Dataset[Any], ABC):
    """Is indexed by a batch of the sampler's rows."""

    @abstractmethod
    def read(self, rows: np.ndarray) -> Batch: ...

    def __getitem__(self, rows: np.ndarray) -> Batch | Exception:
        try:
            with keeping_generators():
                return self.read(rows)
        except Exception as error:
            # Raised in a worker, it would arrive as one text with the loader's frames in it.
            own = own_traceback(error)
            if get_worker_info() is None or not (own or isinstance(error, RequestError)):
                raise
            traceback.print_exc()
            return OwnCodeError(own) if own else error


class SeededLoader(HostLoader, ABC):
    def __init__(self, batches: SeededBatches, sampler: Sampler, options: LoaderOptions) -> None:
        super().__init__(batches, _SeededSampler(**vars(sampler)), True, options)

    def batches(self, epoch: int) -> Iterator[Batch]:
        self._rows.epoch = epoch
        yield from map(self._checked, self._loader)

    def _checked(self, batch: Batch | Exception) -> Batch:
        if isinstance(batch, Exception):
            raise batch
        return tuple(batch)


class _LabelledBatches(SeededBatches):
    def __init__(self, split: LabelledSplit, expected: SampleLayout, transforms: bool) -> None:
        self._split, self._expected, self._transforms = split, expected, transforms

    def read(self, rows: np.ndarray) -> Batch:
        inputs, labels = zip(*map(self._sample, rows.tolist()), strict=True)
        return torch.stack(inputs), torch.stack(labels), torch.from_numpy(rows[:, :-1].copy())

    def _sample(self, row: list[int]) -> tuple[Tensor, Tensor]:
        expected, number = self._expected, self._split.rows[row[INDEX]]
        seed_generators(row.pop())
        given, label = self._split[row[INDEX]]
        inputs = expected.convert(given)
        if (inputs.shape, inputs.dtype) != (expected.shape, expected.dtype):
            raise RequestError(
                f"The dataset's sample {number} is {inputs.dtype} {tuple(inputs.shape)}, where "
                f"others are {expected.dtype} {expected.shape}. Make them alike; for images, "
                "set dataset.size, and for sequences, +dataset.collate=pad."
            )
        if isinstance(label, int) and not 0 <= label < expected.classes:
            raise RequestError(
                f"The dataset's sample {number} has a label outside its {expected.classes} "
                "classes. Set dataset.num_classes."
            )
        if expected.transform and self._transforms:
            inputs = expected.transform(inputs, row)
        return inputs, torch.as_tensor(label)


class DatasetLoader(SeededLoader):
    def __init__(
        self,
        split: LabelledSplit,
        sampler: Sampler,
        expected: SampleLayout,
        device: Device,
        options: LoaderOptions,
        batched_transforms: bool,
    ) -> None:
        super().__init__(_LabelledBatches(split, expected, not batched_transforms), sampler, options)
        batched = expected.transform if batched_transforms else None
        self._transform = batched and BatchTransform(batched, device)

    def prepare(self, batch: Batch, layout: torch.memory_format) -> tuple[Tensor, Tensor]:
        inputs, labels, rows = batch
        if self._transform:
            # The transform may overwrite floats, and a closure prepares the same batch again.
            return self._transform(
                inputs.clone() if inputs.is_floating_point() else inputs, rows, layout
            ), labels
        return inputs.contiguous(memory_format=layout), labels


def why_no_workers(sent: list[Any]) -> str | None:
    """Workers that are not forked, as on macOS, get the dataset as a pickle."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if method != "fork":
        try:
            with Path(os.devnull).open("wb") as nowhere:
                pickle.dump(sent, nowhere)
        except Exception as error:
            return first_line(error)
    return None
