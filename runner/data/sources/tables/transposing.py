"""Turning chunks of rows into whole columns through a temporary file, so that few are in memory at once."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from types import TracebackType
from typing import Self

import pyarrow as pa
from pyarrow import ipc

_BYTES_AT_ONCE = 1 << 24


class Transposed:
    def __init__(self, chunks: Iterable[pa.Table]) -> None:
        self._file = tempfile.SpooledTemporaryFile(_BYTES_AT_ONCE)  # noqa: SIM115 (see __exit__)
        self.rows, writer = 0, None
        for chunk in chunks:
            chunk = _without_dictionaries(chunk)
            if writer is None:
                writer, self._names = ipc.new_file(self._file, chunk.schema), chunk.schema.names
            writer.write_table(chunk)
            self.rows += len(chunk)
        if writer is not None:
            writer.close()
        self._bytes = self._file.tell()

    def columns(self, names: Sequence[str]) -> Iterator[tuple[str, pa.ChunkedArray]]:
        at_once = max(1, len(self._names) * _BYTES_AT_ONCE // self._bytes)
        numbers = {name: number for number, name in enumerate(self._names)}
        for start in range(0, len(names), at_once):
            some = names[start : start + at_once]
            options = ipc.IpcReadOptions(included_fields=[numbers[name] for name in some], use_threads=False)
            table = ipc.open_file(self._file, options=options).read_all()
            yield from ((name, table[name]) for name in some)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self._file.close()
        pa.default_memory_pool().release_unused()


def _without_dictionaries(chunk: pa.Table) -> pa.Table:
    """The file takes one dictionary for a column, and each chunk may have its own."""
    if not any(map(pa.types.is_dictionary, chunk.schema.types)):
        return chunk
    plain = [
        cells.cast(cells.type.value_type) if pa.types.is_dictionary(cells.type) else cells
        for cells in chunk.columns
    ]
    return pa.table(plain, names=chunk.schema.names)
