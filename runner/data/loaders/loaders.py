"""Ways to get batches to the model: from the device, streamed from the host, or sample by sample."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from runner.data.images import DiskSplit, Split
from runner.data.loaders.sampler import INDEX, Sampler
from runner.data.loaders.transforms import BatchTransform, SampleTransform
from runner.devices import Device
from runner.devices.base import Batch

_PREFETCH_PER_WORKER = 2


class Count(NamedTuple):
    samples: int
    # Never padding. It is 0 unless the samples vary in their number of tokens.
    tokens: int = 0


class Loader(ABC):
    sampler: Sampler
    resident_bytes = 0
    # How many batches a loader may have ready before they are asked for.
    prefetched = 0
    # Whether batches of as many samples always have the same shapes.
    has_fixed_shapes = True
    # Whether the data has no length, so that the sampler counts the samples of the whole training.
    is_endless = False
    # The widest floats that a batch holds. Losses are summed in this type.
    float_type = torch.float32

    @abstractmethod
    def batches(self, epoch: int) -> Iterator[Batch]:
        """The host's part of the work."""

    @abstractmethod
    def prepare(self, batch: Batch, layout: torch.memory_format) -> Any:
        """The device's part: from a batch on the device to what the task splits. A CUDA graph can hold it."""

    @property
    def samples(self) -> int:
        """More than the sampler counts, if several are packed into each of its rows."""
        return self.sampler.samples

    def count(self, step: int) -> Count:
        """What all processes together train on in that step of the epoch that has begun."""
        sampler = self.sampler
        group = sampler.batch * sampler.accumulation
        return Count(min(group, sampler.used - step * group))

    def head(self, batch: Batch, samples: int) -> Batch:
        """The batch's first few samples."""
        return tuple(tensor[:samples] for tensor in batch)


class LoaderStage(Loader):
    """Does something more to what another loader has prepared."""

    def __init__(self, inner: Loader) -> None:
        self.inner, self.sampler = inner, inner.sampler
        self.resident_bytes, self.prefetched = inner.resident_bytes, inner.prefetched

    def batches(self, epoch: int) -> Iterator[Batch]:
        return self.inner.batches(epoch)


class MaskLoader(LoaderStage):
    """Takes the masks, which came as the images' last channel, as the targets."""

    def prepare(self, batch: Batch, layout: torch.memory_format) -> tuple[Tensor, Tensor]:
        both, _ = self.inner.prepare(batch, layout)
        return both[:, :-1].clone(memory_format=layout), both[:, -1].long().contiguous()


class ResidentLoader(Loader):
    """The data lies on the device, images as bytes, and a batch is only the rows that pick from it."""

    def __init__(
        self, split: Split, sampler: Sampler, transform: SampleTransform | None, device: Device
    ) -> None:
        self.sampler = sampler
        self.resident_bytes = split.nbytes
        self._device = device
        self._inputs, self._labels = device.hold(split.pixels), device.hold(split.labels)
        self._has_classes = split.labels.ndim == 1
        self._transform = transform and BatchTransform(transform, device)
        self._rows = lru_cache(maxsize=1)(sampler.rows)

    def batches(self, epoch: int) -> Iterator[Batch]:
        rows = self._rows(epoch).to(self._device.torch).T
        if self._has_classes:  # As a last column, they save a kernel in every step.
            rows = torch.cat([rows, self._labels.index_select(0, rows[INDEX])[None]])
        rows = rows.contiguous().T  # Columns stay contiguous.
        for start in range(0, len(rows), self.sampler.batch):
            if self.sampler.shuffle is True and start + self.sampler.batch >= len(rows):
                self._rows(epoch + 1)  # Shuffle now, while the device has work queued.
            yield (rows[start : start + self.sampler.batch],)

    def prepare(self, batch: Batch, layout: torch.memory_format) -> tuple[Tensor, Tensor]:
        (rows,) = batch
        inputs = self._inputs.index_select(0, rows[:, INDEX])
        if self._has_classes:
            rows, labels = rows[:, :-1], rows[:, -1]
        else:
            labels = self._labels.index_select(0, rows[:, INDEX])
        return self._transform(inputs, rows, layout) if self._transform else inputs, labels


