"""The temporary file that holds activations. One thread writes and reads it, bypassing the page cache."""

import errno
import fcntl
import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from torch import Tensor

from runner.backends.torch.activations.store import Extent, Store
from runner.common import machine
from runner.common.text import format_bytes
from runner.errors import RequestError, UnsupportedError

# Uncached transfers must be page-aligned, both in memory and in the file.
_PAGE = mmap.PAGESIZE
_HUGE_PAGE = 2 * 2**20
_MAX_BYTES_PER_CALL = 2**30  # macOS refuses to transfer 2 GiB in one call.
# This much of the disk is left free, so that the trial and other programs can still write.
_RESERVE_BYTES = 200_000_000
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class SpillFile(Store):
    """The file is unlinked at once, so the system frees it however the process ends."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        if _is_in_ram(folder):
            raise UnsupportedError(
                f"{folder} is held in RAM, so writing activations there would free nothing. "
                "Set offload.dir to a folder on a disk."
            )
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115 (closed with this object)
        except OSError as error:
            raise RequestError(
                f"Cannot write activations in {folder}: {error.strerror}. "
                "Set offload.dir to a folder that you can write to."
            ) from None
        weakref.finalize(self, file.close)
        self._descriptor = file.fileno()
        self.cache_bypass = _bypass_cache(self._descriptor)
        # With one thread, a read always comes after the write that it needs.
        self._thread = ThreadPoolExecutor(1, "spill")
        self._failure: UnsupportedError | None = None
        self._size = 0

    def write(self, raw: Tensor) -> tuple[Extent, Future[None]]:
        # The copy from a GPU blocks, on this thread: on MPS, neither other threads nor non_blocking are safe.
        raw = raw.cpu()
        data = raw.numpy().data
        first = min(-raw.data_ptr() % _PAGE, len(data))
        size = (len(data) - first) // _PAGE * _PAGE
        extent = self._reserve(size, bytes(data[:first]), bytes(data[first + size :]))
        return extent, self._thread.submit(self._write, data[first : first + size], extent.start)

    def read(self, extent: Extent) -> Future[Tensor]:
        """Queue a read. The bytes keep their alignment, since a kernel's rounding can depend on it."""
        size = len(extent.head) + extent.stop - extent.start + len(extent.tail)
        first = -len(extent.head) % _PAGE
        buffer = _fresh_pages(first + size)
        raw = torch.frombuffer(buffer, dtype=torch.uint8, count=size, offset=first)
        return self._thread.submit(self._read, extent, raw, memoryview(buffer)[first : first + size])

    def _write(self, pages: memoryview, start: int) -> None:
        with self._explaining_failures():
            if (growth := start + len(pages) - self._size) > 0:
                free = machine.free_disk(self.folder)
                if free is not None and free - growth < _RESERVE_BYTES:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                self._size += growth
            self._transfer(os.pwrite, pages, start)

    def _read(self, extent: Extent, raw: Tensor, data: memoryview) -> Tensor:
        first, last = len(extent.head), len(data) - len(extent.tail)
        data[:first], data[last:] = extent.head, extent.tail
        with self._explaining_failures():
            self._transfer(lambda file, part, at: os.preadv(file, [part], at), data[first:last], extent.start)
        return raw

    def _transfer(self, move: Callable[[int, memoryview, int], int], pages: memoryview, start: int) -> None:
        done = 0
        while done < len(pages):
            moved = move(self._descriptor, pages[done : done + _MAX_BYTES_PER_CALL], start + done)
            if moved == 0:
                raise OSError(errno.EIO, "the file ended early")
            done += moved
        if self.cache_bypass == "eviction":
            os.fsync(self._descriptor)
            if advise := getattr(os, "posix_fadvise", None):
                advise(self._descriptor, 0, 0, getattr(os, "POSIX_FADV_DONTNEED"))  # noqa: B009 (not on macOS)

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        """After one failure nothing in the file can be trusted, so every later transfer fails too."""
        if self._failure:
            raise self._failure
        try:
            yield
        except OSError as error:
            with suppress(OSError):
                os.ftruncate(self._descriptor, 0)  # This makes room for the trial's result.
            cause = (
                f"is full after {format_bytes(self._size)} of activations. Free some space, lower batch"
                if error.errno in _FULL
                else f"failed: {error.strerror}. Check it"
            )
            self._failure = UnsupportedError(
                f"The disk of {self.folder} {cause}, set offload.dir to another disk, "
                "or use activations=recompute."
            )
            raise self._failure from error


def _fresh_pages(size: int) -> mmap.mmap:
    """Use huge pages on Linux, which fills them several times faster. Rounding the size up aligns them."""
    huge = getattr(mmap, "MADV_HUGEPAGE", None) if size >= _HUGE_PAGE else None
    if huge is None:
        return mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    pages = mmap.mmap(-1, size + -size % _HUGE_PAGE, mmap.MAP_PRIVATE)
    with suppress(OSError):  # A kernel may be built without them.
        pages.madvise(huge, 0, size - size % _HUGE_PAGE)
    return pages


def _bypass_cache(descriptor: int) -> str:
    """Turn off the page cache, which would keep the activations in RAM. Returns the method that works."""
    if no_cache := getattr(fcntl, "F_NOCACHE", None):
        with suppress(OSError):
            fcntl.fcntl(descriptor, no_cache, 1)
            return "F_NOCACHE"
    if direct := getattr(os, "O_DIRECT", None):
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        with suppress(OSError), mmap.mmap(-1, _PAGE) as page:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | direct)
            os.pwrite(descriptor, page, 0)  # Some file systems take the flag and refuse the write.
            return "O_DIRECT"
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)
    return "eviction"


@machine.reading
def _is_in_ram(folder: Path) -> bool:
    real = Path(os.path.realpath(folder))
    mounts = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    # Of two mounts at one place, the later hides the earlier.
    mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return mount is not None and (
        mount.fstype in ("tmpfs", "ramfs", "devtmpfs") or mount.device.startswith(("/dev/ram", "/dev/zram"))
    )
