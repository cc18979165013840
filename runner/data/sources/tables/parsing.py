"""Telling from a whole column what it holds, and reading it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.sources.tables import cells as reading
from runner.data.sources.tables.features import OTHER, Values
from runner.data.sources.tables.numbers import find_unit, is_currency
from runner.data.sources.tables.roles import Roles
from runner.data.sources.tables.table import Table
from runner.data.sources.tables.transposing import Transposed
from runner.errors import RequestError, warn
from runner.records.table_encoding import ColumnFormat, ColumnKind, Spelling
from runner.spec.table import TableOptions

# Numbers with a few words among them are categories if they are this few, as in 0, 1, 2 and "3+".
_FEW_VALUES = 12
_MIN_WORDS_OF_TEXT = 4
_FIXES = {
    "numbers": "Add dataset.decimal=point if a comma parts the thousands, or else dataset.decimal=comma.",
    "dates": "Add dataset.dates=day_first or dataset.dates=month_first.",
}

Parsed = tuple[ColumnFormat, Values]


class _Doubt(NamedTuple):
    column: ColumnFormat
    row: int
    cell: str
    suggests_thousands: bool


@dataclass(frozen=True)
class Parser:
    table: Table
    roles: Roles
    options: TableOptions

    def parse(self, transposed: Transposed, names: Sequence[str]) -> Iterator[Parsed]:
        """A column that allows two spellings comes last, once the others have shown the table's own."""
        shown, doubts = set(), []
        for name in names:
            parsed = self._column(name, transposed.column(name))
            if isinstance(parsed, _Doubt):
                doubts.append(parsed)
            elif parsed is not None:
                shown.add(parsed[0].spelling)
                yield parsed
        for column, row, cell, suggests_thousands in doubts:
            suggests_comma = suggests_thousands or self.table.suggests_decimal_comma
            column.spelling = reading.settle(column, cell, shown, suggests_comma)
            if column.spelling is None:
                raise reading.in_doubt(column, cell, self.table.place(row), _FIXES[column.kind])
            cells = reading.tidy(transposed.column(column.name), column.kind, self.options.missing)
            yield column, Values(reading.read_values(cells, column.kind, column.spelling, column.unit))

    def _column(self, name: str, given: pa.ChunkedArray) -> Parsed | _Doubt | None:
        if not _is_plain(given.type, may_be_list=name in self.roles.targets):
            if name in self.roles.required:
                raise RequestError(f"'{name}' holds {given.type}. Choose a column of numbers or of names.")
            warn(f"'{name}' is left out: it holds {given.type}, and not one value in a cell.")
            return None
        if name not in self.roles.categories:
            cells = reading.tidy(given, reading.kind_of_type(given) or "numbers", self.options.missing)
            if (column := _guess_format(name, cells)) and (parsed := self._amounts(column, cells)):
                return parsed
        return self._categories(name, reading.tidy(given, "categories", self.options.missing))

    def _amounts(self, column: ColumnFormat, cells: pa.Array) -> Parsed | _Doubt | None:
        """Numbers or dates. None if the cells turn out to be categories."""
        chosen = self.options.decimal if column.kind == "numbers" else self.options.dates
        readings: dict[Spelling | None, np.ndarray] = (
            {chosen: reading.read_values(cells, column.kind, chosen, column.unit)}
            if chosen
            else reading.best_readings(cells, column.kind, column.unit)
        )
        column.spelling, values = next(iter(readings.items()))
        if (rows := reading.unreadable(cells, values)).size:
            problem = reading.bad_cell(column, cells, rows, self.table.place)
            if _are_mistakes(cells, rows):
                raise RequestError(
                    f"{problem} Correct it, or list it in dataset.missing. If the column holds names or "
                    "codes, list it in dataset.categories."
                )
            warn(f"{problem} So '{column.name}' is read as categories.")
            return None
        if column.kind == "numbers" and (code := _first_code(cells, values)):
            warn(f"'{column.name}' has codes such as {code}, so it is read as categories and not as numbers.")
            return None
        if (row := reading.first_doubt(readings)) is not None:
            return _Doubt(column, row, cells[row].as_py(), _suggests_thousands(column, readings))
        if column.kind == "numbers" and not reading.kind_of_type(cells):
            self._warn_of_other_meanings(column, cells, values)
        return column, Values(values)

    def _warn_of_other_meanings(self, column: ColumnFormat, cells: pa.Array, values: np.ndarray) -> None:
        if column.unit and not is_currency(column.unit):
            is_bare = pc.invert(pc.match_substring(cells, column.unit)).fill_null(False)
            if (rows := np.flatnonzero(is_bare.to_numpy(zero_copy_only=False) & (values != 0))).size:
                warn(
                    f"{self.table.place(int(rows[0]))}: '{column.name}' is '{cells[rows[0]]}', without the "
                    f"{column.unit} of other cells. It is read as {values[rows[0]]:g} {column.unit}."
                )
        is_guess = not (self.options.decimal or self.table.suggests_decimal_comma or column.unit)
        may_be_labels = is_guess and column.spelling == "comma" and self.roles.targets == [column.name]
        if may_be_labels and not pc.all(pc.match_substring(cells, ",")).as_py():
            warn(f"'{column.name}' is read with decimal commas. If it lists labels, add task=multilabel.")

    def _categories(self, name: str, cells: pa.Array) -> Parsed | None:
        coded = cells.dictionary_encode()
        spellings, is_required = coded.dictionary, name in self.roles.required
        if not is_required and _is_free_text(cells, len(spellings)):
            warn(f"'{name}' is left out: it holds free text, which cannot be read as categories.")
            return None
        keys = pc.utf8_lower(pc.utf8_normalize(pc.replace_substring_regex(spellings, r"\s+", " "), "NFC"))
        keys = pc.replace_substring_regex(keys, r"^(-?\d+)\.0$", r"\1")
        category = pc.rank(keys, tiebreaker="dense").to_numpy().astype(np.int64) - 1
        spelled = coded.indices.fill_null(-1).to_numpy()
        uses = np.bincount(spelled[spelled >= 0], minlength=len(spellings))
        # Each category is called by its most common spelling.
        by_use = np.lexsort((-uses, category))
        is_first = np.diff(category[by_use], prepend=-1) > 0
        if not is_first.all():
            usual, other = spellings.take(by_use[np.argmin(is_first) - 1 :][:2]).to_pylist()
            warn(f"In '{name}', spellings such as '{usual[:60]}' and '{other[:60]}' count as one.")
        # Most of the names in a column of IDs would be stored only to be dropped when the encoding is fitted.
        is_named = np.bincount(category, uses) > (0 if is_required else 1)
        numbers = np.where(is_named, np.cumsum(is_named) - 1, OTHER)[category]
        names = spellings.take(by_use[is_first][is_named]).to_pylist() if name != self.roles.group else []
        return ColumnFormat(name=name, kind="categories"), Values(np.append(numbers, np.nan)[spelled], names)


