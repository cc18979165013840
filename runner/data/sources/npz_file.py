"""Reading an array of an .npz file in chunks, since numpy.load reads it whole. Nothing is unpickled."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from runner.common.text import first_line, format_bytes
from runner.errors import RequestError

_MAX_BYTES_AT_ONCE = 2 * 10**9
_CHUNK_BYTES = 1 << 24


@dataclass(frozen=True)
class StoredArray:
    archive: zipfile.ZipFile
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran_order: bool

    @classmethod
    def open(cls, archive: zipfile.ZipFile, key: str) -> "StoredArray":
        with archive.open(f"{key}.npy") as file:
            shape, fortran_order, dtype = _header(file)
            stored_bytes = archive.getinfo(f"{key}.npy").file_size - file.tell()
        array = cls(archive, key, shape, dtype, fortran_order)
        if dtype.hasobject:
            raise array.error("holds Python objects, and loading those could run code. Save numbers or text")
        if not shape or not array.nbytes:
            raise array.error("is empty. Give it a row for each sample")
        if array.nbytes != stored_bytes:
            raise ValueError(f"'{key}' is not as long as its header says")
        return array

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read_all(self) -> np.ndarray:
        if self.nbytes > _MAX_BYTES_AT_ONCE:
            limit = format_bytes(_MAX_BYTES_AT_ONCE)
            raise self.error(
                f"must be read whole, and is above {limit}. Save it in C order, or as smaller numbers"
            )
        with self.archive.open(f"{self.key}.npy") as file:
            return npy.read_array(file, allow_pickle=False)

    def chunks(self) -> Iterator[np.ndarray]:
        if self.fortran_order:
            yield self.read_all()
            return
        row_bytes = self.nbytes // self.shape[0]
        with self.archive.open(f"{self.key}.npy") as file:
            _header(file)
            while content := file.read(max(1, _CHUNK_BYTES // row_bytes) * row_bytes):
                yield np.frombuffer(content, self.dtype).reshape(-1, *self.shape[1:])

    def error(self, problem: str) -> RequestError:
        return RequestError(f"In {self.archive.filename}, '{self.key}' {problem}.")


@contextmanager
def opened_npz(path: Path) -> Iterator[tuple[zipfile.ZipFile, list[str]]]:
    """The archive, and the names of its arrays."""
    if not path.is_file() or not zipfile.is_zipfile(path):
        raise RequestError(f"{path} is not a whole .npz file. Save one with numpy.savez(FILE, x=..., y=...).")
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive, [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError) as error:
        raise RequestError(f"{path} is damaged: {first_line(error)}. Save it again.") from None


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    first_version = npy.read_magic(file) == (1, 0)
    return npy.read_array_header_1_0(file) if first_version else npy.read_array_header_2_0(file)
