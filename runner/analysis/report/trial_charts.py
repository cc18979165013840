"""Charts of the trials' curves and of the confusion matrix."""

import math
from collections.abc import Iterator

from runner.analysis import columns
from runner.analysis.comparison import Comparison, Row
from runner.analysis.report import drawing, standing
from runner.analysis.report.drawing import Chart, Options, Panel, Series
from runner.analysis.report.measures import score_ticks
from runner.analysis.stored import Curve, Trial, downsample
from runner.records.result import Confusion

_MAX_DISTINCT = len(drawing.PALETTE) * len(drawing.DASHES)
_NOTABLE_BY_SCORE = 5
# Curves that share a chart are averaged to this many points in all, within these bounds for each.
_CHART_POINTS, _MIN_POINTS, _MAX_POINTS = 600, 30, 200
_MAX_MARKERS = 25
_MAX_PIXELS = 200

Curves = dict[Row, Curve]


def curve_charts(comparison: Comparison) -> Panel:
    """Draws one trial per row. With more rows than styles of line, only the notable rows get a colour."""
    trials = {row: trial for row in comparison.rows if (trial := standing.shown_trial(row)).curves}
    coloured = list(trials) if len(trials) <= _MAX_DISTINCT else _notable(comparison, list(trials))
    titles = {row: standing.title(comparison, row) for row in trials}
    legend = dict(zip(coloured, drawing.distinct([titles[row] for row in coloured]), strict=True))
    legend |= {row: Series(titles[row], drawing.GREY) for row in trials if row not in legend}
    charts = [*_learning_charts(comparison, trials, legend), *_cost_charts(trials, legend)]
    return Panel(charts, list(legend.values()))


def _notable(comparison: Comparison, rows: list[Row]) -> list[Row]:
    speeds = {row: row.speed.mean for row in rows if row.speed and not standing.mark(row)}
    fastest = max(speeds, key=speeds.__getitem__, default=None)
    found = [*standing.best_first(comparison, rows)[:_NOTABLE_BY_SCORE], fastest, comparison.baseline]
    return [row for row in dict.fromkeys(found) if row and row in rows]


def _learning_charts(
    comparison: Comparison, trials: dict[Row, Trial], legend: dict[Row, Series]
) -> Iterator[Chart]:
    # Plot against epochs if their lengths differ, or the curves of large batches would crowd at the left.
    epochs = {row: trial.epoch_steps for row, trial in trials.items() if trial.epoch_steps}
    by_epoch = len(epochs) == len(trials) and len(set(epochs.values())) > 1
    units = epochs if by_epoch else dict.fromkeys(trials, 1.0)
    x_axis = drawing.axis(
        "epochs" if by_epoch else "optimizer steps", drawing.NUMBER, {"rangemode": "tozero"}
    )

    def over_time(name: str) -> Curves:
        found = _curves(trials, name).items()
        return {row: [(step / units[row], value) for step, value in curve] for row, curve in found}

    scores = dict.fromkeys(["loss", *(comparison.main_scores or ["accuracy"])])
    for part, name in [("train", "loss"), *(("val", name) for name in scores)]:
        if not (curves := over_time(f"{part}/{name}")):
            continue
        kept = standing.without_runaways({row: [y for _, y in c] for row, c in curves.items()})
        traces = _traces(curves, legend, ends_in_result=part == "val")
        if part == "val":
            stars = {row: _best_step(trials[row], name, units[row], legend[row]) for row in curves}
            traces += filter(None, stars.values())
        y_axis = score_ticks(name) | drawing.fitted(kept, 10 if name == "loss" else 30)
        title = f"{'Training' if part == 'train' else 'Validation'} {name}"
        yield Chart(title, traces, {"xaxis": x_axis, "yaxis": y_axis})
    # The first step's norm alone makes no curve.
    if norms := {row: curve for row, curve in over_time("train/gradient_norm").items() if len(curve) > 1}:
        kept = standing.without_runaways({row: [y for _, y in c] for row, c in norms.items()})
        axes = {"xaxis": x_axis, "yaxis": drawing.NUMBER | drawing.fitted(kept, 10)}
        yield Chart("Gradient norm before clipping", _traces(norms, legend, ends_in_result=False), axes)


