"""From a column's values to the model's inputs. Training and prediction both go through here."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from runner.data.sources.tables.headings import folded
from runner.data.sources.targets import MARKS
from runner.records.table_encoding import ColumnEncoding, Cycle

_DAY = 86_400
SECONDS: dict[Cycle, float] = {"year": 365.2425 * _DAY, "week": 7 * _DAY, "day": _DAY}
# The number of a category that has no name, because it is rare or was not seen in training.
OTHER = -1


@dataclass(frozen=True)
class Values:
    # Numbers, seconds since 1970, or positions in `names`, as float64. NaN where the cell is missing.
    numbers: np.ndarray
    names: Sequence[str] = ()

    def take(self, rows: np.ndarray) -> "Values":
        return Values(self.numbers[rows], self.names)

    def as_target(self) -> np.ndarray:
        """Numbers, or else text that is empty where the cell is missing."""
        if not self.names:
            return self.numbers
        # The cells share their strings. An array of text would give each the room of the longest.
        places = np.nan_to_num(self.numbers, nan=-1).astype(np.int64)
        return np.asarray(np.array([*self.names, ""], object)[places])


def write_features(column: ColumnEncoding, values: Values, out: np.ndarray) -> None:
    """`out` has a row for each value and `column.width` columns, and comes filled with zeros."""
    numbers = values.numbers
    is_missing = np.isnan(numbers)
    if column.marks_missing:
        out[:, -1] = is_missing
    if column.kind == "categories":
        rows = np.flatnonzero(~is_missing)
        known = np.array([*positions(values.names, column.categories), OTHER])[numbers[rows].astype(np.int64)]
        out[rows[known != OTHER], known[known != OTHER]] = 1
        if column.has_other:
            out[rows[known == OTHER], len(column.categories)] = 1
        return
    out[:, 0] = np.where(is_missing, 0, (numbers - column.mean) / column.std)
    for number, cycle in enumerate(column.cycles):
        angle = numbers % SECONDS[cycle] * (2 * np.pi / SECONDS[cycle])
        out[:, 1 + 2 * number] = np.where(is_missing, 0, np.sin(angle))
        out[:, 2 + 2 * number] = np.where(is_missing, 0, np.cos(angle))


def positions(names: Sequence[str], categories: Sequence[str]) -> list[int]:
    """Each name's place among the categories, by its spelling or else by its value."""
    spelled = {folded(category): number for number, category in enumerate(categories)}
    is_flag = len(categories) <= 2
    valued = {_value(category, is_flag): number for number, category in enumerate(categories)}
    return [spelled.get(folded(name), valued.get(_value(name, is_flag), OTHER)) for name in names]


def _value(name: str, is_flag: bool) -> object:
    """Programs save one value as 7, 7.0 or 007, and a flag as True, yes or 1."""
    name = folded(name)
    if is_flag and name in MARKS:
        return Decimal(MARKS[name])
    return Decimal(name) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", name) else name
