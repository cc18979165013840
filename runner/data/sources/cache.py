"""Decoded samples on disk, shared by all trials and sweeps.

An entry is one file: the samples, back to back, then a JSON trailer and its length. It takes its name only
once it is whole, and it is read through an open descriptor, so deleting it never disturbs a running trial.
"""

import hashlib
import json
import math
import os
import shutil
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from multiprocessing.reduction import DupFd
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from runner.common.text import format_bytes
from runner.errors import RequestError
from runner.records.outputs import OUTPUTS, replacing

FOLDER = ".decoded"
MAX_BYTES = 20 * 10**9  # besides the newest entry
_UNUSED_SECONDS = 30 * 24 * 3600
_FORMAT = 1
_LENGTH_BYTES = 8

# Yields the samples, some at a time. It may add facts about them to the dict.
Decoder = Callable[[dict[str, Any]], Iterator[np.ndarray]]


class Samples:
    """An entry, read by row. Unlike a memory map, it adds nothing to the memory that a trial reports."""

    def __init__(self, file: Path) -> None:
        self._hold(os.open(file, os.O_RDONLY))
        end = os.fstat(self._descriptor).st_size - _LENGTH_BYTES
        length = min(end, int.from_bytes(os.pread(self._descriptor, _LENGTH_BYTES, end)))
        self.facts: dict[str, Any] = json.loads(os.pread(self._descriptor, min(length, 2**28), end - length))
        self.shape: tuple[int, ...] = tuple(self.facts["shape"])
        self.dtype = np.dtype(self.facts["dtype"])
        self.row_bytes = math.prod(self.shape) * self.dtype.itemsize
        if self.facts["count"] * self.row_bytes != end - length:
            raise ValueError("The entry is cut off.")

    def read(self, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        samples = np.empty((len(rows), *self.shape), self.dtype)
        for sample, row in zip(samples, rows, strict=True):
            content = os.pread(self._descriptor, self.row_bytes, int(row) * self.row_bytes)
            sample[...] = np.frombuffer(content, self.dtype).reshape(self.shape)
        return samples

    def _hold(self, descriptor: int) -> None:
        self._descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    def __getstate__(self) -> dict[str, Any]:
        # For a loader's workers on macOS, which are not forked.
        return vars(self) | {"_descriptor": DupFd(self._descriptor)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._hold(state["_descriptor"].detach())


class Cache:
    def __init__(
        self, data_dir: Path, progress: Callable[[int, int], None] = lambda done, total: None
    ) -> None:
        self.progress = progress
        # Shared data folders are often read-only. outputs/ never is.
        self._folders = [data_dir / FOLDER, OUTPUTS.absolute() / FOLDER]

    def get(self, source: object, files: Iterable[Path], decode: Decoder) -> Samples:
        """What `decode` makes of `files`. `source` says which data they are, and how it is decoded."""
        family = _digest([_FORMAT, source])
        name = f"{family}-{_digest(map(_state, files))}.samples"
        if found := self._find(name):
            return found
        folder = self._writable_folder()
        try:
            with FileLock(folder / "lock"):
                if found := self._find(name):  # Another sweep made it in the meantime.
                    return found
                _clear_out(folder, family)
                _write(folder / name, decode)
                return Samples(folder / name)
        except OSError as error:
            raise RequestError(
                f"Cannot keep the decoded data in {folder}: {error.strerror}. Free some space, "
                "or set data_dir."
            ) from None

    def require_room(self, size: int) -> None:
        """For a decoder to call first, so that a full disk shows now and not after an hour."""
        folder = self._writable_folder()
        if size > (free := shutil.disk_usage(folder).free):
            raise RequestError(
                f"The decoded data needs {format_bytes(size)} in {folder}, and {format_bytes(free)} is free. "
                "Free some space (that folder can be deleted), set data_dir, or lower dataset.size."
            )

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


def _state(file: Path) -> tuple[object, ...]:
    try:
        found = file.stat()
    except OSError:
        return (str(file),)
    # Copying can keep the modification time; the change time cannot be kept.
    return str(file), found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _digest(values: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(ascii(value).encode())
    return digest.hexdigest()[:20]


def _write(file: Path, decode: Decoder) -> None:
    facts: dict[str, Any] = {"count": 0, "shape": (1,), "dtype": "uint8"}
    with replacing(file) as scratch, scratch.open("wb") as written:
        for samples in decode(facts):
            written.write(samples.tobytes())
            facts.update(
                count=facts["count"] + len(samples), shape=samples.shape[1:], dtype=samples.dtype.name
            )
        trailer = json.dumps(facts).encode()
        written.write(trailer + len(trailer).to_bytes(_LENGTH_BYTES))


def _clear_out(folder: Path, family: str) -> None:
    """Delete what a killed process left, earlier states of this data, and what was used longest ago."""
    for file in [*folder.glob(".*.samples.*"), *folder.glob(f"{family}-*.samples")]:
        file.unlink(missing_ok=True)
    kept = 0
    entries = {file: file.stat() for file in folder.glob("*.samples")}
    for file, found in sorted(entries.items(), key=lambda entry: -entry[1].st_mtime):
        kept += found.st_size
        if kept > MAX_BYTES or time.time() - found.st_mtime > _UNUSED_SECONDS:
            file.unlink(missing_ok=True)
