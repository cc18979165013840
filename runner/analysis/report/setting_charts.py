"""Speed and memory against the swept keys, with their intervals."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from matplotlib.axes import Axes

from runner.analysis.comparison import Comparison, Row
from runner.analysis.report import drawing
from runner.analysis.report.drawing import Chart, Panel
from runner.analysis.report.layout import (
    MAX_COLOURS,
    Grid,
    as_grid,
    is_numeric,
    plotted_keys,
    values_of,
)

_MAX_BARS = 30
_MAX_TICKS = 10
_MAX_LABEL_LENGTH = 36


@dataclass(frozen=True)
class _Series:
    """One metric over the rows that have it. All of its charts share a scale."""

    title: str
    formatter: Callable[[float], str]
    means: dict[Row, float]
    margins: dict[Row, float]

    @property
    def is_log(self) -> bool:
        return drawing.spans_decades(list(self.means.values()), 50)

    @property
    def top(self) -> float:
        # The interval from two runs can be so wide that it flattens the chart, so let it run off the top.
        highest = max(mean + self.margins.get(row, 0) for row, mean in self.means.items())
        return 1.08 * min(highest, 1.5 * max(self.means.values())) or 1

    def errors(self, rows: Sequence[Row]) -> list[float] | None:
        return [self.margins.get(row, float("nan")) for row in rows] if self.margins.keys() & rows else None


def setting_charts(comparison: Comparison) -> Panel:
    keys, rows = plotted_keys(comparison), comparison.rows
    measures = [
        *_series("Samples per second", "samples_per_second", drawing.short_number, rows),
        *_series("Peak memory", "peak_memory_bytes", drawing.short_bytes, rows),
    ]
    if not keys or not measures:
        return Panel()
    if grid := as_grid(keys, rows):
        return _lines(grid, rows, measures)
    many_labels = any(not is_numeric(key, rows) and len(values_of(key, rows)) > _MAX_TICKS for key in keys)
    if len(rows) <= _MAX_BARS or many_labels:  # Only horizontal bars have room for many text labels.
        return _bars(keys, rows, measures)
    return Panel([_scatter(key, rows, measure) for key in keys for measure in measures])


def _series(title: str, metric: str, formatter: Callable[[float], str], rows: list[Row]) -> Iterator[_Series]:
    if found := {row: estimate for row in rows if (estimate := row.metric(metric))}:
        margins = {row: margin for row, estimate in found.items() if (margin := estimate.margin) is not None}
        yield _Series(title, formatter, {row: estimate.mean for row, estimate in found.items()}, margins)


def _colouring(key: str | None, rows: list[Row]) -> tuple[dict[Row, str], drawing.Legend]:
    if key is None or len(values := values_of(key, rows)) > MAX_COLOURS:
        return dict.fromkeys(rows, drawing.PALETTE[0]), []
    colours = dict(zip(values, drawing.colours(len(values)), strict=True))
    legend = [(f"{key}={value}", colour) for value, colour in colours.items()]
    return {row: colours[row.value(key)] for row in rows}, legend


def _lines(grid: Grid, rows: list[Row], measures: list[_Series]) -> Panel:
    colours, legend = _colouring(grid.colour_key, rows)
    cases: dict[str, dict[str, list[Row]]] = {}
    for row in rows:
        cases.setdefault(row.describe(grid.facet_keys), {}).setdefault(colours[row], []).append(row)
    charts = []
    for case, lines in cases.items():
        for measure in measures:
            axes = drawing.new_axes()
            positions = _key_axis(axes, grid.x_key, rows)
            for colour, line in lines.items():
                if shown := sorted((row for row in line if row in measure.means), key=positions.__getitem__):
                    x, y = [positions[row] for row in shown], [measure.means[row] for row in shown]
                    axes.errorbar(x, y, measure.errors(shown), fmt="o-", color=colour, ms=4, capsize=3)
                _mark_failures(axes, [positions[row] for row in line if row.status != "ok"], colour)
            _metric_axis(axes, measure)
            charts.append(drawing.finish(f"{measure.title}, {case}" if case else measure.title, axes))
    return Panel(charts, legend)


def _scatter(key: str, rows: list[Row], measure: _Series) -> Chart:
    """Plots every row against one key. This suits a search, or a grid that is too large for lines."""
    axes, shown = drawing.new_axes(), list(measure.means)
    positions = _key_axis(axes, key, rows)
    x, y = [positions[row] for row in shown], list(measure.means.values())
    axes.errorbar(x, y, measure.errors(shown), fmt="o", color=drawing.PALETTE[0], ms=3.5, alpha=0.6, lw=0.8)
    _mark_failures(axes, [positions[row] for row in rows if row.status != "ok"], drawing.PALETTE[0])
    _metric_axis(axes, measure)
    return drawing.finish(f"{measure.title} by {key}", axes)


def _bars(keys: list[str], rows: list[Row], measures: list[_Series]) -> Panel:
    colours, legend = _colouring(keys[-1] if len(keys) > 1 else None, rows)
    labels = [drawing.shortened(", ".join(map(row.value, keys)), _MAX_LABEL_LENGTH) for row in rows]
    positions, charts = {row: position for position, row in enumerate(rows)}, []
    for measure in measures:
        axes = drawing.new_axes(0.3 + 0.24 * len(rows), left=0.3 + 0.075 * max(map(len, labels)))
        shown = list(measure.means)
        axes.barh(
            [positions[row] for row in shown],
            list(measure.means.values()),
            height=0.65,
            xerr=measure.errors(shown),
            color=[colours[row] for row in shown],
            capsize=3,
        )
        for row in rows:
            if row.status != "ok":
                axes.text(0, positions[row], f" {row.status}", va="center", color="#b3261e")
        axes.set_yticks(range(len(rows)), labels)
        axes.set(xlim=(0, measure.top), ylim=(len(rows) - 0.4, -0.6))
        axes.grid(axis="x")
        drawing.set_ticks(axes.xaxis, measure.formatter, max_ticks=4)
        charts.append(drawing.finish(f"{measure.title} by {', '.join(keys)}", axes))
    return Panel(charts, legend)


def _key_axis(axes: Axes, key: str, rows: list[Row]) -> dict[Row, float]:
    """Sets up the x axis for this key, and returns each row's x position."""
    values = values_of(key, rows)
    positions: dict[Row, float]
    if is_numeric(key, rows):
        positions = {row: row.settings[key] for row in rows}
        if drawing.spans_decades(list(positions.values()), 4) and not _evenly_spaced(set(positions.values())):
            axes.set_xscale("log")
    else:
        order = {value: position for position, value in enumerate(values)}
        positions = {row: order[row.value(key)] for row in rows}
    ticks = {position: row.value(key) for row, position in positions.items()}
    axes.update_datalim([(min(ticks), 1), (max(ticks), 1)], updatey=False)
    axes.autoscale_view()
    drawing.set_ticks(
        axes.xaxis, drawing.short_number, integer=all(type(position) is int for position in ticks)
    )
    if not is_numeric(key, rows) or (len(ticks) <= _MAX_TICKS and max(map(len, values)) <= 7):
        room = max(3, 60 // len(ticks))
        axes.set_xticks(list(ticks), [drawing.shortened(text, room) for text in ticks.values()])
    axes.set_xlabel(key)
    return positions


def _evenly_spaced(positions: set[float]) -> bool:
    ordered = sorted(positions)
    gaps = [after - before for before, after in pairwise(ordered)]
    return max(gaps) < 1.5 * min(gaps)


def _metric_axis(axes: Axes, measure: _Series) -> None:
    if measure.is_log:
        axes.set_yscale("log")
        axes.set_ylim(min(measure.means.values()) / 1.5, measure.top * 1.3)
    else:
        axes.set_ylim(0, measure.top)
    axes.grid(axis="y")
    drawing.set_ticks(axes.yaxis, measure.formatter)


def _mark_failures(axes: Axes, positions: list[float], colour: str) -> None:
    if positions:
        heights, on_axis = [0.04] * len(positions), axes.get_xaxis_transform()
        axes.plot(positions, heights, "x", color=colour, transform=on_axis, markeredgewidth=1.5)