def _suggests_thousands(column: ColumnFormat, readings: dict[Spelling | None, np.ndarray]) -> bool:
    """Whether 1.200 stands beside 950, or is a price. Measurements would all have their three decimals."""
    first, second = readings.values()
    undotted = np.count_nonzero((first == second) & (np.abs(first) >= 100))
    return column.kind == "numbers" and (is_currency(column.unit) or bool(undotted > 1))


def _is_plain(kind: pa.DataType, may_be_list: bool) -> bool:
    if may_be_list and (pa.types.is_list(kind) or pa.types.is_large_list(kind)):
        return _is_plain(kind.value_type, False) and not pa.types.is_floating(kind.value_type)
    is_binary = "binary" in str(kind) or isinstance(kind, pa.BaseExtensionType)
    return not (pa.types.is_nested(kind) or is_binary)


def _guess_format(name: str, cells: pa.Array) -> ColumnFormat | None:
    """Numbers or dates, if at least half of the cells are."""
    if kind := reading.kind_of_type(cells):
        return ColumnFormat(name=name, kind=kind)
    some = reading.sample(cells)
    kinds: tuple[ColumnKind, ...] = ("numbers", "dates")
    for kind in kinds:
        unit = find_unit(some.to_pylist()) if kind == "numbers" else ""
        values = next(iter(reading.best_readings(some, kind, unit).values()))
        if 2 * len(reading.unreadable(some, values)) < max(1, len(some)):
            return ColumnFormat(name=name, kind=kind, unit=unit)
    return None


def _are_mistakes(cells: pa.Array, rows: np.ndarray) -> bool:
    """Whether these cells spoil a column of amounts, rather than show it to be one of codes."""
    odd = cells.take(rows)
    if reading.kind_of_type(cells):
        return True
    if len(cells.unique()) <= _FEW_VALUES and len(rows) > 1:
        return False
    some = odd[:100].to_pylist()
    is_other_notation = all(re.fullmatch(r"[\W\d]+", cell) for cell in some)
    return is_other_notation or len(odd.unique()) <= 3 or 20 * len(rows) <= len(cells)


def _first_code(cells: pa.Array, values: np.ndarray) -> str | None:
    """A whole number with a leading zero, as postal codes have, in a column of digits alone."""
    if reading.kind_of_type(cells) or (values[:100] % 1 > 0).any():
        return None
    padded = cells.filter(pc.and_(pc.starts_with(cells, "0"), pc.greater(pc.binary_length(cells), 1)))
    return str(padded[0].as_py()) if len(padded) and pc.all(pc.ascii_is_decimal(cells)).as_py() else None


def _is_free_text(cells: pa.Array, different: int) -> bool:
    words = [len(cell.split()) for cell in reading.sample(cells).to_pylist()]
    is_varied = 2 * different > len(cells) - cells.null_count
    return is_varied and bool(np.mean(words) >= _MIN_WORDS_OF_TEXT)
