"""Batches that are prepared already, behind the interface that evaluation reads."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from runner.data.loaders.loaders import Loader
from runner.data.loaders.sampler import Sampler
from runner.devices.base import Batch


class PreparedLoader(Loader):
    """`read` yields the number of samples in each batch, and what the task splits."""

    has_fixed_shapes = False

    def __init__(self, samples: int, batch: int, read: Callable[[], Iterator[tuple[int, Any]]]) -> None:
        self.sampler, self._read = Sampler(samples, samples, batch), read

    def batches(self, epoch: int) -> Iterator[Batch]:
        return ((torch.arange(samples), batch) for samples, batch in self._read())

    def prepare(self, batch: Batch, layout: torch.memory_format) -> Any:
        made = batch[1]
        if isinstance(made, tuple) and isinstance(made[0], Tensor) and made[0].ndim == 4:
            return made[0].contiguous(memory_format=layout), *made[1:]
        return made
