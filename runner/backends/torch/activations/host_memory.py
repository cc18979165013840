"""Pinned host memory that holds a GPU's activations. The copies run beside the arithmetic."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from runner.backends.torch.activations.store import Extent, Store, Transfer
from runner.common import machine
from runner.common.text import format_bytes
from runner.devices.cuda_copies import Copy, CopyStream
from runner.errors import TrialError

T = TypeVar("T")

# A power of two, to which torch rounds up every pinned allocation.
_CHUNK_BYTES = 64 * 2**20
# Pinned memory cannot be swapped out, so this much of the machine's is left to others.
_RESERVE_BYTES = 10**9


@dataclass(frozen=True)
class _Copying(Generic[T]):
    stream: CopyStream
    copy: Copy
    value: T

    def done(self) -> bool:
        # The GPU is not asked, since a graph must free the same memory at the same point in every replay.
        return not self.copy.pairs

    def result(self) -> T:
        self.stream.wait(self.copy)
        return self.value


class HostMemory(Store):
    """It grows in chunks, which never move: a CUDA graph holds their addresses."""

    read_ahead_bytes = Store.max_pending_bytes

    def __init__(self, stream: CopyStream) -> None:
        super().__init__()
        self._stream = stream
        self._chunks: list[Tensor] = []
        # Counted on the GPU, because a replayed graph runs no Python.
        self._total = torch.zeros((), dtype=torch.int64, device=stream.device)
        self._counted = 0

    def accepts(self, tensor: Tensor) -> bool:
        return tensor.device == self._stream.device

    def write(self, raw: Tensor) -> tuple[Extent, Transfer[object]]:
        extent = self._reserve(len(raw))
        while len(self._chunks) * _CHUNK_BYTES < extent.stop:
            self._grow()
        copy = self._stream.start(list(self._pieces(extent, raw)))
        return extent, _Copying(self._stream, copy, None)

    def read(self, extent: Extent) -> Transfer[Tensor]:
        raw = torch.empty(extent.stop - extent.start, dtype=torch.uint8, device=self._stream.device)
        copy = self._stream.start([(part, pinned) for pinned, part in self._pieces(extent, raw)])
        return _Copying(self._stream, copy, raw)

    def end_step(self) -> None:
        self._stream.wait_for_all()  # A graph must end on the stream that it began on.
        uncounted, self._counted = self.written_bytes - self._counted, self.written_bytes
        self._total.add_(uncounted)

    def total_bytes(self) -> int:
        return int(self._total) + self.written_bytes - self._counted

    def _pieces(self, extent: Extent, raw: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The extent's part of each chunk, with the matching part of `raw`."""
        done = 0
        while done < len(raw):
            chunk, offset = divmod(extent.start + done, _CHUNK_BYTES)
            size = min(_CHUNK_BYTES - offset, len(raw) - done)
            yield self._chunks[chunk][offset : offset + size], raw[done : done + size]
            done += size

    def _grow(self) -> None:
        held = len(self._chunks) * _CHUNK_BYTES
        if machine.likely_available_memory() < _CHUNK_BYTES + _RESERVE_BYTES:
            raise TrialError("oom", f"Out of main memory, with {format_bytes(held)} of activations in it.")
        self._chunks.append(self._stream.pinned(_CHUNK_BYTES))
