"""Moving saved tensors to a file during the forward pass, and back just ahead of the backward pass.

What moves is the storage, once nothing but the graph refers to it. So weights, the dataset and whatever else
stays in memory anyway are never written, views of one storage are written once, and nothing can change a
storage after it was written.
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

from runner.backends.torch.activations.saved import Version, View, is_plain
from runner.backends.torch.activations.spill_file import Extent, SpillFile
from runner.devices.torch_private import storage_id, storage_use_count

SMALLEST_BYTES = 2**16
# How much may wait to be written, and how much is read early: enough to keep the disk busy.
_BEHIND_BYTES = 32 * 2**20
_AHEAD_BYTES = 8 * 2**20
# One operation asks for its few saved tensors in any order.
_SAVED_PER_OPERATION = 4


class Stored:
    """A storage: in memory, in the file, or on its way back."""

    def __init__(self, storage: UntypedStorage, file: SpillFile) -> None:
        self.size, self._device, self._file = storage.nbytes(), storage.device, file
        self.storage: UntypedStorage | None = storage
        # The saved tensors in it that the backward pass has yet to ask for.
        self.users = 0
        self._extent: Extent | None = None
        self._reading: Future[Tensor] | None = None

    def write(self) -> Future[None]:
        assert self.storage is not None
        raw = torch.empty(0, dtype=torch.uint8, device=self._device).set_(self.storage)
        # A GPU's copies are made here and block: MPS is safe neither in a thread nor without blocking.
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


# The storage of each tensor that a pass saved, in the order of saving.
_Trail = list[weakref.ref[Stored]]


@dataclass(frozen=True)
class _Spilled:
    stored: Stored
    view: View
    trail: _Trail
    place: int


class Spill:
    def __init__(self, file: SpillFile) -> None:
        self.file = file
        self._trail: _Trail = []
        # By the storage's identity, which cannot pass to another while it is held here.
        self._in_use: weakref.WeakValueDictionary[int, Stored] = weakref.WeakValueDictionary()
        self._writing: deque[tuple[Future[None], int]] = deque()

    @contextmanager
    def active(self) -> Iterator[None]:
        self._trail = []
        self.file.rewind()
        try:
            with saved_tensors_hooks(self._pack, self._unpack):
                yield
        finally:
            self._in_use.clear()

    def write(self, stored: Stored) -> None:
        """Waits only if the disk has fallen behind."""
        writing = self._writing
        while writing and (writing[0][0].done() or sum(size for _, size in writing) > _BEHIND_BYTES):
            writing.popleft()[0].result()
        writing.append((stored.write(), stored.size))

    def _pack(self, tensor: Tensor) -> tuple[Version, Tensor | _Spilled]:
        self._write_unused()
        if not is_plain(tensor) or (storage := tensor.untyped_storage()).nbytes() < SMALLEST_BYTES:
            return Version(tensor), tensor.detach()
        stored = self._in_use.setdefault(storage_id(storage), Stored(storage, self.file))
        stored.users += 1
        self._trail.append(weakref.ref(stored))
        return Version(tensor), _Spilled(stored, View(tensor), self._trail, len(self._trail))

    def _write_unused(self) -> None:
        for key, stored in list(self._in_use.items()):
            if stored.storage is not None and storage_use_count(stored.storage) == 0:
                del self._in_use[key]
                self.write(stored)

    def _unpack(self, packed: tuple[Version, Tensor | _Spilled]) -> Tensor:
        version, saved = packed
        version.check()
        if isinstance(saved, Tensor):
            return saved
        tensor = saved.view.of(saved.stored.take())
        _read_ahead(saved)
        return tensor


def _read_ahead(saved: _Spilled) -> None:
    """The backward pass asks for tensors in about the reverse order of their saving."""
    ahead: set[Stored] = set()
    for place in reversed(range(min(saved.place + _SAVED_PER_OPERATION, len(saved.trail)))):
        stored = saved.trail[place]()
        if stored and stored.users > 0 and stored.storage is None:
            stored.start_reading()
            ahead.add(stored)
            if sum(each.size for each in ahead) >= _AHEAD_BYTES:
                return
