"""Speed and memory against the swept keys, with their intervals."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from matplotlib.axes import Axes

from runner.analysis.comparison import Comparison, Row
from runner.analysis.report import drawing
from runner.analysis.report.arrangement import (
    MAX_COLOURS,
    Grid,
    as_grid,
    is_numeric,
    plotted_keys,
    values_of,
)
from runner.analysis.report.drawing import Chart, Panel

_MAX_BARS = 30
_MAX_TICKS = 10
_LONGEST_LABEL = 36


@dataclass(frozen=True)
class _Measure:
    """A metric of the rows that have it. Every chart of it has the same scale."""

    title: str
    spell: Callable[[float], str]
    means: dict[Row, float]
    margins: dict[Row, float]

    @property
    def is_log(self) -> bool:
        return drawing.spans_decades(list(self.means.values()), 50)

    @property
    def top(self) -> float:
        # The interval of two runs can be wide enough to flatten all else; then it runs off the chart.
        highest = max(mean + self.margins.get(row, 0) for row, mean in self.means.items())
        return 1.08 * min(highest, 1.5 * max(self.means.values())) or 1

    def errors(self, rows: Sequence[Row]) -> list[float] | None:
        return [self.margins.get(row, float("nan")) for row in rows] if self.margins.keys() & rows else None


def setting_charts(comparison: Comparison) -> Panel:
    keys, rows = plotted_keys(comparison), comparison.rows
    measures = [
        *_measure("Samples per second", "samples_per_second", drawing.short_number, rows),
        *_measure("Peak memory", "peak_memory_bytes", drawing.short_bytes, rows),
    ]
    if not keys or not measures:
        return Panel()
    if grid := as_grid(keys, rows):
        return _lines(grid, rows, measures)
    many_words = any(not is_numeric(key, rows) and len(values_of(key, rows)) > _MAX_TICKS for key in keys)
    if len(rows) <= _MAX_BARS or many_words:  # Only down the side is there room for many words.
        return _bars(keys, rows, measures)
    return Panel([_scatter(key, rows, measure) for key in keys for measure in measures])


def _measure(title: str, metric: str, spell: Callable[[float], str], rows: list[Row]) -> Iterator[_Measure]:
    if found := {row: estimate for row in rows if (estimate := row.metric(metric))}:
        margins = {row: margin for row, estimate in found.items() if (margin := estimate.margin) is not None}
        yield _Measure(title, spell, {row: estimate.mean for row, estimate in found.items()}, margins)


def _colouring(key: str | None, rows: list[Row]) -> tuple[dict[Row, str], drawing.Legend]:
    if key is None or len(values := values_of(key, rows)) > MAX_COLOURS:
        return dict.fromkeys(rows, drawing.PALETTE[0]), []
    colours = dict(zip(values, drawing.colours(len(values)), strict=True))
    legend = [(f"{key}={value}", colour) for value, colour in colours.items()]
    return {row: colours[row.value(key)] for row in rows}, legend


def _lines(grid: Grid, rows: list[Row], measures: list[_Measure]) -> Panel:
    colours, legend = _colouring(grid.colour, rows)
    cases: dict[str, dict[str, list[Row]]] = {}
    for row in rows:
        cases.setdefault(row.describe(grid.apart), {}).setdefault(colours[row], []).append(row)
    charts = []
    for case, lines in cases.items():
        for measure in measures:
            axes = drawing.new_axes()
            places = _key_axis(axes, grid.along, rows)
            for colour, line in lines.items():
                if shown := sorted((row for row in line if row in measure.means), key=places.__getitem__):
                    x, y = [places[row] for row in shown], [measure.means[row] for row in shown]
                    axes.errorbar(x, y, measure.errors(shown), fmt="o-", color=colour, ms=4, capsize=3)
                _mark_failures(axes, [places[row] for row in line if row.status != "ok"], colour)
            _measure_axis(axes, measure)
            charts.append(drawing.finish(f"{measure.title}, {case}" if case else measure.title, axes))
    return Panel(charts, legend)


def _scatter(key: str, rows: list[Row], measure: _Measure) -> Chart:
    """For a search, or a grid too large for lines: every row, against one key at a time."""
    axes, shown = drawing.new_axes(), list(measure.means)
    places = _key_axis(axes, key, rows)
    x, y = [places[row] for row in shown], list(measure.means.values())
    axes.errorbar(x, y, measure.errors(shown), fmt="o", color=drawing.PALETTE[0], ms=3.5, alpha=0.6, lw=0.8)
    _mark_failures(axes, [places[row] for row in rows if row.status != "ok"], drawing.PALETTE[0])
    _measure_axis(axes, measure)
    return drawing.finish(f"{measure.title} by {key}", axes)


def _bars(keys: list[str], rows: list[Row], measures: list[_Measure]) -> Panel:
    colours, legend = _colouring(keys[-1] if len(keys) > 1 else None, rows)
    labels = [drawing.shortened(", ".join(map(row.value, keys)), _LONGEST_LABEL) for row in rows]
    places, charts = {row: place for place, row in enumerate(rows)}, []
    for measure in measures:
        axes = drawing.new_axes(0.3 + 0.24 * len(rows), left=0.3 + 0.075 * max(map(len, labels)))
        shown = list(measure.means)
        axes.barh(
            [places[row] for row in shown],
            list(measure.means.values()),
            height=0.65,
            xerr=measure.errors(shown),
            color=[colours[row] for row in shown],
            capsize=3,
        )
        for row in rows:
            if row.status != "ok":
                axes.text(0, places[row], f" {row.status}", va="center", color="#b3261e")
        axes.set_yticks(range(len(rows)), labels)
        axes.set(xlim=(0, measure.top), ylim=(len(rows) - 0.4, -0.6))
        axes.grid(axis="x")
        drawing.set_ticks(axes.xaxis, measure.spell, most=4)
        charts.append(drawing.finish(f"{measure.title} by {', '.join(keys)}", axes))
    return Panel(charts, legend)


def _key_axis(axes: Axes, key: str, rows: list[Row]) -> dict[Row, float]:
    """Lay the key along the bottom, and return each row's place there."""
    values = values_of(key, rows)
    places: dict[Row, float]
    if is_numeric(key, rows):
        places = {row: row.settings[key] for row in rows}
        if drawing.spans_decades(list(places.values()), 4) and not _evenly_spaced(set(places.values())):
            axes.set_xscale("log")
    else:
        order = {value: place for place, value in enumerate(values)}
        places = {row: order[row.value(key)] for row in rows}
    ticks = {place: row.value(key) for row, place in places.items()}
    axes.update_datalim([(min(ticks), 1), (max(ticks), 1)], updatey=False)
    axes.autoscale_view()
    drawing.set_ticks(axes.xaxis, drawing.short_number, whole=all(type(place) is int for place in ticks))
    if not is_numeric(key, rows) or (len(ticks) <= _MAX_TICKS and max(map(len, values)) <= 7):
        room = max(3, 60 // len(ticks))
        axes.set_xticks(list(ticks), [drawing.shortened(text, room) for text in ticks.values()])
    axes.set_xlabel(key)
    return places


def _evenly_spaced(places: set[float]) -> bool:
    ordered = sorted(places)
    gaps = [after - before for before, after in pairwise(ordered)]
    return max(gaps) < 1.5 * min(gaps)


def _measure_axis(axes: Axes, measure: _Measure) -> None:
    if measure.is_log:
        axes.set_yscale("log")
        axes.set_ylim(min(measure.means.values()) / 1.5, measure.top * 1.3)
    else:
        axes.set_ylim(0, measure.top)
    axes.grid(axis="y")
    drawing.set_ticks(axes.yaxis, measure.spell)


def _mark_failures(axes: Axes, places: list[float], colour: str) -> None:
    if places:
        heights, on_axis = [0.04] * len(places), axes.get_xaxis_transform()
        axes.plot(places, heights, "x", color=colour, transform=on_axis, markeredgewidth=1.5)
