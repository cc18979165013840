"""Reading a column's cells once it is known what they hold, and settling how they are spelled."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from runner.data.sources.tables.dates import as_seconds, depends_on_order, parse_dates
from runner.data.sources.tables.numbers import contains, parse_numbers
from runner.data.sources.targets import Place
from runner.errors import RequestError
from runner.records.table_encoding import ColumnFormat, ColumnKind, Spelling

SPELLINGS: dict[ColumnKind, tuple[Spelling, Spelling]] = {
    "numbers": ("point", "comma"),
    "dates": ("day_first", "month_first"),
}
_MISSING = ("NA", "N/A", "#N/A", "<NA>", "NaN", "NaT", "null", "?", "\\N")
# Among names, these may well be meant: a house whose garage is "None".
_MISSING_NUMBER = (*_MISSING, "None", "n.a.", "missing", "-", "--", "\u2013", "\u2014", ".")
_SAMPLE = 300


def kind_of_type(cells: pa.Array) -> ColumnKind | None:
    """None for text, which may hold anything."""
    kind = cells.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return "numbers"
    return "dates" if pa.types.is_timestamp(kind) or pa.types.is_date(kind) else None


def tidy(cells: pa.Array | pa.ChunkedArray, kind: ColumnKind, missing: Sequence[str] | None) -> pa.Array:
    """Cells of this kind's own type, or else text without spaces around it. Missing ones are null."""
    if isinstance(cells, pa.ChunkedArray):
        # Plain strings hold at most 2 GB in one piece.
        cells = (cells.cast(pa.large_string()) if pa.types.is_string(cells.type) else cells).combine_chunks()
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if kind_of_type(cells) == kind == "numbers":
        cells = cells.cast(pa.float64(), safe=False)
        return _without(cells, [np.nan, *parse_numbers(pa.array(missing or (), pa.string()), False)])
    if kind_of_type(cells) == kind:
        return cells
    if pa.types.is_list(cells.type) or pa.types.is_large_list(cells.type):
        cells = pc.binary_join(cells.cast(pa.list_(pa.string())), ";")
    if missing is None:
        usual = _MISSING if kind == "categories" else _MISSING_NUMBER
        missing = [spell(word) for word in usual for spell in (str, str.lower, str.upper, str.title)]
    else:
        missing = [spelling for word in missing for spelling in _with_decimals(word)]
    text = cells.cast(pa.large_string())
    # Trimming copies every cell, and most columns of numbers have no space anywhere.
    content = np.frombuffer(text.buffers()[2] or b"", np.int8)
    has_spaces = content.min(initial=127) <= ord(" ")  # As int8, the bytes of Unicode's spaces are negative.
    return _without(pc.utf8_trim_whitespace(text) if has_spaces else text, ["", *missing])


def _with_decimals(word: str) -> list[str]:
    """In a column of fractions, -999 is saved as -999.0 or -999,00."""
    if not (whole := re.fullmatch(r"(-?\d+)(\.0+)?", word)):
        return [word]
    # Three zeros could be thousands.
    return [
        word,
        whole[1],
        *(whole[1] + mark + "0" * count for mark in ".," for count in (1, 2, *range(4, 19))),
    ]


def sample(cells: pa.Array) -> pa.Array:
    """Some cells from all over a column."""
    filled = cells.drop_null()
    return filled.take(np.arange(0, len(filled), max(1, len(filled) // _SAMPLE)))


def read_values(cells: pa.Array, kind: ColumnKind, spelling: Spelling | None, unit: str) -> np.ndarray:
    """The numbers or seconds of tidy cells. NaN for those that are missing or cannot be read."""
    if kind_of_type(cells) == "numbers":
        return cells.to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]
    if kind_of_type(cells) == "dates":
        return as_seconds(cells)
    if kind == "numbers":
        return parse_numbers(cells, spelling == "comma", unit)
    return parse_dates(cells, None if spelling is None else spelling == "day_first")


def unreadable(cells: pa.Array, values: np.ndarray) -> np.ndarray:
    """The rows whose cell is there, but gave no finite value."""
    return np.flatnonzero(~np.isfinite(values) & cells.is_valid().to_numpy(zero_copy_only=False))


def best_readings(cells: pa.Array, kind: ColumnKind, unit: str) -> dict[Spelling | None, np.ndarray]:
    """The values under each spelling that leaves the fewest cells unread. Under None, if it is all one."""
    if kind_of_type(cells) or not (
        contains(cells, ".") or contains(cells, ",") if kind == "numbers" else depends_on_order(cells)
    ):
        return {None: read_values(cells, kind, None, unit)}
    some = sample(cells)
    misses = {each: len(unreadable(some, read_values(some, kind, each, unit))) for each in SPELLINGS[kind]}
    likely, other = sorted(misses, key=misses.__getitem__)
    first = read_values(cells, kind, likely, unit)
    if (first_misses := len(unreadable(cells, first))) < misses[other]:
        return {likely: first}
    second = read_values(cells, kind, other, unit)
    if first_misses != (second_misses := len(unreadable(cells, second))):
        return {likely: first} if first_misses < second_misses else {other: second}
    return {likely: first, other: second}


def first_doubt(readings: dict[Spelling | None, np.ndarray]) -> int | None:
    """The first row that two spellings read differently."""
    with suppress(ValueError, IndexError):
        first, second = readings.values()
        return int(np.flatnonzero(np.abs(first - second) > 0)[0])
    return None


def settle(
    column: ColumnFormat, cell: str, shown: Collection[Spelling | None], suggests_comma: bool
) -> Spelling | None:
    """The spelling of a column that allows both, from those `shown` by the table's other columns."""
    if len(known := [each for each in SPELLINGS[column.kind] if each in shown]) == 1:
        return known[0]
    return "point" if column.kind == "numbers" and "," not in cell and not suggests_comma else None


def bad_cell(column: ColumnFormat, cells: pa.Array, rows: np.ndarray, place: Place) -> str:
    """The start of a message about the cells in `rows`, which cannot be read."""
    unit = f" {column.unit}" if column.unit[:1].isalpha() else column.unit
    like = {
        "point": f"a number such as 1234.5{unit}",
        "comma": f"a number such as 1234,5{unit}",
        "day_first": "a date such as 31/12/2024",
        "month_first": "a date such as 12/31/2024",
        None: f"a number such as 12{unit}" if column.kind == "numbers" else "a date such as 2024-12-31",
    }[column.spelling]
    others = f" So are {len(rows) - 1:,} more." if len(rows) > 1 else ""
    row = int(rows[0])
    return f"{place(row)}: '{column.name}' is '{str(cells[row].as_py())[:60]}', not {like}.{others}"


def in_doubt(column: ColumnFormat, cell: str, place: str, fix: str) -> RequestError:
    readings = (
        "be below or above a thousand" if column.kind == "numbers" else "begin with the day or the month"
    )
    return RequestError(f"{place}: '{column.name}' is '{cell}', which could {readings}. {fix}")


def _without(cells: pa.Array, missing: Sequence[object]) -> pa.Array:
    is_missing = pc.is_in(cells, pa.array(missing, cells.type))
    return pc.if_else(is_missing, None, cells) if is_missing.true_count else cells
