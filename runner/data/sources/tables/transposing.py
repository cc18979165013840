"""Turning chunks of rows into whole columns through a temporary file, so that one is in memory at a time."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO

import pyarrow as pa
from pyarrow import ipc

_BYTES_AT_ONCE = 1 << 24


class Transposed:
    """Arrow's own file format would not do: to read one column, it sets aside memory for all."""

    def __init__(self, file: IO[bytes]) -> None:
        self.rows, self._file = 0, file
        # The start and the length in the file of each piece of a column.
        self._pieces: dict[str, list[tuple[int, int]]] = defaultdict(list)
        self._schemas: dict[str, pa.Schema] = {}

    def add(self, chunks: list[pa.Table]) -> None:
        table = pa.concat_tables(chunks)
        self.rows += len(table)
        for name, cells in zip(table.column_names, table.columns, strict=True):
            if pa.types.is_dictionary(cells.type):
                cells = cells.cast(cells.type.value_type)
            batch = pa.record_batch({name: cells.combine_chunks()})
            self._schemas[name] = batch.schema
            self._pieces[name].append((self._file.tell(), self._file.write(batch.serialize())))

    def column(self, name: str) -> pa.ChunkedArray:
        batches = []
        for start, length in self._pieces[name]:
            self._file.seek(start)
            batches.append(ipc.read_record_batch(pa.py_buffer(self._file.read(length)), self._schemas[name]))
        return pa.Table.from_batches(batches).column(0)


@contextmanager
def transpose(chunks: Iterable[pa.Table]) -> Iterator[Transposed]:
    with tempfile.SpooledTemporaryFile(_BYTES_AT_ONCE) as file:
        transposed, held, size = Transposed(file), [], 0
        for chunk in chunks:
            held.append(chunk)
            if (size := size + chunk.get_total_buffer_size()) >= _BYTES_AT_ONCE:
                transposed.add(held)
                held, size = [], 0
        if held:
            transposed.add(held)
        yield transposed
    pa.default_memory_pool().release_unused()
