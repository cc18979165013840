"""A closer look at what each task's best rows predicted on the validation data."""

from collections.abc import Iterator
from dataclasses import dataclass

from runner.analysis.classes import ClassScore, class_scores
from runner.analysis.comparison import Comparison, Row
from runner.analysis.report import drawing, standing
from runner.analysis.report.drawing import Chart, Options, Panel, Series
from runner.analysis.report.trial_charts import confusion_image
from runner.analysis.stored import Trial
from runner.records.diagnostics import Diagnostics, RankingCurves, Scatter
from runner.records.files import read_record
from runner.records.result import Confusion

_MAX_CLASSES_IN_FULL = 20
_MAX_ROWS = 6
_COLUMN_WIDTH = 420
# Images make the page large, so a task gets no further row once its rows have this much.
_MAX_BYTES = 1_500_000


@dataclass(frozen=True)
class Classes:
    scores: list[ClassScore]
    matrix: list[list[int]] | None
    image: Chart | None


@dataclass(frozen=True)
class Predictions:
    row: Row
    trial: Trial
    diagnostics: Diagnostics
    classes: Classes | None

    @property
    def panels(self) -> list[Panel]:
        scatters = [chart for scatter in self.diagnostics.scatters for chart in _scatter_charts(scatter)]
        return [
            panel
            for panel in (Panel(scatters, [], _COLUMN_WIDTH), _ranking_charts(self.diagnostics.curves))
            if panel.charts
        ]


def predictions_by_task(comparison: Comparison) -> dict[str, list[Predictions]]:
    tasks = standing.by_task(standing.best_first(comparison, comparison.rows))
    return {task: found for task, rows in tasks.items() if (found := list(_predictions(rows)))}


def _predictions(rows: list[Row]) -> Iterator[Predictions]:
    size = 0
    for row in rows[:_MAX_ROWS]:
        trial, diagnostics = standing.shown_trial(row), None
        with trial.skip_if_damaged(trial.folder.diagnostics_file):
            diagnostics = read_record(trial.folder.diagnostics_file, Diagnostics)
        confusion = trial.read_confusion()
        classes = _classes(confusion) if confusion else None
        if diagnostics or classes:
            yield Predictions(row, trial, diagnostics or Diagnostics(), classes)
        size += len(diagnostics.model_dump_json()) if diagnostics else 0
        if size > _MAX_BYTES or (classes and classes.image):
            return


def _classes(confusion: Confusion) -> Classes:
    scores = class_scores(confusion)
    if len(scores) > _MAX_CLASSES_IN_FULL:
        scores.sort(key=lambda score: (score.f1 is None, score.f1))
        return Classes(scores, None, confusion_image(confusion))
    counts, indices = {(truth, guess): n for truth, guess, n in confusion.counts}, range(len(scores))
    return Classes(scores, [[counts.get((i, j), 0) for j in indices] for i in indices], None)


def _scatter_charts(scatter: Scatter) -> Iterator[Chart]:
    if not scatter.true:
        return
    true, predicted, name = scatter.true, scatter.predicted, scatter.name
    residuals = [value - guess for value, guess in zip(true, predicted, strict=True)]
    low, high = min(true), max(true)
    for title, x_title, x, y_title, y, guide in (
        ("Predicted against true", "true", true, "predicted", predicted, _guide((low, low), (high, high))),
        ("Residuals", "predicted", predicted, "true - predicted", residuals, _guide((0, 0), (1, 0), "paper")),
    ):
        dots = drawing.trace(Series("", drawing.PALETTE[0]), x, y, "markers")
        dots["marker"] |= {"size": 5, "opacity": 0.55}
        dots["hovertemplate"] = f"{x_title}: %{{x}}<br>{y_title}: %{{y}}<extra></extra>"
        axes = {
            "xaxis": drawing.axis(x_title, drawing.NUMBER),
            "yaxis": drawing.axis(y_title, drawing.NUMBER),
        }
        yield Chart(f"{title}: {name}", [dots], axes | {"shapes": [guide]}, height=320)


def _ranking_charts(curves: list[RankingCurves]) -> Panel:
    if not curves:
        return Panel()
    legend = drawing.distinct(
        [f"{c.name} (AUROC {c.auroc:.3f}, AP {c.average_precision:.3f})" for c in curves]
    )
    shares, charts = {"range": [-0.02, 1.02], "hoverformat": ".3f"}, []
    for title, x_title, y_title, lines, guides in (
        (
            "ROC",
            "false positive rate",
            "true positive rate",
            [c.roc for c in curves],
            [_guide((0, 0), (1, 1))],
        ),
        ("Precision against recall", "recall", "precision", [c.precision_recall for c in curves], []),
    ):
        traces = [
            drawing.trace(series, (x for x, _ in line), (y for _, y in line), "lines")
            for series, line in zip(legend, lines, strict=True)
        ]
        axes = {"xaxis": drawing.axis(x_title, shares), "yaxis": drawing.axis(y_title, shares)}
        charts.append(Chart(title, traces, axes | {"shapes": guides}, height=320))
    return Panel(charts, legend, _COLUMN_WIDTH)


def _guide(start: tuple[float, float], end: tuple[float, float], x_reference: str = "x") -> Options:
    ends = dict(zip(("x0", "y0", "x1", "y1"), (*start, *end), strict=True))
    return ends | {
        "type": "line",
        "xref": x_reference,
        "line": {"color": drawing.GREY, "width": 1, "dash": "dash"},
    }
