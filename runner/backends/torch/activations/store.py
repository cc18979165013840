"""What a place that holds offloaded activations offers: the spill file, or the host's memory."""

import weakref
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Protocol, TypeVar

from torch import Tensor

T_co = TypeVar("T_co", covariant=True)


class Transfer(Protocol[T_co]):
    """A write or a read that is under way, such as a `Future`."""

    def done(self) -> bool: ...

    def result(self) -> T_co:
        """Whatever is computed after this call comes after the transfer."""


@dataclass(frozen=True, eq=False)
class Extent:
    """Where a storage is in its store. It keeps that place for as long as this object lives.

    A file takes whole pages. The head and tail stay in memory, so the rest need not be copied first.
    """

    start: int
    stop: int
    head: bytes = b""
    tail: bytes = b""


class Store(ABC):
    # How far the writes may fall behind, and the reads run ahead. Both just keep a disk busy.
    max_pending_bytes = 32 * 2**20
    read_ahead_bytes = 8 * 2**20

    def __init__(self) -> None:
        self.written_bytes = 0
        self._extents: weakref.WeakSet[Extent] = weakref.WeakSet()
        self._taken: list[tuple[int, int]] = []
        self._next = 0

    def accepts(self, tensor: Tensor) -> bool:
        return True

    @abstractmethod
    def write(self, raw: Tensor) -> tuple[Extent, Transfer[object]]:
        """Queue a write of `raw`, a uint8 tensor, which is kept alive until it is written."""

    @abstractmethod
    def read(self, extent: Extent) -> Transfer[Tensor]: ...

    def rewind(self) -> None:
        """Write from the start again, skipping the extents that an earlier pass still needs."""
        self._next = 0
        self._taken = sorted(((extent.start, extent.stop) for extent in self._extents), reverse=True)

    def end_step(self) -> None:  # noqa: B027
        """Called after a step's last backward pass."""

    def total_bytes(self) -> int:
        """`written_bytes`, and also what the replays of a CUDA graph wrote."""
        return self.written_bytes

    def _reserve(self, size: int, head: bytes = b"", tail: bytes = b"") -> Extent:
        while self._taken and self._next + size > self._taken[-1][0]:
            self._next = max(self._next, self._taken.pop()[1])
        extent = Extent(self._next, self._next + size, head, tail)
        self._extents.add(extent)
        self._next += size
        self.written_bytes += size
        return extent
