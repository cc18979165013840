"""Moving saved tensors to a file during the forward pass, and back just ahead of the backward pass.

A storage is written once nothing but the autograd graph refers to it. So weights and other tensors that stay
in memory anyway are never written, views of one storage are written once, and nothing can change a storage
after it was written.
"""

import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import saved_tensors_hooks

from runner.backends.torch.activations.saved import VersionCheck, View, is_plain
from runner.backends.torch.activations.spill_file import Extent, SpillFile
from runner.devices.torch_private import storage_id, storage_use_count

MIN_SPILL_BYTES = 2**16
# Both are just large enough to keep the disk busy.
_MAX_PENDING_WRITE_BYTES = 32 * 2**20
_READ_AHEAD_BYTES = 8 * 2**20
# An operation unpacks its own saved tensors in any order, and has at most about this many.
_SAVED_PER_OPERATION = 4


class SpilledStorage:
    """A storage that is in memory, in the file, or being read back."""

    def __init__(self, storage: UntypedStorage, file: SpillFile) -> None:
        self.size, self._device, self._file = storage.nbytes(), storage.device, file
        self.storage: UntypedStorage | None = storage
        # How many of its saved tensors the backward pass has yet to unpack.
        self.users = 0
        self._extent: Extent | None = None
        self._reading: Future[Tensor] | None = None

    def write(self) -> Future[None]:
        assert self.storage is not None
        raw = torch.empty(0, dtype=torch.uint8, device=self._device).set_(self.storage)
        # The copy from a GPU blocks, on this thread: on MPS, neither other threads nor non_blocking are safe.
        self._extent, written = self._file.write(raw.cpu())
        self.storage = None
        return written

    def start_reading(self) -> None:
        if self.storage is None and self._reading is None:
            assert self._extent
            self._reading = self._file.read(self._extent)

    def take(self) -> UntypedStorage:
        self.start_reading()
        if self._reading:
            self.storage, self._reading = self._reading.result().to(self._device).untyped_storage(), None
        storage = self.storage
        assert storage is not None
        self.users -= 1
        if self.users <= 0 and self._extent:
            self.storage = None
        return storage


# The storage of each tensor that a forward pass saved, in the order of saving.
_SaveOrder = list[weakref.ref[SpilledStorage]]


@dataclass(frozen=True)
class _SavedTensor:
    stored: SpilledStorage
    view: View
    order: _SaveOrder
    position: int


class Spill:
    def __init__(self, file: SpillFile) -> None:
        self.file = file
        self._order: _SaveOrder = []
        # Storages that tensors still refer to, by id. An id cannot be reused while its storage is held here.
        self._in_use: weakref.WeakValueDictionary[int, SpilledStorage] = weakref.WeakValueDictionary()
        self._writing: deque[tuple[Future[None], int]] = deque()

    @contextmanager
    def active(self) -> Iterator[None]:
        self._order = []
        self.file.rewind()
        try:
            with saved_tensors_hooks(self._pack, self._unpack):
                yield
        finally:
            self._in_use.clear()

    def write(self, stored: SpilledStorage) -> None:
        """Queue a write. This waits only if the disk has fallen behind."""
        writing = self._writing
        while writing and (
            writing[0][0].done() or sum(size for _, size in writing) > _MAX_PENDING_WRITE_BYTES
        ):
            writing.popleft()[0].result()
        writing.append((stored.write(), stored.size))

    def _pack(self, tensor: Tensor) -> tuple[VersionCheck, Tensor | _SavedTensor]:
        self._write_unused()
        if not is_plain(tensor) or (storage := tensor.untyped_storage()).nbytes() < MIN_SPILL_BYTES:
            return VersionCheck(tensor), tensor.detach()
        stored = self._in_use.setdefault(storage_id(storage), SpilledStorage(storage, self.file))
        stored.users += 1
        self._order.append(weakref.ref(stored))
        return VersionCheck(tensor), _SavedTensor(stored, View(tensor), self._order, len(self._order))

    def _write_unused(self) -> None:
        for key, stored in list(self._in_use.items()):
            if stored.storage is not None and storage_use_count(stored.storage) == 0:
                del self._in_use[key]
                self.write(stored)

    def _unpack(self, packed: tuple[VersionCheck, Tensor | _SavedTensor]) -> Tensor:
        version, saved = packed
        version.check()
        if isinstance(saved, Tensor):
            return saved
        tensor = saved.view.of(saved.stored.take())
        _read_ahead(saved)
        return tensor


def _read_ahead(saved: _SavedTensor) -> None:
    """Start reading what is needed next. The backward pass unpacks in about the reverse order of saving."""
    ahead: set[SpilledStorage] = set()
    for position in reversed(range(min(saved.position + _SAVED_PER_OPERATION, len(saved.order)))):
        stored = saved.order[position]()
        if stored and stored.users > 0 and stored.storage is None:
            stored.start_reading()
            ahead.add(stored)
            if sum(each.size for each in ahead) >= _READ_AHEAD_BYTES:
                return
