"""Encoding new rows as a trial's training rows were, from a data frame or from a file of any length."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from runner.data.sources.tables import cells as reading
from runner.data.sources.tables.features import OTHER, Values, positions, write_features
from runner.data.sources.tables.files import open_table
from runner.data.sources.tables.headings import find_columns, name_columns, quoted
from runner.data.sources.tables.json_lines import JsonLines
from runner.data.sources.tables.numbers import find_unit, is_currency
from runner.data.sources.tables.table import Table, WrittenTable
from runner.data.sources.targets import Place
from runner.errors import RequestError, warn
from runner.records.table_encoding import ColumnEncoding, Spelling, TableEncoding

_NEEDED = "The model was trained with it: add it, even if its cells are empty."


@dataclass(frozen=True)
class Rows:
    # The number of the first among the table's rows of data, from 0.
    start: int
    inputs: np.ndarray
    # By the names in training, if they were asked for: float64 that is NaN where the cell is missing, or
    # text that is empty there. A class is spelled as it was in training.
    targets: dict[str, np.ndarray]
    # How a message refers to one of these rows, counted from 0.
    place: Place


def encode(frame: Any, encoding: TableEncoding) -> np.ndarray:
    """The float32 inputs for a pandas or pyarrow table, a dict of columns, or a list of dicts.

    A row's inputs depend on that row alone. Text is read as it was spelled in training.
    """
    given = _columns_of(frame)
    headings = name_columns("The table", list(map(str, given)))
    found = find_columns("The table", headings, [column.name for column in encoding.columns], _NEEDED)
    by_heading = dict(zip(headings, given.values(), strict=True))
    columns = [_as_arrow(by_heading[heading]) for heading in found]
    if len(set(map(len, columns))) > 1:
        raise RequestError("The table's columns differ in length. Give each a cell for every row.")
    return _inputs(columns, encoding.columns, encoding.missing, lambda row: f"Row {row}", set())


def read_rows(
    source: Path | Table, encoding: TableEncoding, with_targets: bool = False, sheet: str | None = None
) -> Iterator[Rows]:
    """A table's rows in order, a chunk at a time. It may spell numbers and dates unlike the trained one."""
    columns = [*encoding.columns, *(encoding.targets if with_targets else ())]
    names, count = [column.name for column in columns], len(encoding.columns)
    table = open_table(source, names, sheet) if isinstance(source, Path) else source
    found = find_columns(table.source, table.headings, names[:count], _NEEDED)
    found += find_columns(table.source, table.headings, names[count:], "Scores need the true values.")
    if isinstance(table, WrittenTable | JsonLines):
        columns = _respelled(table, found, columns, encoding.missing)
    start, warned = 0, set[str]()
    for chunk in table.chunks(found):

        def place(row: int, start: int = start) -> str:
            return table.place(start + row)

        targets = {
            column.name: _target(column, _values(column, cells, encoding.missing, place))
            for column, cells in zip(columns[count:], chunk.columns[count:], strict=True)
        }
        inputs = np.empty((len(chunk), 0), np.float32)  # A text model reads its own columns.
        if count:
            inputs = _inputs(chunk.columns[:count], columns[:count], encoding.missing, place, warned)
        yield Rows(start, inputs, targets, place)
        start += len(chunk)


def _inputs(
    cells: Sequence[Any],
    columns: Sequence[ColumnEncoding],
    missing: Sequence[str] | None,
    place: Place,
    warned: set[str],
) -> np.ndarray:
    """`warned` gathers the columns whose new categories have been reported."""
    ends = np.cumsum([column.width for column in columns])
    inputs = np.zeros((len(cells[0]), ends[-1]), np.float32)
    for column, given, end in zip(columns, cells, ends, strict=True):
        values = _values(column, given, missing, place)
        write_features(column, values, inputs[:, end - column.width : end])
        if column.name not in warned and (new := _new_categories(column, values)):
            warned.add(column.name)
            warn(
                f"'{column.name}' has {quoted(new)}, which the model has not learned. "
                f"It knows {quoted(column.categories)}."
            )
    return inputs


