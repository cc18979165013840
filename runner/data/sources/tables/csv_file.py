"""CSV and TSV files. pyarrow reads them while their rows are regular, and Python's csv module from there."""

import codecs
import csv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from runner.common.encoding import file_encoding
from runner.data.sources.tables.headings import MAX_TITLE_ROWS, likeness
from runner.data.sources.tables.rows import DELIMITERS, Row, read_rows
from runner.data.sources.tables.table import WrittenTable
from runner.errors import RequestError, warn

_BLOCK_BYTES = 1 << 21


class CsvFile(WrittenTable):
    def __init__(self, path: Path, wanted: Sequence[str]) -> None:
        self.path, self.encoding = path, file_encoding(path)
        self.delimiter, header = self._find_header(wanted)
        self.suggests_decimal_comma = self.delimiter == ";"
        super().__init__(str(path), header, wanted)

    def expected_rows(self) -> int:
        with self.path.open("rb") as file:
            start = file.read(_BLOCK_BYTES)
        return max(start.count(b"\n"), start.count(b"\r")) * self.path.stat().st_size // len(start)

    def all_rows(self) -> Iterator[Row]:
        return read_rows(self.path, self._lines(), self.delimiter)

    def text_chunks(self) -> Iterator[pa.Table]:
        done = 0
        for chunk in self._any_chunks():
            self._check_quotes(chunk, done)
            done += len(chunk)
            yield chunk

    def _any_chunks(self) -> Iterator[pa.Table]:
        done = 0
        with suppress(pa.ArrowInvalid, UnicodeError):
            for chunk in self._regular_chunks():
                if _has_stray_marks(chunk):
                    break
                yield chunk
                done += len(chunk)
            else:
                return
        self._warn_of_short_rows()
        yield from self.gather(islice(self.data_rows(), done, None))

    def _regular_chunks(self) -> Iterator[pa.Table]:
        line, written = self.header
        reading = arrow_csv.ReadOptions(
            column_names=self.headings,
            skip_rows=line + sum(cell.count("\n") for cell in written),
            encoding=self.encoding.replace("utf_8", "utf8"),
            block_size=max(_BLOCK_BYTES, 1000 * len(written)),
            use_threads=False,
        )
        parsing = arrow_csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True)
        as_text = arrow_csv.ConvertOptions(column_types=dict.fromkeys(self.headings, pa.string()))
        with pa.OSFile(str(self.path)) as file, arrow_csv.open_csv(file, reading, parsing, as_text) as reader:
            for batch in reader:
                chunk = pa.Table.from_batches([batch])
                yield _without_row(_without_row(chunk, [""] * len(written)), written)

    def _lines(self) -> Iterator[str]:
        try:
            with self.path.open(encoding=self.encoding, newline="") as file:
                yield from file
        except UnicodeError:
            raise RequestError(f"{self.path} mixes several encodings. Save it as UTF-8.") from None

    def _find_header(self, wanted: Sequence[str]) -> tuple[str, Row]:
        """csv.Sniffer cannot find the separator below a title, or where cells hold other separators."""
        found = []
        for delimiter in DELIMITERS:
            with suppress(RequestError):  # Under the wrong separator, quotes may look unclosed.
                for row in islice(read_rows(self.path, self._lines(), delimiter), MAX_TITLE_ROWS):
                    found.append((delimiter, row))
        if not found:
            raise RequestError(f"{self.path} has no rows that can be read. Check the path.")
        return max(found, key=lambda each: likeness(each[1][1], wanted))

    def _warn_of_short_rows(self) -> None:
        """Some programs leave out the empty cells at a row's end, but a cell may also have been lost."""
        rows = csv.reader(self._lines(), delimiter=self.delimiter, skipinitialspace=True)
        with suppress(csv.Error):
            for cells in rows:
                if rows.line_num > self.header[0] and 1 < len(cells) < len(self.headings) and any(cells):
                    warn(
                        f"{self.path}, line {rows.line_num} has {len(cells)} cells for {len(self.headings)} "
                        "headings. In such rows, the last columns count as missing."
                    )
                    return

    def _check_quotes(self, chunk: pa.Table, first_row: int) -> None:
        """A quote that is not closed turns the following rows into one cell."""
        whole_row = rf"[\r\n]([^\r\n]*[{self.delimiter}]){{{min(len(self.headings) - 1, 100)}}}"
        for name, cells in zip(self.headings, chunk.columns, strict=True):
            if not _holds(cells, b"\n"):
                continue
            if (row := pc.index(pc.match_substring_regex(cells, whole_row), True).as_py()) >= 0:
                raise RequestError(
                    f"{self.place(first_row + row)}: '{name}' runs on over the next rows. Close its quotes."
                )


def _holds(cells: pa.ChunkedArray, mark: bytes) -> bool:
    """A search of the column's bytes as a whole, which is much faster than one of each cell."""
    return any(mark in bytes(part.buffers()[2] or b"") for part in cells.chunks)


def _has_stray_marks(chunk: pa.Table) -> bool:
    """pyarrow takes a quote after a space for text, and so it does a byte order mark within the file."""
    return _holds(chunk.column(0), codecs.BOM_UTF8) or any(
        _holds(cells, b'"') and pc.any(pc.match_substring_regex(cells, '^ +"')).as_py()
        for cells in chunk.columns
    )


def _without_row(chunk: pa.Table, row: Sequence[str]) -> pa.Table:
    is_same = pa.scalar(True)
    for cells, cell in zip(chunk.columns, row, strict=True):
        is_same = pc.and_(is_same, pc.equal(pc.utf8_trim_whitespace(cells), cell))
        if not pc.any(is_same).as_py():
            return chunk
    return chunk.filter(pc.invert(is_same))
