"""Decoded samples on disk, shared by all trials and sweeps.

An entry is one file: the samples back to back, a hash of each, then a JSON trailer and the trailer's length.
It gets its name only when it is complete. It is read through an open descriptor, so deleting it never
disturbs a running trial.
"""

import hashlib
import json
import math
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.reduction import DupFd
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from runner.common import machine
from runner.common.text import format_bytes
from runner.data.sources.overlap import hash_rows
from runner.errors import RequestError, warn
from runner.records.files import replacing
from runner.records.outputs import OUTPUTS

FOLDER = ".decoded"
MAX_BYTES = 20 * 10**9  # not counting the newest entry
_MAX_UNUSED_SECONDS = 30 * 24 * 3600
# Raise this whenever the same files would decode differently, so that no stale entry is used.
_FORMAT = 2
_LENGTH_BYTES = 8
_HASH_BYTES = 8

# Yields batches of samples. It may add facts to the dict, and its "warnings" are repeated on every read.
Decoder = Callable[[dict[str, Any]], Iterator[np.ndarray]]


class Samples:
    """A cache entry, read by row. A memory map would count towards the memory that a trial reports."""

    def __init__(self, file: Path) -> None:
        self._hold(os.open(file, os.O_RDONLY))
        end = os.fstat(self._descriptor).st_size - _LENGTH_BYTES
        length = min(end, int.from_bytes(os.pread(self._descriptor, _LENGTH_BYTES, end)))
        self.facts: dict[str, Any] = json.loads(os.pread(self._descriptor, min(length, 2**28), end - length))
        self.shape: tuple[int, ...] = tuple(self.facts["shape"])
        self.dtype = np.dtype(self.facts["dtype"])
        self.are_images: bool = self.facts.get("are_images", False)
        # Pixels are images on the scale of bytes, 0 to 255, whether they are stored as bytes or as floats.
        self.are_pixels: bool = self.facts.get("are_pixels", False)
        self.row_bytes = math.prod(self.shape) * self.dtype.itemsize
        if self.facts["count"] * (self.row_bytes + _HASH_BYTES) != end - length:
            raise ValueError("The entry is cut off.")

    def read(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        samples = np.empty((len(rows), *self.shape), self.dtype)
        for sample, row in zip(samples, rows, strict=True):
            content = os.pread(self._descriptor, self.row_bytes, int(row) * self.row_bytes)
            sample[...] = np.frombuffer(content, self.dtype).reshape(self.shape)
        return samples

    def hashes(self) -> np.ndarray:
        """Each sample's hash, which finds duplicates without reading the samples."""
        count = self.facts["count"]
        return np.frombuffer(
            os.pread(self._descriptor, count * _HASH_BYTES, count * self.row_bytes), np.uint64
        )

    def _hold(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    def __getstate__(self) -> dict[str, Any]:
        # On macOS a loader's workers are spawned, so they do not inherit the descriptor.
        return vars(self) | {"_descriptor": DupFd(self._descriptor)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._hold(state["_descriptor"].detach())


class Cache:
    def __init__(
        self, data_dir: Path, progress: Callable[[int, int], None] = lambda done, total: None
    ) -> None:
        self.progress = progress
        # Shared data folders are often read-only, so outputs/ is the second choice.
        self._folders = [data_dir / FOLDER, OUTPUTS.absolute() / FOLDER]

    def get(self, source: object, files: Iterable[Path], decode: Decoder) -> Samples:
        """The samples that `decode` makes of `files`. `source` identifies the data and how it is decoded."""
        samples = self._find_or_decode(source, files, decode)
        for sentence in samples.facts.get("warnings", ()):
            warn(sentence)
        return samples

    def has(self, source: object, files: Iterable[Path]) -> bool:
        return self._find(_names(source, files)[1]) is not None

    def require_room(self, size: int) -> None:
        """A decoder calls this first, so that a full disk shows at once instead of after an hour."""
        folder = self._writable_folder()
        if (free := machine.free_disk(folder)) is not None and size > free:
            raise RequestError(
                f"The decoded data needs {format_bytes(size)} in {folder}, and {format_bytes(free)} is free. "
                "Free some space (that folder can be deleted), set data_dir, or lower dataset.size."
            )

    def _find_or_decode(self, source: object, files: Iterable[Path], decode: Decoder) -> Samples:
        family, name = _names(source, files)
        if found := self._find(name):
            return found
        folder = self._writable_folder()
        try:
            with FileLock(folder / "lock"):
                if found := self._find(name):  # Another sweep made it in the meantime.
                    return found
                _evict(folder, family)
                _write(folder / name, decode)
                return Samples(folder / name)
        except OSError as error:
            raise RequestError(
                f"Cannot keep the decoded data in {folder}: {error.strerror}. Free some space, "
                "or set data_dir."
            ) from None

    def _find(self, name: str) -> Samples | None:
        for folder in self._folders:
            with suppress(OSError, ValueError, KeyError, TypeError):  # A damaged entry is made again.
                found = Samples(folder / name)
                with suppress(OSError):
                    os.utime(folder / name)
                return found
        return None

    def _writable_folder(self) -> Path:
        for folder in self._folders:
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                (folder / "lock").open("a").close()
                if os.access(folder, os.W_OK):
                    return folder
        raise RequestError(
            f"Cannot write to {self._folders[0]}. Set data_dir to a folder that you can write to."
        )


def _names(source: object, files: Iterable[Path]) -> tuple[str, str]:
    """What all versions of this data begin with, and the file of this version."""
    family = _digest([_FORMAT, source])
    return family, f"{family}-{_digest(map(_file_version, files))}.samples"


def _file_version(file: Path) -> tuple[object, ...]:
    try:
        found = file.stat()
    except OSError:
        return (str(file),)
    # `cp -p` keeps a file's modification time, but not its change time.
    return str(file), found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _digest(values: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(ascii(value).encode())
    return digest.hexdigest()[:20]


def _write(file: Path, decode: Decoder) -> None:
    facts: dict[str, Any] = {"count": 0, "shape": (1,), "dtype": "uint8"}
    hashes = bytearray()
    with replacing(file) as scratch, scratch.open("wb") as written:
        for samples in decode(facts):
            written.write(samples.tobytes())
            hashes += hash_rows(samples).tobytes()
            facts.update(count=len(hashes) // _HASH_BYTES, shape=samples.shape[1:], dtype=samples.dtype.name)
        written.write(hashes)
        trailer = json.dumps(facts).encode()
        written.write(trailer + len(trailer).to_bytes(_LENGTH_BYTES))


def _evict(folder: Path, family: str) -> None:
    """Delete what killed processes left, older versions of this data, and the least recently used."""
    for file in [*folder.glob(".*.samples.*"), *folder.glob(f"{family}-*.samples")]:
        file.unlink(missing_ok=True)
    kept = 0
    entries = {file: file.stat() for file in folder.glob("*.samples")}
    for file, found in sorted(entries.items(), key=lambda entry: -entry[1].st_mtime):
        kept += found.st_size
        if kept > MAX_BYTES or time.time() - found.st_mtime > _MAX_UNUSED_SECONDS:
            file.unlink(missing_ok=True)
