"""Speed, memory and the score against the swept keys, with their intervals."""

import math
from collections.abc import Sequence
from decimal import Decimal

from runner.analysis.comparison import Comparison, Row
from runner.analysis.report import drawing, layout, standing
from runner.analysis.report.drawing import Chart, Options, Panel, Series
from runner.analysis.report.layout import MAX_COLOURS, MAX_TICKS, Grid
from runner.analysis.report.measures import Measure, measures

_MAX_BARS = 30
_MAX_LABEL_LENGTH = 26
_BAR_PIXELS = 24
_CHARACTER_SHARE = 0.027  # Of the narrowest x axis.
# Failures have no figure, so they get a hidden axis that keeps them at the foot of the chart.
_FAILURE_AXIS = {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True}


def setting_charts(comparison: Comparison) -> Panel:
    comparison = layout.with_sweep_as_key(comparison)
    keys, rows, measured = layout.plotted_keys(comparison), comparison.rows, measures(comparison)
    if not keys or not measured:
        return Panel()
    is_search = any(sweep.record.search for sweep in comparison.sweeps)
    if not is_search and (grid := layout.as_grid(keys, rows)):
        return _lines(comparison, grid, measured)
    words = [key for key in keys if not layout.is_numeric(key, rows)]
    # Only horizontal bars have room for many text labels.
    many_labels = any(len(layout.values_of(key, rows)) > MAX_TICKS for key in words)
    if many_labels or words == keys or (len(rows) <= _MAX_BARS and not is_search):
        groups = _groups(keys[-1] if len(keys) > 1 else None, rows)
        return Panel([_bars(comparison, keys, groups, measure) for measure in measured], list(groups), 480)
    # A search, or a grid that is too large for lines, has every row plotted against one key at a time.
    groups = _groups(None, rows)
    return Panel(
        [
            _against(comparison, f"{measure.title} by {key}", key, groups, measure, "markers")
            for key in keys
            for measure in measured
        ]
    )


def _groups(key: str | None, rows: list[Row]) -> dict[Series, list[Row]]:
    """The rows of each colour."""
    if key is None or len(values := layout.values_of(key, rows)) > MAX_COLOURS:
        return {Series("", drawing.PALETTE[0]): rows}
    legend = drawing.distinct([f"{key}={value}" for value in values])
    return {
        series: [row for row in rows if row.value(key) == value]
        for series, value in zip(legend, values, strict=True)
    }


def _lines(comparison: Comparison, grid: Grid, measured: list[Measure]) -> Panel:
    groups, charts = _groups(grid.colour_key, comparison.rows), []
    for case in dict.fromkeys(row.describe(grid.facet_keys) for row in comparison.rows):
        lines = {
            series: [row for row in rows if row.describe(grid.facet_keys) == case]
            for series, rows in groups.items()
        }
        for measure in measured:
            title = f"{measure.title}, {case}" if case else measure.title
            if any(row in measure.estimates for rows in lines.values() for row in rows):
                charts.append(_against(comparison, title, grid.x_key, lines, measure, "lines+markers"))
    return Panel(charts, list(groups))


def _against(
    comparison: Comparison, title: str, key: str, groups: dict[Series, list[Row]], measure: Measure, mode: str
) -> Chart:
    scale, traces = layout.scale_of(key, comparison.rows), []
    place = scale.positions.__getitem__
    for series, rows in groups.items():
        if shown := sorted((row for row in rows if row in measure.estimates), key=place):
            means = [measure.estimates[row].mean for row in shown]
            points = _points(comparison, series, shown, measure, "error_y")
            traces.append(drawing.trace(series, map(place, shown), means, mode, **points))
        if failed := [row for row in rows if row.status != "ok"]:
            cross = {"symbol": "x-thin", "size": 8, "line": {"color": series.colour, "width": 2}}
            options = drawing.captioned(standing.title(comparison, row) for row in failed)
            options |= {"marker": cross, "yaxis": "y2"}
            traces.append(
                drawing.trace(series, map(place, failed), [0.03] * len(failed), "markers", **options)
            )
    axes = {"xaxis": _key_axis(key, scale), "yaxis": _measure_axis(measure)}
    return Chart(title, traces, axes | {"yaxis2": _FAILURE_AXIS})


