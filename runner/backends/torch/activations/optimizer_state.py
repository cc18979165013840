"""The optimizer's state is idle through the passes of a step, and can wait in the file too.

With the activations on disk it is the largest thing left in memory: twice the weights, for Adam.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from runner.backends.torch.activations.saved import View, is_plain
from runner.backends.torch.activations.spill import SMALLEST_BYTES, Spill, Stored
from runner.devices.torch_private import storage_use_count

# Unless asked, only where it adds no more than this share to what a step writes.
_CHEAP_SHARE = 1 / 8
_READ_AHEAD = 4


class RestingState:
    def __init__(self, spill: Spill, asked: bool | None) -> None:
        self.was_spilled = False
        self._spill, self._asked = spill, asked
        self._activation_bytes = 0
        self._optimizer: torch.optim.Optimizer | None = None

    def bytes_per_step(self) -> int:
        return sum(tensor.nbytes for tensor in self._chosen(self._optimizer)) if self._optimizer else 0

    @contextmanager
    def away(self, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        file, self._optimizer = self._spill.file, optimizer
        file.rewind()
        parked = [self._park(tensor) for tensor in self._chosen(optimizer)]
        before = file.written_bytes
        yield  # No `finally`: a step that fails ends the trial, and should not need more memory to do so.
        self._activation_bytes = max(self._activation_bytes, file.written_bytes - before)
        for place, (tensor, view, stored) in enumerate(parked):
            for _, _, coming in parked[place : place + _READ_AHEAD]:
                coming.start_reading()
            tensor.data = view.of(stored.take())

    def _chosen(self, optimizer: torch.optim.Optimizer) -> list[Tensor]:
        if self._asked is False or not self._activation_bytes:
            return []
        values = {id(value): value for state in optimizer.state.values() for value in state.values()}
        tensors = [
            value
            for value in values.values()
            if isinstance(value, Tensor) and is_plain(value) and value.nbytes >= SMALLEST_BYTES
            if not value.requires_grad and storage_use_count(value.untyped_storage()) == 1
        ]
        is_cheap = sum(tensor.nbytes for tensor in tensors) <= _CHEAP_SHARE * self._activation_bytes
        return tensors if self._asked or is_cheap else []

    def _park(self, tensor: Tensor) -> tuple[Tensor, View, Stored]:
        view, stored = View(tensor), Stored(tensor.untyped_storage(), self._spill.file)
        self._spill.write(stored)
        tensor.data = tensor.new_empty(0)
        self.was_spilled = True
        return tensor, view, stored
