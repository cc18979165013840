"""The figures that the charts plot against the settings."""

from dataclasses import dataclass

from runner.analysis import columns
from runner.analysis.columns import MetricColumn
from runner.analysis.comparison import Comparison, Row
from runner.analysis.report import drawing, standing
from runner.analysis.report.drawing import Options
from runner.analysis.row import is_timing
from runner.analysis.statistics import Estimate


@dataclass(frozen=True)
class Measure:
    """One figure over the rows that have it."""

    title: str
    column: MetricColumn
    ticks: Options
    estimates: dict[Row, Estimate]

    @classmethod
    def of(cls, rows: list[Row], title: str, column: MetricColumn, ticks: Options) -> "Measure":
        return cls(title, column, ticks, {row: found for row in rows if (found := row.metric(column.metric))})

    @property
    def usual_means(self) -> list[float]:
        """The means, without the scores that ran away."""
        if self.column.is_score:
            return standing.without_runaways({row: [found.mean] for row, found in self.estimates.items()})
        return [found.mean for found in self.estimates.values()]

    def interval(self, row: Row) -> tuple[float, float] | None:
        found = self.estimates[row]
        is_shown = self.column.has_interval(row) and not self.column.is_too_wide(found)
        return found.interval if is_shown else None

    def mark(self, row: Row) -> str | None:
        return standing.mark(row, is_timing(self.column.metric))

    def caption(self, row: Row) -> str:
        return f"{self.column.heading}: {self.column.text(row)}"


def measures(comparison: Comparison) -> list[Measure]:
    rows = comparison.rows
    found = [
        Measure.of(rows, "Samples per second", columns.SPEED, drawing.COUNT),
        Measure.of(rows, "Median latency, in ms", columns.LATENCY, drawing.NUMBER),
        Measure.of(rows, "Peak memory", columns.MEMORY, drawing.BYTES),
        Measure.of(rows, "Joules per sample", columns.ENERGY, drawing.NUMBER),
    ]
    for name in dict.fromkeys(row.monitor.name for row in rows if row.monitor):
        found.append(Measure.of(rows, f"Validation {name}", columns.score_column(name), score_ticks(name)))
    return [measure for measure in found if measure.estimates]


def score_ticks(name: str) -> Options:
    return drawing.PERCENT if columns.score_column(name).format(1).endswith("%") else drawing.NUMBER