def _new_categories(column: ColumnEncoding, values: Values) -> list[str]:
    """Where training had rare ones too, some more are expected. Then only a column of nothing else counts."""
    names = list(filter(None, values.names))
    new = [name for name, n in zip(names, positions(names, column.categories), strict=True) if n == OTHER]
    return new if not column.has_other or len(new) == len(names) else []


def _values(column: ColumnEncoding, given: Any, missing: Sequence[str] | None, place: Place) -> Values:
    try:
        cells = reading.tidy(given, column.kind, missing)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise RequestError(f"'{column.name}' holds {given.type}. Give it {column.kind}.") from None
    if column.kind == "categories":
        coded = cells.dictionary_encode()
        codes = coded.indices.cast(pa.float64()).to_numpy(zero_copy_only=False)
        return Values(codes, coded.dictionary.to_pylist() or [""])
    numbers = reading.read_values(cells, column.kind, column.spelling, column.unit)
    if (rows := reading.unreadable(cells, numbers)).size:
        raise RequestError(f"{reading.bad_cell(column, cells, rows, place)} Correct it, or leave it empty.")
    return Values(numbers)


def _target(column: ColumnEncoding, values: Values) -> np.ndarray:
    known = positions(values.names, column.categories)
    names = [
        name if n == OTHER else column.categories[n] for name, n in zip(values.names, known, strict=True)
    ]
    return Values(values.numbers, names).as_target()


def _respelled(
    table: Table, headings: list[str], columns: list[ColumnEncoding], missing: Sequence[str] | None
) -> list[ColumnEncoding]:
    """The columns as this table spells them. That takes a pass of its own, or chunks could disagree."""
    columns, start = list(columns), 0
    shown: dict[int, Spelling] = {}
    alike: dict[int, Spelling | None] = {}
    doubts: dict[int, tuple[int, str]] = {}
    for chunk in table.chunks(headings):
        for number, column in enumerate(columns):
            if column.kind == "categories" or number in shown:
                continue
            cells = reading.tidy(chunk.column(number), column.kind, missing)
            if column.kind == "numbers" and not column.unit:
                unit = find_unit(reading.sample(cells).to_pylist())
                # Only a currency is taken for granted: the model may have learned 12% as 12 or as 0.12.
                if is_currency(unit):
                    column = columns[number] = column.model_copy(update={"unit": unit})
            readings = reading.best_readings(cells, column.kind, column.unit)
            if (row := reading.first_doubt(readings)) is not None:
                doubts.setdefault(number, (start + row, cells[row].as_py()))
            elif len(readings) == 1 and (spelling := next(iter(readings))):
                shown[number] = spelling
            elif len(readings) > 1 and not column.spelling:  # Such as 01/01/2024, which either reads alike.
                alike[number] = next(iter(readings))
        start += len(chunk)

    spellings = alike | shown
    for number, (row, cell) in doubts.items():
        if number not in shown:
            column = columns[number]
            settled = reading.settle(column, cell, shown.values(), suggests_comma=True) or column.spelling
            if not (settled := settled or reading.settle(column, cell, (), table.suggests_decimal_comma)):
                fix = "Write numbers as 1234.5, and dates as 2024-12-31."
                raise reading.in_doubt(column, cell, table.place(row), fix)
            spellings[number] = settled
    return [
        column.model_copy(update={"spelling": spellings.get(number, column.spelling)})
        for number, column in enumerate(columns)
    ]


def _columns_of(frame: Any) -> Mapping[Any, Any]:
    if isinstance(frame, pa.Table | pa.RecordBatch):
        return dict(zip(frame.schema.names, frame.columns, strict=True))
    if hasattr(frame, "items"):
        return dict(frame.items())
    if isinstance(frame, Sequence) and all(isinstance(row, Mapping) for row in frame):
        keys = dict.fromkeys(key for row in frame for key in row)
        return {key: [row.get(key) for row in frame] for key in keys}
    raise RequestError("The model was trained on a table. Give a DataFrame, or a dict for each row.")


def _as_arrow(cells: Any) -> Any:
    if isinstance(cells, pa.Array | pa.ChunkedArray):
        return cells
    if isinstance(cells, str) or not hasattr(cells, "__len__"):
        cells = [cells]
    try:
        return pa.array(cells, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):  # Such as numbers with a "?" among them.
        return pa.array([None if cell is None else str(cell) for cell in cells], pa.string())
