"""Opening a table's file by what it holds. Only JSON Lines is known by its name."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from runner.common.text import first_line
from runner.data.sources.tables.csv_file import CsvFile
from runner.data.sources.tables.headings import name_columns
from runner.data.sources.tables.json_lines import JsonLines
from runner.data.sources.tables.table import Table
from runner.data.sources.tables.workbook import Sheet
from runner.errors import RequestError

# A zip archive, and the container of Excel's older .xls.
_WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_GZIP_START = b"\x1f\x8b"


def open_table(path: Path, wanted: Sequence[str], sheet: str | None = None) -> Table:
    """The `wanted` columns show which row has the headings, and which sheet has the table."""
    if not path.is_file():
        raise RequestError(f"{path} is not a file. Give a CSV, TSV, Parquet or Excel file.")
    try:
        with path.open("rb") as file:
            start = file.read(4)
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Make it readable.") from None
    if start.startswith(_GZIP_START):
        raise RequestError(f"{path} is compressed. Unpack it with gunzip.")
    if start in _WORKBOOK_STARTS:
        return Sheet(path, wanted, sheet)
    if sheet is not None:
        raise RequestError(f"{path} is not a workbook. Leave out dataset.sheet.")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return JsonLines(path, wanted)
    return ParquetFile(path, wanted) if start == b"PAR1" else CsvFile(path, wanted)


class ParquetFile(Table):
    def __init__(self, path: Path, wanted: Sequence[str]) -> None:
        self.source = str(path)
        with self._opened() as file:
            self.headings = name_columns(self.source, file.schema_arrow.names, wanted)
            self._rows: int = file.metadata.num_rows
            types = zip(self.headings, file.schema_arrow.types, strict=True)
            self.known_categories = [name for name, kind in types if pa.types.is_dictionary(kind)]

    def expected_rows(self) -> int:
        return self._rows

    def chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        with self._opened() as file:
            for batch in file.iter_batches(self.chunk_rows, use_threads=False):
                yield pa.Table.from_arrays(batch.columns, self.headings).select(columns)

    @contextmanager
    def _opened(self) -> Iterator[parquet.ParquetFile]:
        try:
            # Without a buffer, pyarrow reads a whole group of rows at once, which may be the whole file.
            with parquet.ParquetFile(self.source, buffer_size=1 << 16, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise RequestError(f"{self.source} is damaged: {first_line(error)} Save it again.") from None
