"""Batches from a user's Dataset. Each sample draws from generators seeded for it and its epoch alone."""

import multiprocessing
import os
import pickle
import traceback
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
from runner.data.loaders.loaders import Batch, HostLoader, LoaderOptions
from runner.data.loaders.sampler import INDEX, Sampler
from runner.data.loaders.samples import keeping_generators, seed_generators
from runner.data.loaders.transforms import BatchTransform, SampleTransform
from runner.devices import Device
from runner.errors import RequestError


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


class _Batches(Dataset[Any]):
    def __init__(self, split: CustomSplit | DiskSplit, form: SampleLayout, transforms: bool) -> None:
        self._split, self._form, self._transforms = split, form, transforms

    def __getitem__(self, rows: np.ndarray) -> Batch | Exception:
        try:
            with keeping_generators():
                inputs, labels = zip(*map(self._sample, rows.tolist()), strict=True)
        except Exception as error:
            # Raised in a worker, it would arrive as one text with the loader's frames in it.
            own = own_traceback(error)
            if get_worker_info() is None or not (own or isinstance(error, RequestError)):
                raise
            traceback.print_exc()
            return OwnCodeError(own) if own else error
        return torch.stack(inputs), torch.tensor(labels), torch.from_numpy(rows[:, :-1].copy())

    def _sample(self, row: list[int]) -> tuple[Tensor, int]:
        form, number = self._form, self._split.rows[row[INDEX]]
        seed_generators(row.pop())
        given, label = self._split[row[INDEX]]
        inputs = form.convert(given)
        if (inputs.shape, inputs.dtype) != (form.shape, form.dtype):
            raise RequestError(
                f"The dataset's sample {number} is {inputs.dtype} {tuple(inputs.shape)}, where "
                f"others are {form.dtype} {form.shape}. Make them alike; for images, set dataset.size."
            )
        if not 0 <= label < form.classes:
            raise RequestError(
                f"The dataset's sample {number} has a label outside its {form.classes} "
                "classes. Set dataset.num_classes."
            )
        return form.transform(inputs, row) if form.transform and self._transforms else inputs, int(label)


class DatasetLoader(HostLoader):
    def __init__(
        self,
        split: CustomSplit | DiskSplit,
        sampler: Sampler,
        form: SampleLayout,
        device: Device,
        loading: LoaderOptions,
        batched_transforms: bool,
    ) -> None:
        batches = _Batches(split, form, not batched_transforms)
        super().__init__(batches, _SeededSampler(**vars(sampler)), True, loading)
        batched = form.transform if batched_transforms else None
        self._transform = batched and BatchTransform(batched, device)

    def batches(self, epoch: int) -> Iterator[Batch]:
        self._rows.epoch = epoch
        for batch in self._loader:
            if isinstance(batch, Exception):
                raise batch
            yield tuple(batch)

    def prepare(self, batch: Batch, layout: torch.memory_format) -> tuple[Tensor, Tensor]:
        inputs, labels, rows = batch
        if self._transform:
            # The transform may overwrite floats, and a closure prepares the same batch again.
            return self._transform(
                inputs.clone() if inputs.is_floating_point() else inputs, rows, layout
            ), labels
        return inputs.contiguous(memory_format=layout), labels


def why_no_workers(splits: list[CustomSplit | DiskSplit]) -> str | None:
    """Workers that are not forked, as on macOS, get the dataset as a pickle."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if method != "fork":
        try:
            with Path(os.devnull).open("wb") as nowhere:
                pickle.dump([split for split in splits if isinstance(split, CustomSplit)], nowhere)
        except Exception as error:
            return first_line(error)
    return None
