"""A table that is read in chunks of rows, whatever holds it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, zip_longest

import pyarrow as pa
import pyarrow.compute as pc

from runner.data.sources.tables.headings import name_columns
from runner.data.sources.tables.rows import Row
from runner.errors import RequestError, warn

CHUNK_CELLS = 500_000
_MAX_FOOTER_ROWS = 10
_TOTAL = re.compile(r"((grand|sub) ?)?(totals?|totale|totaal|sum|summe|gesamt|average|mean):?", re.IGNORECASE)
_SUBTOTAL = r"^\s*((grand|sub)[ -]?)?totals?:?\s*$"


class Table(ABC):
    # How messages refer to it.
    source: str
    headings: list[str]
    # Whether it is saved as in the places where 1.234 is above a thousand.
    suggests_decimal_comma = False
    # The columns that it declares to be categories.
    known_categories: Sequence[str] = ()
    # Where each of its own training, validation and test sets starts and stops.
    parts: Mapping[str, tuple[int, int]] = {}

    @abstractmethod
    def expected_rows(self) -> int:
        """An estimate that is quick to make."""

    @abstractmethod
    def chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """These columns of all rows of data."""

    def texts(self, columns: Sequence[str]) -> dict[str, list[str]]:
        cells: dict[str, list[str]] = {name: [] for name in columns}
        for chunk in self.chunks(columns):
            for name, column in zip(columns, chunk.columns, strict=True):
                if pa.types.is_nested(column.type) or pa.types.is_binary(column.type):
                    raise RequestError(f"'{name}' holds {column.type}, not text. Correct dataset.text.")
                cells[name] += map(as_text, column.to_pylist())
        return cells

    def place(self, row: int) -> str:
        """How a message refers to a row of data, which is counted from 0."""
        return f"{self.source}, row {row}"

    @property
    def chunk_rows(self) -> int:
        return CHUNK_CELLS // max(1, len(self.headings))


class WrittenTable(Table):
    """A table laid out for people. Its cells are text, and it may have a title, empty rows and totals."""

    row_word = "line"

    def __init__(self, source: str, header: Row, wanted: Sequence[str]) -> None:
        self.source, self.header, self._has_totals = source, header, False
        self.headings = name_columns(source, header[1], wanted)

    @abstractmethod
    def all_rows(self) -> Iterator[Row]:
        """Every row that is not empty, as `trimmed` gives it."""

    def chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        held, done = None, 0
        for chunk in filter(len, self.text_chunks()):
            if held is not None and len(chunk) <= _MAX_FOOTER_ROWS:  # A footer may span two chunks.
                chunk = pa.concat_tables([held, chunk])
            elif held is not None:
                yield self._checked_for_totals(held, done).select(columns)
                done += len(held)
            held = chunk
        if held is not None:
            yield self._checked_for_totals(self._without_footer(held, done), done).select(columns)

    def place(self, row: int) -> str:
        """This reads the table again, which spares the fast reader from counting lines."""
        line, _ = next(islice(self.data_rows(), row, None))
        return f"{self.source}, {self.row_word} {line}"

    def data_rows(self) -> Iterator[Row]:
        first, headings = self.header
        for line, cells in self.all_rows():
            # The headings come again where two files were joined.
            if line > first and cells != headings:
                yield line, cells

    def text_chunks(self) -> Iterator[pa.Table]:
        return self.gather(self.data_rows())

    def gather(self, rows: Iterable[Row]) -> Iterator[pa.Table]:
        checked = map(self._checked, rows)
        while block := list(islice(checked, self.chunk_rows)):
            columns = islice(zip_longest(self.headings, *block, fillvalue=""), len(self.headings))
            yield pa.table({name: pa.array(cells, pa.string()) for name, *cells in columns})

    def _checked(self, row: Row) -> list[str]:
        line, cells = row
        if len(cells) > len(self.headings):
            raise RequestError(
                f"{self.source}, {self.row_word} {line} has {len(cells)} cells for {len(self.headings)} "
                f"headings, the last being '{cells[-1][:60]}'. Give each column a heading, and put quotes "
                "around a cell that holds the separator."
            )
        return cells

    def _checked_for_totals(self, chunk: pa.Table, first_row: int) -> pa.Table:
        """Above the end, such a row may be data, so it stays."""
        if not self._has_totals and len(chunk):
            labels = chunk.column(0)
            row = pc.index(pc.match_substring_regex(labels, _SUBTOTAL, ignore_case=True), True).as_py()
            if row >= 0:
                self._has_totals = True
                warn(
                    f"{self.place(first_row + row)} ('{labels[row]}') is read as data. "
                    "If such rows add up others, remove them."
                )
        return chunk

    def _without_footer(self, chunk: pa.Table, first_row: int) -> pa.Table:
        for _ in range(min(_MAX_FOOTER_ROWS, len(chunk) - 1)):
            last = [(column, column[-1].as_py().strip()) for column in chunk.columns]
            filled = [(column, cell) for column, cell in last if cell]
            column, label = filled[0]
            is_note = len(filled) == 1 < len(last) - 1 and last[0][1] and re.search(r"[^\W\d]{2}", label)
            if not (is_note or _TOTAL.fullmatch(label)) or column.to_pylist().count(label) > 1:
                break
            chunk = chunk.slice(0, len(chunk) - 1)
            what = "a note" if is_note else "a row of totals"
            warn(f"{self.place(first_row + len(chunk))} ('{label[:60]}') is left out as {what}.")
        return chunk


def as_cell(value: object) -> str:
    """A value from a file whose cells each have their own type, as text that is read back the same."""
    if isinstance(value, list):
        return ";".join(map(as_cell, value))
    if not isinstance(value, float):
        return "" if value is None else str(value)
    text = repr(value).removesuffix(".0")
    # With a fourth decimal, 1.234 cannot be taken for a number above a thousand.
    return text + "0" if re.search(r"\.\d{3}$", text) else text


def as_text(value: object) -> str:
    """A cell for a text model. Its line breaks do not depend on the system that saved the file."""
    return as_cell(value).replace("\r\n", "\n")