def _best_step(trial: Trial, name: str, unit: float, series: Series) -> Options | None:
    """A star on the monitored score's curve, where best.pt was saved."""
    best, monitor = trial.result.best, trial.result.monitor
    if not (best and monitor and monitor.name == name) or series.colour == drawing.GREY:
        return None
    if (value := best.scores.get("val", {}).get(name)) is None:
        return None
    figure = columns.score_column(name).format(value)
    caption = drawing.captioned([f"{series.label}\nbest: {figure} at step {best.steps:,}"])
    star = {"symbol": "star", "size": 13, "color": series.colour}
    return drawing.trace(series, [best.steps / unit], [value], "markers", marker=star, **caption)


def _cost_charts(trials: dict[Row, Trial], legend: dict[Row, Series]) -> Iterator[Chart]:
    peaks = _curves(trials, "peak_memory")
    for row, curve in peaks.items():
        # The last evaluation comes after the last sample, and may raise the peak to the table's figure.
        if (peak := trials[row].result.metrics.peak_memory_bytes) is not None:
            peaks[row] = [*curve, (curve[-1][0], peak)]
    # Other trials logged only the whole process's memory. Its level cannot be compared with the table's.
    growth = {
        row: [(seconds, held - curve[0][1]) for seconds, held in curve]
        for row, curve in _curves(trials, "memory").items()
        if row not in peaks
    }
    x_axis = drawing.axis("seconds", drawing.NUMBER, {"rangemode": "tozero"})
    for title, curves, ticks in (
        ("Samples per second over time", _curves(trials, "speed"), drawing.COUNT),
        ("Peak memory so far", peaks, drawing.BYTES),
        ("Growth of memory after the first step", growth, drawing.BYTES),
    ):
        if values := [value for curve in curves.values() for _, value in curve]:
            y_axis = ticks | drawing.fitted(drawing.widened(values), 50)
            traces = _traces(curves, legend, ends_in_result=curves is peaks)
            yield Chart(title, traces, {"xaxis": x_axis, "yaxis": y_axis})


def _curves(trials: dict[Row, Trial], name: str) -> Curves:
    return {row: trial.curves[name] for row, trial in trials.items() if trial.curves.get(name)}


def _traces(curves: Curves, legend: dict[Row, Series], ends_in_result: bool) -> list[Options]:
    """A last point that is also in the table is not averaged with its neighbours."""
    points, traces = min(_MAX_POINTS, max(_MIN_POINTS, _CHART_POINTS // len(curves))), []
    for row in sorted(curves, key=lambda row: legend[row].colour != drawing.GREY):  # Colours lie on top.
        series, curve = legend[row], curves[row]
        curve = [*downsample(curve[:-1], points), curve[-1]] if ends_in_result else downsample(curve, points)
        is_grey = series.colour == drawing.GREY
        mode = "lines+markers" if len(curve) <= (1 if is_grey else _MAX_MARKERS) else "lines"
        x, y = zip(*curve, strict=True)
        traces.append(drawing.trace(series, x, y, mode, opacity=0.4 if is_grey else 1))
        traces[-1]["marker"]["size"] = 5
    return traces


def confusion_image(confusion: Confusion) -> Chart:
    """The matrix as an image, for many classes. Beyond `_MAX_PIXELS`, neighbours share a pixel."""
    width = math.ceil(len(confusion.classes) / _MAX_PIXELS)
    side = math.ceil(len(confusion.classes) / width)
    counts = [[0] * side for _ in range(side)]
    for truth, guess, count in confusion.counts:
        counts[truth // width][guess // width] += count
    names = [drawing.escaped(name) + " …" * (width > 1) for name in confusion.classes[::width]]
    image = {
        "type": "heatmap",
        "z": [[round(n / total, 3) if n else 0 for n in row] for row in counts for total in [sum(row)]],
        "zmin": 0,
        "zmax": 1,
        # The steep start makes small shares visible, and those are the mistakes.
        "colorscale": [[share, f"rgba(31,131,196,{share**0.5:.2f})"] for share in (0, 0.04, 0.25, 1)],
        "showscale": False,
        "hovertemplate": "%{z:.1%} of %{y} taken for %{x}<extra></extra>",
    }
    # The aliases put the classes' names in place of their numbers.
    named = {"labelalias": dict(enumerate(names)), "showticklabels": False, "showgrid": False}
    axes = {
        "xaxis": drawing.axis("predicted class", named),
        "yaxis": drawing.axis("true class", named, {"autorange": "reversed"}),
    }
    return Chart("Confusion matrix: stronger is more of the true class", [image], axes, height=480)
