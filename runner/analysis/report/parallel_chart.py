"""Parallel coordinates: each row is a line through its settings to its result.

They are made of plain lines, because plotly's own kind needs WebGL, which many remote desktops lack.
"""

import math
from dataclasses import dataclass

from runner.analysis import columns
from runner.analysis.comparison import Comparison, Row
from runner.analysis.ranking import rankings
from runner.analysis.report import drawing, layout, standing
from runner.analysis.report.drawing import Chart, Options, Panel, Series
from runner.analysis.report.measures import Measure
from runner.spec.objective import objective_of

# For a grid with fewer keys or only a few rows, the other charts say it all.
_MIN_KEYS = 3
_FEW_ROWS = 30
_LABEL_GAP = 0.1
_MAX_LABEL_LENGTH = 18
_AXIS_PIXELS = 110
_BELOW_THE_AXIS = -0.1

_COSTS = {
    c.metric: c
    for c in (
        columns.SPEED,
        columns.MEMORY,
        columns.TO_TARGET,
        columns.LATENCY,
        columns.ENERGY,
        columns.POWER,
    )
}

_BEST = Series("the best", drawing.PALETTE[1])
_GOOD = Series("the best quarter", drawing.PALETTE[0])
_REST = Series("the rest", drawing.GREY)
_MARKED = Series("failed, or marked in the table", drawing.RED, "dot")


@dataclass(frozen=True)
class _Axis:
    title: str
    heights: dict[Row, float]  # From 0 to 1.
    labels: dict[float, str]


def parallel_chart(comparison: Comparison) -> Panel:
    comparison = layout.with_sweep_as_key(comparison)
    keys, rows = layout.plotted_keys(comparison), comparison.rows
    is_search = any(sweep.record.search for sweep in comparison.sweeps)
    is_large = len(keys) >= _MIN_KEYS and len(rows) > _FEW_ROWS
    if not (keys and (is_search or is_large)) or not (goal := _goal(comparison)):
        return Panel()
    result, maximises = goal
    axes = [_axis(key, layout.scale_of(key, rows), {row: row.value(key) for row in rows}) for key in keys]
    axes.append(_result_axis(comparison, result, maximises))
    sound = [row for row in result.estimates if not result.mark(row)]
    sound.sort(key=lambda row: result.estimates[row].mean, reverse=maximises)
    ranked = {row: _BEST if n == 0 else _GOOD if n < len(sound) / 4 else _REST for n, row in enumerate(sound)}
    others = {row: _MARKED if result.mark(row) else _REST for row in rows if row not in ranked}

    traces = []
    for row, series in reversed((ranked | others).items()):  # The best is drawn last, on top.
        heights = [axis.heights.get(row, _BELOW_THE_AXIS) for axis in axes]
        figure = f"\n{result.caption(row)}" if row in result.estimates else ""
        caption = drawing.hover_text(standing.title(comparison, row) + figure)
        line = drawing.trace(series, range(len(axes)), heights, "lines+markers", meta=caption)
        line["marker"]["size"], line["line"]["width"] = 4, {_BEST: 3, _GOOD: 1.5}.get(series, 1)
        opacity = 1 if series is _BEST else 0.4 if series is _REST and len(rows) > _FEW_ROWS else 0.8
        traces.append(line | {"hovertemplate": "%{meta}<extra></extra>", "opacity": opacity})
    traces += [_labels(place, axis, is_last=axis is axes[-1]) for place, axis in enumerate(axes)]
    chart = Chart("", traces, _layout(axes), height=380, min_width=_AXIS_PIXELS * (len(axes) + 1))
    present = {*ranked.values(), *others.values()}
    return Panel([chart], [series for series in (_BEST, _GOOD, _REST, _MARKED) if series in present])


def _goal(comparison: Comparison) -> tuple[Measure, bool] | None:
    """What the search optimised, or else the score, or else the speed; and whether more of it is better."""
    rows, goals = comparison.rows, []
    for search in filter(None, (sweep.record.search for sweep in comparison.sweeps)):
        objective = objective_of(search.objective)
        column = columns.score_column(objective.score) if objective.score else _COSTS[objective.metric]
        goals.append((column, objective.maximises))
    # Scores of different tasks or data do not belong on one axis.
    if len(found := rankings(comparison)) == 1:
        goals.append((columns.score_column(found[0].monitor.name), found[0].monitor.higher_is_better))
    for column, maximises in [*goals, (columns.SPEED, True)]:
        if (measure := Measure.of(rows, column.heading, column, drawing.NUMBER)).estimates:
            return measure, maximises
    return None


def _result_axis(comparison: Comparison, result: Measure, maximises: bool) -> _Axis:
    """The best is at the top. A row that ran away ends below the axis, as one that failed does."""
    kept = set(result.usual_means)
    means = {row: found.mean for row, found in result.estimates.items() if found.mean in kept}
    scale = layout.Scale(means, is_log=drawing.spans_decades(list(kept), 10))
    texts = {row: result.column.format(mean) for row, mean in means.items()}
    axis = _axis(result.title, scale, texts, 1 if maximises else -1)
    if len(means) < len(comparison.rows):
        axis.labels[_BELOW_THE_AXIS] = "no result"
    return axis


def _axis(title: str, scale: layout.Scale, texts: dict[Row, str], sign: int = 1) -> _Axis:
    places = {row: sign * (math.log(x) if scale.is_log else x) for row, x in scale.positions.items()}
    low, high = min(places.values()), max(places.values())
    heights = {row: (x - low) / (high - low) if high > low else 0.5 for row, x in places.items()}
    labels = {heights[row]: drawing.shortened(text, _MAX_LABEL_LENGTH) for row, text in texts.items()}
    return _Axis(title + " (log)" * scale.is_log, heights, drawing.apart(labels, _LABEL_GAP))


def _labels(place: int, axis: _Axis, is_last: bool) -> Options:
    return {
        "x": [place] * len(axis.labels),
        "y": list(axis.labels),
        "text": [f" {drawing.escaped(text)} " for text in axis.labels.values()],
        "mode": "text",
        "textposition": "middle right" if is_last else "middle left",
        "cliponaxis": False,
        "hoverinfo": "skip",
    }


def _layout(axes: list[_Axis]) -> Options:
    titles = {float(n): drawing.shortened(axis.title, _MAX_LABEL_LENGTH + 6) for n, axis in enumerate(axes)}
    x_axis = {
        "side": "top",
        "showgrid": True,
        "gridcolor": drawing.GREY,
        "showline": False,
        "automargin": False,
    }
    left = max(20, 8 * max(map(len, axes[0].labels.values())) - 16)
    return {
        # The room beside the outer axes lets a drag start there.
        "xaxis": drawing.labelled_ticks(titles) | x_axis | {"range": [-0.3, len(axes) - 0.7]},
        "yaxis": {"visible": False, "range": [_BELOW_THE_AXIS - 0.04, 1.04]},
        "margin": {"l": left, "r": 60, "t": 30, "b": 8},
        "dragmode": "select",
    }
