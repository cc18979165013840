"""Charts of the trials' curves and of the confusion matrix."""

from collections.abc import Callable

import numpy as np
from matplotlib.collections import LineCollection

from runner.analysis.comparison import Comparison, Row
from runner.analysis.report import drawing
from runner.analysis.report.drawing import Chart, Panel
from runner.analysis.stored import Curve, downsample
from runner.records.result import Confusion

_SHARED_POINTS = 40  # Curves that share a chart are smoothed, or they would hide one another.
_MAX_MARKERS = 25
_MAX_PIXELS = 500
_STEPS = "optimizer steps"

# Each entry has the curve's name, its title, the label of its x axis and the formatter of its values.
_CurveChart = tuple[str, str, str, Callable[[float], str]]
_LEARNING_CURVES: tuple[_CurveChart, ...] = (
    ("train/loss", "Training loss", _STEPS, drawing.short_number),
    ("val/loss", "Validation loss", _STEPS, drawing.short_number),
    ("val/accuracy", "Validation accuracy", _STEPS, lambda share: f"{100 * share:.4g}%"),
)
_COST_CURVES: tuple[_CurveChart, ...] = (
    ("speed", "Samples per second over time", "seconds", drawing.short_number),
    ("memory", "Memory over time", "seconds", drawing.short_bytes),
)


def curve_charts(comparison: Comparison) -> Panel:
    """Draws one trial per row. With more rows than colours, only the notable rows get a colour."""
    trials = {row: trial for row in comparison.rows if (trial := (row.ok_trials or row.trials)[0]).curves}
    if len(trials) <= len(drawing.LONG_PALETTE):
        named = {row: comparison.name(row) + f" ({row.status})" * (row.status != "ok") for row in trials}
    else:
        named = _notable(comparison)
    colours = dict(zip(named, drawing.LONG_PALETTE, strict=False))
    legend = [(named[row], colour) for row, colour in colours.items()]
    if others := len(trials.keys() - named.keys()):
        legend.append((f"{others} others", drawing.GREY))
    # Plot against epochs if their lengths differ, or the curves of large batches would crowd at the left.
    epochs = {row: trial.epoch_steps for row, trial in trials.items() if trial.epoch_steps}
    by_epoch = len(epochs) == len(trials) and len(set(epochs.values())) > 1
    scores: list[_CurveChart] = [
        (f"val/{name}", f"Validation {name}", _STEPS, drawing.short_number)
        for name in comparison.main_scores
        if name != "accuracy"
    ]
    charts = []
    for name, title, x_label, formatter in (*_LEARNING_CURVES, *scores, *_COST_CURVES):
        curves = {row: trial.curves[name] for row, trial in trials.items() if name in trial.curves}
        if by_epoch and x_label == _STEPS:
            x_label = "epochs"
            curves = {row: [(step / epochs[row], y) for step, y in curve] for row, curve in curves.items()}
        if curves:
            charts.append(
                _curve_chart(title, x_label, formatter, curves, colours, is_loss=name.endswith("loss"))
            )
    return Panel(charts, legend if len(trials) > 1 else [])


def _notable(comparison: Comparison) -> dict[Row, str]:
    titles: dict[Row, list[str]] = {comparison.baseline: ["baseline"]} if comparison.baseline else {}
    for title, metric, sign in (
        ("fastest", "samples_per_second", 1),
        ("most accurate", "val_accuracy", 1),
        ("lowest loss", "val_loss", -1),
    ):
        scores = {row: sign * found.mean for row in comparison.eligible_rows if (found := row.metric(metric))}
        if scores:
            titles.setdefault(max(scores, key=scores.__getitem__), []).append(title)
    return {row: f"{comparison.name(row)} ({', '.join(found)})" for row, found in titles.items()}


def _curve_chart(
    title: str,
    x_label: str,
    formatter: Callable[[float], str],
    curves: dict[Row, Curve],
    colours: dict[Row, str],
    is_loss: bool,
) -> Chart:
    axes = drawing.new_axes()
    if len(curves) > 1:
        curves = {row: downsample(curve, _SHARED_POINTS) for row, curve in curves.items()}
    # Scale to the trials that finished, because a diverged loss would flatten their curves.
    finished = [curve for row, curve in curves.items() if row.status == "ok"] or curves.values()
    values = [min(y, 1e30) for curve in finished for _, y in curve]
    if is_loss and drawing.spans_decades(values, 10):
        axes.set_yscale("log")
        axes.set_ylim(min(values) / 1.3, max(values) * 1.3)
    else:
        axes.set_ylim(min(0, *values), 1.04 * max(0, *values) or 1)
    axes.set_xlim(0, 1.03 * max(curve[-1][0] for curve in curves.values()) or 1)

    background = [curve for row, curve in curves.items() if row not in colours]
    axes.add_collection(LineCollection(background, colors=drawing.GREY, linewidths=0.6), autolim=False)
    if lone_points := [curve[0] for curve in background if len(curve) == 1]:
        axes.plot(*zip(*lone_points, strict=True), ".", color=drawing.GREY)
    for row, colour in colours.items():
        if curve := curves.get(row):
            marker = "o" if len(curve) <= _MAX_MARKERS else ""
            axes.plot(*zip(*curve, strict=True), color=colour, linewidth=1.4, marker=marker, markersize=3)
    axes.grid(axis="y")
    axes.set_xlabel(x_label)
    drawing.set_ticks(axes.xaxis, drawing.short_number, integer=x_label == _STEPS)
    drawing.set_ticks(axes.yaxis, formatter)
    return drawing.finish(title, axes)


def confusion_image(confusion: Confusion) -> Chart:
    """The matrix as an image, for many classes. Beyond `_MAX_PIXELS`, neighbours share a pixel."""
    classes = len(confusion.classes)
    side = min(classes, _MAX_PIXELS)
    counts = np.zeros((side, side))
    for truth, guess, count in confusion.counts:
        counts[truth * side // classes, guess * side // classes] += count
    shares = counts / np.maximum(1, counts.sum(axis=1, keepdims=True))
    axes = drawing.new_axes(height=4.3)
    edges = (-0.5, classes - 0.5, classes - 0.5, -0.5)
    # The square root makes small shares visible, and those are the mistakes.
    axes.imshow(np.sqrt(shares), cmap="Blues", vmin=0, vmax=1, interpolation="none", extent=edges)
    axes.set(xlabel="predicted class", ylabel="true class")
    return drawing.finish("Confusion matrix: darker is more of the true class", axes)