class SlicingLoader(Loader):
    """Cuts batches from tensors in the host's memory. Workers would only add the cost of sending them."""

    def __init__(self, split: Split, sampler: Sampler) -> None:
        self.sampler, self._split = sampler, split

    def batches(self, epoch: int) -> Iterator[Batch]:
        for index in self.sampler.rows(epoch)[:, INDEX].split(self.sampler.batch):
            yield self._split.take(index), self._split.labels[index]

    def prepare(self, batch: Batch, layout: torch.memory_format) -> tuple[Tensor, Tensor]:
        inputs, labels = batch
        return inputs, labels


@dataclass(frozen=True)
class LoaderOptions:
    workers: int
    persistent: bool
    pinned: bool


class _Rows(torch.utils.data.Sampler[Any]):
    """Hands a loader the rows of the current epoch: one at a time, or a batch of them."""

    def __init__(self, sampler: Sampler, batched: bool) -> None:
        self.epoch = 0
        self._sampler, self._batched = sampler, batched

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that nothing is drawn until it is read: a loader with workers makes two.
        rows, batch = self._sampler.rows(self.epoch).numpy(), self._sampler.batch
        if self._batched:
            yield from (rows[start : start + batch] for start in range(0, len(rows), batch))
        else:
            yield from (row.tolist() for row in rows)


class HostLoader(Loader):
    def __init__(self, data: Dataset[Any], sampler: Sampler, batched: bool, options: LoaderOptions) -> None:
        self.sampler = sampler
        self.prefetched = options.workers * _PREFETCH_PER_WORKER
        self._rows = _Rows(sampler, batched)
        self._loader = DataLoader(
            data,
            batch_size=None if batched else sampler.batch,
            sampler=self._rows,
            num_workers=options.workers,
            prefetch_factor=_PREFETCH_PER_WORKER if options.workers else None,
            persistent_workers=options.persistent,
            pin_memory=options.pinned,
            # Its own generator: a draw from the global one would change dropout on the CPU.
            generator=torch.Generator(),
        )

    def batches(self, epoch: int) -> Iterator[Batch]:
        self._rows.epoch = epoch
        for batch in self._loader:
            yield tuple(batch)


class _RawBatches(Dataset[Batch]):
    def __init__(self, split: Split | DiskSplit) -> None:
        self._split = split

    def __getitem__(self, rows: Any) -> Batch:
        rows = torch.from_numpy(rows)
        index = rows[:, INDEX]
        return self._split.take(index), self._split.labels[index], rows


class StreamingLoader(HostLoader):
    """Workers gather batches as bytes, a quarter the size of floats; the device does the rest."""

    def __init__(
        self,
        split: Split | DiskSplit,
        sampler: Sampler,
        transform: SampleTransform,
        device: Device,
        options: LoaderOptions,
    ) -> None:
        super().__init__(_RawBatches(split), sampler, True, options)
        self._transform = BatchTransform(transform, device)

    def prepare(self, batch: Batch, layout: torch.memory_format) -> tuple[Tensor, Tensor]:
        pixels, labels, rows = batch
        # The transform may overwrite floats, and a closure prepares the same batch again.
        return self._transform(pixels.clone() if pixels.is_floating_point() else pixels, rows, layout), labels


class _Samples(Dataset[Batch]):
    def __init__(self, split: Split | DiskSplit, transform: SampleTransform) -> None:
        self._split, self._transform = split, transform

    def __getitem__(self, row: Any) -> Batch:
        return self._transform(self._split.sample(row[INDEX]), row), self._split.labels[row[INDEX]]


class PlainLoader(HostLoader):
    """The textbook DataLoader: each sample is transformed on the CPU, then they are stacked."""

    def __init__(
        self, split: Split | DiskSplit, sampler: Sampler, transform: SampleTransform, options: LoaderOptions
    ) -> None:
        super().__init__(_Samples(split, transform), sampler, False, options)

    def prepare(self, batch: Batch, layout: torch.memory_format) -> tuple[Tensor, Tensor]:
        inputs, labels = batch
        return inputs.contiguous(memory_format=layout), labels
