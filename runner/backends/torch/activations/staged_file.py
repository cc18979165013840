"""The spill file of a CUDA GPU, whose tensors pass through pinned memory.

One thread copies and another uses the disk, so the GPU, its link and the disk all work at once.
"""

import mmap
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

from runner.backends.torch.activations.spill_file import SpillFile
from runner.backends.torch.activations.store import Extent
from runner.devices.cuda_copies import CopyStream

_PAGE = mmap.PAGESIZE


class StagedSpillFile(SpillFile):
    # One tensor is copied while the disk reads the next.
    read_ahead_bytes = SpillFile.max_pending_bytes

    def __init__(self, folder: Path, stream: CopyStream) -> None:
        super().__init__(folder)
        self._stream = stream
        self._copier = ThreadPoolExecutor(1, "copy")

    def accepts(self, tensor: Tensor) -> bool:
        return tensor.device == self._stream.device

    def write(self, raw: Tensor) -> tuple[Extent, Future[None]]:
        pages = self._pinned_pages(len(raw))
        extent = self._reserve(len(pages))
        copied = self._copier.submit(self._stream.copy_after, self._stream.mark(), pages[: len(raw)], raw)

        def write() -> None:
            copied.result()
            self._write(pages.numpy().data, extent.start)

        return extent, self._thread.submit(write)

    def read(self, extent: Extent) -> Future[Tensor]:
        pages = self._pinned_pages(extent.stop - extent.start)
        arrived = self._thread.submit(self._read, extent, pages, pages.numpy().data)
        raw = torch.empty(len(pages), dtype=torch.uint8, device=self._stream.device)
        # Work that is queued already may still use the memory that `raw` was given.
        is_free = self._stream.mark()
        return self._copier.submit(lambda: self._stream.copy_after(is_free, raw, arrived.result()))

    def _pinned_pages(self, size: int) -> Tensor:
        size += -size % _PAGE
        buffer = self._stream.pinned(size + _PAGE)
        first = -buffer.data_ptr() % _PAGE
        return buffer[first : first + size]
