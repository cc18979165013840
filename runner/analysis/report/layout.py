"""Chooses which swept key is the x axis, which sets the colours, and which get a chart per value."""

from collections.abc import Sequence
from dataclasses import dataclass

from runner.analysis.comparison import Comparison, Row

MAX_COLOURS = 12
_MAX_CHARTS = 12


@dataclass(frozen=True)
class Grid:
    x_key: str
    colour_key: str | None
    facet_keys: list[str]


def plotted_keys(comparison: Comparison) -> list[str]:
    """The swept keys that vary, without those that only follow from them, such as an optimizer's lr."""
    rows = comparison.rows
    varying = [key for key in comparison.keys if len(values_of(key, rows)) > 1]
    swept = [key for key in varying if key in comparison.sweeps[0].record.keys]
    return swept if len({row.describe(swept) for row in rows}) == len(rows) else varying


def values_of(key: str, rows: Sequence[Row]) -> list[str]:
    ordered = sorted(rows, key=lambda row: row.settings[key]) if is_numeric(key, rows) else rows
    return list(dict.fromkeys(row.value(key) for row in ordered))


def is_numeric(key: str, rows: Sequence[Row]) -> bool:
    return all(type(row.settings.get(key)) in (int, float) for row in rows)


def as_grid(keys: Sequence[str], rows: Sequence[Row]) -> Grid | None:
    """None if no key is numeric, if there would be too many charts, or if each line has one point."""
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
        Grid(x_key, colour_key, facet_keys) if len(charts) <= _MAX_CHARTS and len(lines) < len(rows) else None
    )