def _bars(
    comparison: Comparison, keys: list[str], groups: dict[Series, list[Row]], measure: Measure
) -> Chart:
    """Scores are dots, because bars from 0 would hide their differences."""
    places, traces = {row: float(place) for place, row in enumerate(comparison.rows)}, []
    for series, rows in groups.items():
        shown = [row for row in rows if row in measure.estimates]
        options = _points(comparison, series, shown, measure, "error_x")
        if not measure.column.is_score:
            fading = [0.35 if measure.mark(row) else 1 for row in shown]
            options |= {"type": "bar", "orientation": "h", "width": 0.65, "textposition": "none"}
            options["marker"] = {"color": series.colour, "opacity": fading}
            options["error_x"]["color"] = drawing.GREY
        means = [measure.estimates[row].mean for row in shown]
        traces.append(drawing.trace(series, means, map(places.__getitem__, shown), "markers", **options))
    labels = {y: _bar_label(row, keys) for row, y in places.items()}
    note = {"xref": "paper", "x": 1, "showarrow": False, "font": {"color": drawing.RED}}
    notes = [note | {"y": y, "text": text} for row, y in places.items() if (text := measure.mark(row))]
    x_axis = _measure_axis(measure)
    if not measure.column.is_score:
        x_axis = measure.ticks | {"range": [0, 1.05 * max(_reach(measure))]}
    axes = {
        "xaxis": x_axis
        | {
            "showgrid": True,
            "nticks": 3 if max(map(len, labels.values())) > 20 else 4,
            "side": "top" if len(places) > _MAX_BARS else "bottom",
        },
        "yaxis": drawing.labelled_ticks(labels) | {"range": [len(places) - 0.4, -0.6], "showgrid": False},
    }
    title = f"{measure.title} by {', '.join(keys)}"
    return Chart(title, traces, axes | {"annotations": notes}, height=50 + _BAR_PIXELS * len(places))


def _bar_label(row: Row, keys: list[str]) -> str:
    room = max(8, _MAX_LABEL_LENGTH // len(keys))
    values = ", ".join(drawing.shortened(row.value(key), room) for key in keys)
    return f"#{row.label} {drawing.shortened(values, _MAX_LABEL_LENGTH)}"


def _points(
    comparison: Comparison, series: Series, rows: Sequence[Row], measure: Measure, whiskers: str
) -> Options:
    """The rows' markers, whiskers and captions. A marked row's marker is hollow."""
    symbols = ["circle-open" if measure.mark(row) else "circle" for row in rows]
    means = [measure.estimates[row].mean for row in rows]
    intervals = [measure.interval(row) or (mean, mean) for row, mean in zip(rows, means, strict=True)]
    above = [high - mean or None for mean, (_, high) in zip(means, intervals, strict=True)]
    below = [mean - low or None for mean, (low, _) in zip(means, intervals, strict=True)]
    line = {"visible": any(above), "color": series.colour, "thickness": 1.2, "width": 3}
    return drawing.captioned(f"{standing.title(comparison, row)}\n{measure.caption(row)}" for row in rows) | {
        "marker": {"color": series.colour, "size": 7, "symbol": symbols},
        whiskers: {"array": above, "arrayminus": below} | line,
    }


def _key_axis(key: str, scale: layout.Scale) -> Options:
    labels = {position: row.value(key) for row, position in scale.positions.items()}
    place = math.log if scale.is_log else float
    if scale.is_ordinal:
        room = max(7, 60 // len(labels))
        ticks = drawing.labelled_ticks({x: drawing.shortened(text, room) for x, text in labels.items()})
    elif len(labels) <= MAX_TICKS and (length := max(map(len, labels.values()))) <= 7:
        ticks = drawing.labelled_ticks(drawing.apart(labels, _CHARACTER_SHARE * (length + 1), place))
    elif scale.is_log:
        decades = range(math.floor(math.log10(min(labels))), math.ceil(math.log10(max(labels))) + 1)
        digits = (1, 3) if len(decades) <= 4 else (1,)
        numbers = (float(f"{digit}e{decade}") for decade in decades for digit in digits)
        ticks = drawing.labelled_ticks(drawing.apart({x: _round_text(x) for x in numbers}, 0.15, place))
    else:
        ticks = drawing.NUMBER
    return drawing.axis(key, ticks, {"type": "log" if scale.is_log else "linear"})


def _round_text(number: float) -> str:
    return f"{number:g}" if 1e-3 <= number <= 1e4 else f"{Decimal(str(number)):.0e}".replace("+", "")


def _measure_axis(measure: Measure) -> Options:
    """All charts of a measure share this axis."""
    values = _reach(measure)
    return measure.ticks | drawing.fitted(values if measure.column.is_score else drawing.widened(values), 50)


def _reach(measure: Measure) -> list[float]:
    """The values that the axis has to show."""
    means = measure.usual_means
    low, high = min(means), max(means)
    # The interval from two runs can be so wide that it flattens the chart, so let it run off the edge.
    ends = [end for row in measure.estimates for end in measure.interval(row) or ()]
    return means + [min(max(end, low - abs(low) / 2), high + abs(high) / 2) for end in ends]
