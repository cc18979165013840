"""Chooses which swept key is the x axis, which sets the colours, and which get a chart per value."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from runner.analysis.comparison import Comparison, Row
from runner.analysis.report.drawing import spans_decades

MAX_COLOURS = 12
MAX_TICKS = 10
_MAX_CHARTS = 12
_SWEEP_KEY = "sweep"


@dataclass(frozen=True)
class Grid:
    x_key: str
    colour_key: str | None
    facet_keys: list[str]


@dataclass(frozen=True)
class Scale:
    """Where the rows lie along one key."""

    positions: dict[Row, float]
    is_log: bool = False
    is_ordinal: bool = False  # The positions only count the values.


def with_sweep_as_key(comparison: Comparison) -> Comparison:
    """Makes the sweep a setting, so that the charts tell equal settings of several sweeps apart."""
    if len(comparison.sweeps) == 1:
        return comparison
    rows = [replace(row, settings=row.settings | {_SWEEP_KEY: row.letter}) for row in comparison.rows]
    return replace(comparison, rows=rows)


def plotted_keys(comparison: Comparison) -> list[str]:
    """The swept keys that vary, without those that only follow from them, such as an optimizer's lr."""
    rows = comparison.rows
    varying = [key for key in (*comparison.keys, _SWEEP_KEY) if len(values_of(key, rows)) > 1]
    asked = {_SWEEP_KEY, *(key for sweep in comparison.sweeps for key in sweep.record.keys)}
    swept = [key for key in varying if key in asked]
    return swept if len({row.describe(swept) for row in rows}) == len(rows) else varying


def values_of(key: str, rows: Sequence[Row]) -> list[str]:
    ordered = sorted(rows, key=lambda row: row.settings[key]) if is_numeric(key, rows) else rows
    return list(dict.fromkeys(row.value(key) for row in ordered))


def is_numeric(key: str, rows: Sequence[Row]) -> bool:
    return all(type(row.settings.get(key)) in (int, float) for row in rows)


def scale_of(key: str, rows: Sequence[Row]) -> Scale:
    if is_numeric(key, rows):
        positions = {row: row.settings[key] for row in rows}
        numbers = sorted(set(positions.values()))
        positive = [number for number in numbers if number > 0]
        if not (positive and spans_decades(positive, 4)) or _evenly_spaced(numbers):
            return Scale(positions)
        # A log axis has no place for 0, as in weight_decay=0,1e-4,1e-2, so a few such values are counted.
        if positive == numbers or len(numbers) > MAX_TICKS:
            return Scale(positions, is_log=positive == numbers)
    order = {value: position for position, value in enumerate(values_of(key, rows))}
    return Scale({row: order[row.value(key)] for row in rows}, is_ordinal=True)


def _evenly_spaced(numbers: Sequence[float]) -> bool:
    gaps = [after - before for before, after in pairwise(numbers)]
    return len(gaps) > 1 and max(gaps) < 1.5 * min(gaps)


def as_grid(keys: Sequence[str], rows: Sequence[Row]) -> Grid | None:
    """None if no key is numeric, if there would be too many charts, or if the lines have too few points."""
    counts = {key: len(values_of(key, rows)) for key in keys}
    numeric = [key for key in keys if is_numeric(key, rows) and key != "seed"]
    if not numeric:
        return None
    x_key = max(numeric, key=lambda key: (counts[key] > MAX_COLOURS, key == "batch", counts[key]))
    others = [key for key in keys if key != x_key]
    few = [key for key in others if counts[key] <= MAX_COLOURS]
    colour_key = max(few, key=counts.__getitem__, default=None)
    facet_keys = [key for key in others if key != colour_key]
    charts, lines = ({row.describe(some) for row in rows} for some in (facet_keys, others))
    return (
        Grid(x_key, colour_key, facet_keys)
        if len(charts) <= _MAX_CHARTS and 2 * len(lines) <= len(rows)
        else None
    )
