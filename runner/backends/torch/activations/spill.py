"""Moving saved tensors to a store during the forward pass, and back just ahead of the backward pass.

A storage is written once nothing but the autograd graph refers to it. So weights and other tensors that stay
in memory anyway are never written, views of one storage are written once, and nothing can change a storage
after it was written.
"""

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import saved_tensors_hooks

from runner.backends.torch.activations.saved import VersionCheck, View, is_plain
from runner.backends.torch.activations.store import Extent, Store, Transfer
from runner.devices.torch_private import storage_id, storage_use_count

_MIN_SPILL_BYTES = 2**16
# An operation unpacks its own saved tensors in any order, and has at most about this many.
_SAVED_PER_OPERATION = 4


class SpilledStorage:
    """A storage that is in memory, in the store, or being read back."""

    def __init__(self, storage: UntypedStorage, store: Store) -> None:
        self.size, self._device, self._store = storage.nbytes(), storage.device, store
        self.storage: UntypedStorage | None = storage
        # How many of its saved tensors the backward pass has yet to unpack.
        self.users = 0
        self._extent: Extent | None = None
        self._reading: Transfer[Tensor] | None = None

    def write(self) -> Transfer[object]:
        assert self.storage is not None
        raw = torch.empty(0, dtype=torch.uint8, device=self._device).set_(self.storage)
        self._extent, written = self._store.write(raw)
        self.storage = None
        return written

    def start_reading(self) -> None:
        if self.storage is None and self._reading is None:
            assert self._extent
            self._reading = self._store.read(self._extent)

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
    def __init__(self, store: Store) -> None:
        self.store = store
        self._order: _SaveOrder = []
        # Storages that tensors still refer to, by id. An id cannot be reused while its storage is held here.
        self._in_use: weakref.WeakValueDictionary[int, SpilledStorage] = weakref.WeakValueDictionary()
        self._writing: deque[tuple[Transfer[object], int]] = deque()

    @contextmanager
    def active(self) -> Iterator[None]:
        self._order = []
        self.store.rewind()
        try:
            # Where a compiled block falls back to Python, the compiler would try to trace the hook.
            with saved_tensors_hooks(torch.compiler.disable(self._pack), self._unpack):
                yield
        finally:
            self._in_use.clear()

    def is_worth_writing(self, tensor: Tensor) -> bool:
        return (
            is_plain(tensor)
            and tensor.untyped_storage().nbytes() >= _MIN_SPILL_BYTES
            and self.store.accepts(tensor)
        )

    def write(self, stored: SpilledStorage) -> None:
        """Queue a write. This waits only if the store has fallen behind."""
        writing = self._writing
        while writing and (
            writing[0][0].done() or sum(size for _, size in writing) > self.store.max_pending_bytes
        ):
            writing.popleft()[0].result()
        writing.append((stored.write(), stored.size))

    def _pack(self, tensor: Tensor) -> tuple[VersionCheck, Tensor | _SavedTensor]:
        self._write_unused()
        if not self.is_worth_writing(tensor):
            return VersionCheck(tensor), tensor.detach()
        storage = tensor.untyped_storage()
        stored = self._in_use.setdefault(storage_id(storage), SpilledStorage(storage, self.store))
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
        _read_ahead(saved, self.store.read_ahead_bytes)
        return tensor


def _read_ahead(saved: _SavedTensor, size: int) -> None:
    """Start reading what is needed next. The backward pass unpacks in about the reverse order of saving."""
    ahead: set[SpilledStorage] = set()
    for position in reversed(range(min(saved.position + _SAVED_PER_OPERATION, len(saved.order)))):
        stored = saved.order[position]()
        if stored and stored.users > 0 and stored.storage is None:
            stored.start_reading()
            ahead.add(stored)
            if sum(each.size for each in ahead) >= size:
                return
