"""Moving the optimizer's state to the store during the forward and backward passes, where it is unused.

With the activations offloaded it is the largest thing left in memory: twice the weights, for Adam.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from runner.backends.torch.activations.saved import View
from runner.backends.torch.activations.spill import Spill, SpilledStorage
from runner.devices.torch_private import storage_use_count

# By default the state is offloaded only if it adds at most this share to the bytes that a step writes.
_MAX_EXTRA_WRITES = 1 / 8
_READ_AHEAD_TENSORS = 4


class OffloadedOptimizerState:
    def __init__(self, spill: Spill, requested: bool | None) -> None:
        """`requested` is `offload.optimizer_state`, where None means "if it is cheap"."""
        self.was_spilled = False
        self._spill, self._requested = spill, requested
        self._activation_bytes = 0
        self._optimizer: torch.optim.Optimizer | None = None

    def bytes_per_step(self) -> int:
        return sum(tensor.nbytes for tensor in self._to_offload(self._optimizer)) if self._optimizer else 0

    @contextmanager
    def away(self, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        store, self._optimizer = self._spill.store, optimizer
        store.rewind()
        offloaded = [self._offload(tensor) for tensor in self._to_offload(optimizer)]
        before = store.written_bytes
        # There is no `finally`: a failed step ends the trial, and reading back could run out of memory.
        yield
        self._activation_bytes = max(self._activation_bytes, store.written_bytes - before)
        for index, (tensor, view, spilled) in enumerate(offloaded):
            for _, _, upcoming in offloaded[index : index + _READ_AHEAD_TENSORS]:
                upcoming.start_reading()
            tensor.data = view.of(spilled.take())

    def _to_offload(self, optimizer: torch.optim.Optimizer) -> list[Tensor]:
        if self._requested is False or not self._activation_bytes:
            return []
        values = {id(value): value for state in optimizer.state.values() for value in state.values()}
        tensors = [
            value
            for value in values.values()
            if isinstance(value, Tensor) and self._spill.is_worth_writing(value)
            if not value.requires_grad and storage_use_count(value.untyped_storage()) == 1
        ]
        is_cheap = sum(tensor.nbytes for tensor in tensors) <= _MAX_EXTRA_WRITES * self._activation_bytes
        return tensors if self._requested or is_cheap else []

    def _offload(self, tensor: Tensor) -> tuple[Tensor, View, SpilledStorage]:
        view, spilled = View(tensor), SpilledStorage(tensor.untyped_storage(), self._spill.store)
        self._spill.write(spilled)
        tensor.data = tensor.new_empty(0)
        self.was_spilled = True
        return tensor, view, spilled
