"""Labelled images or arrays, held in memory or, if it is too large, on disk."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from runner.data.sources.cache import Samples
from runner.data.sources.overlap import hash_rows


@dataclass(frozen=True)
class Split:
    # (samples, channels, height, width), from 0 to 255: uint8, or float32 for images of more than 8 bits.
    # Samples that are not images, such as a table's rows, have any shape and are ready for the model.
    pixels: Tensor
    # Class numbers as int64, or a row of floats for each sample.
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.pixels.shape[1:])

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes + self.labels.nbytes

    def hashes(self) -> np.ndarray:
        return hash_rows(self.pixels.numpy(force=True))

    def take(self, index: Tensor) -> Tensor:
        return self.pixels.index_select(0, index)

    def sample(self, index: int) -> Tensor:
        return self.pixels[index]

    def part(self, start: int, stop: int | None = None) -> "Split":
        if start == 0 and (stop is None or stop >= len(self)):
            return self
        # A slice would keep the whole tensor in memory.
        return Split(self.pixels[start:stop].clone(), self.labels[start:stop].clone())


@dataclass(frozen=True)
class DiskSplit:
    """Some rows of the decoded cache, read when they are asked for."""

    samples: Samples
    rows: np.ndarray
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.sample(index), self.labels[index]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.samples.shape

    @property
    def nbytes(self) -> int:
        return int(len(self) * self.samples.row_bytes + self.labels.nbytes)

    def take(self, index: Tensor) -> Tensor:
        return torch.from_numpy(self.samples.read(self.rows[index.numpy()]))

    def sample(self, index: int) -> Tensor:
        return torch.from_numpy(self.samples.read([self.rows[index]])[0])

    def in_memory(self) -> Split:
        return Split(torch.from_numpy(self.samples.read(self.rows)), self.labels)


@dataclass(frozen=True)
class ImageData:
    train: Split
    val: Split
    classes: list[str]
    # False for synthetic data, whose accuracy means nothing.
    real: bool = True
