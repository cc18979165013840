"""`compare --check`: whether any trial of a later sweep is worse than its twin in the first.

A figure fails if it is worse by more than the margin, and by more than noise explains. All the tests of one
check share one risk (Bonferroni), so that a large sweep raises no more false alarms than a small one.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from runner.analysis.columns import MEMORY, SPEED, MetricColumn, score_column
from runner.analysis.comparison import Comparison, Row
from runner.analysis.statistics import Estimate, excludes_zero, verdict
from runner.analysis.twin_findings import labels
from runner.analysis.twins import score_kind
from runner.spec.repeats import DEFAULT_MARGIN

# Equal sweeps may fail 5% of the time at most. The rest is room for noise that is not quite normal.
_RISK = 0.04

# Whether a difference is more than noise, at a confidence.
_Test = Callable[[float], bool]


@dataclass(frozen=True)
class _Figure:
    row: Row
    twin: Row
    column: MetricColumn
    worsening: float  # As a share of the twin's figure. It is negative for a gain.
    is_clear: _Test

    def describe(self) -> str:
        before, after = (self.column.text(row, margin=False) for row in (self.twin, self.row))
        if self.column is SPEED:
            return f"is {1 + self.worsening:.2f}x slower: {after} samples/s, against {before}"
        if self.column is MEMORY:
            return f"is {1 + self.worsening:.2f}x larger: {after}, against {before}"
        return f"is worse: {self.column.heading} {after}, against {before}"


@dataclass
class Check:
    margin: float
    failures: list[str] = field(default_factory=list)
    # Figures that are past the margin, but too noisy to be sure of.
    doubts: list[str] = field(default_factory=list)
    # The rows for which something could not be judged, by what that is.
    unjudged: dict[str, list[Row]] = field(default_factory=lambda: defaultdict(list))
    judged: int = 0

    @property
    def passed(self) -> bool:
        return self.judged > 0 and not self.failures

    @property
    def remarks(self) -> list[str]:
        return [
            *self.doubts,
            *(f"Not judged for {labels(rows)}: {what}." for what, rows in self.unjudged.items()),
        ]

    @property
    def headline(self) -> str:
        if self.failures:
            return f"Check failed, with margin={self.margin:g}."
        if not self.judged:
            return "Check failed: nothing could be judged."
        figures = f"{self.judged} figure{'s' * (self.judged > 1)}"
        return (
            f"Check passed: {figures} judged, and none is clearly worse by more than margin={self.margin:g}."
        )


def check(comparison: Comparison, margin: float = DEFAULT_MARGIN) -> Check:
    found, figures = Check(margin), list[_Figure]()
    for sweep in comparison.sweeps[1:]:
        if not sweep.is_complete or sweep.unreadable:
            found.failures.append(f"Sweep {comparison.sweep_name(sweep)} is not complete.")
    paired = {*comparison.twins, *comparison.twins.values()}
    for row in comparison.rows:
        if row not in paired:
            found.unjudged["no twin has the same settings"].append(row)
    for row, twin in comparison.twins.items():
        if fault := _new_fault(row, twin):
            found.failures.append(f"{comparison.name(row)} {fault}.")
        elif row.status != "ok" or twin.status != "ok":
            found.unjudged[f"the twin in A ended as {twin.status}"].append(row)
        else:
            figures += _costs(row, twin, found)
            figures += _score(row, twin, found)

    # Only a worsening fails, so each test is one-sided, and `confidence` is that of a two-sided one.
    confidence = 1 - 2 * _RISK / max(1, len(figures))
    found.judged = len(figures)
    for figure in (figure for figure in figures if figure.worsening > margin):
        sentence = f"{comparison.name(figure.row)} {figure.describe()}."
        if figure.is_clear(confidence):
            found.failures.append(sentence)
        else:
            more = "seeds" if figure.column.is_score else "repeats"
            found.doubts.append(f"Unclear, since noise could explain it: {sentence} Run more {more}.")
    return found


def _new_fault(row: Row, twin: Row) -> str | None:
    statuses, earlier = ({trial.result.status for trial in side.trials} for side in (row, twin))
    if new := sorted(statuses - earlier - {"ok"}):
        return f"ended as {' and '.join(new)}"
    if twin.status == "ok" and (row.status != "ok" or (twin.is_whole and not row.is_whole)):
        return "finished fewer trials than its twin"
    if row.failed_check and not twin.failed_check:
        return "failed the check against the CPU"
    return None


def _costs(row: Row, twin: Row, found: Check) -> Iterator[_Figure]:
    for column, noun, power in ((SPEED, "speed", -1), (MEMORY, "memory", 1)):
        before, after = twin.metric(column.metric), row.metric(column.metric)
        if not (before and after and before.mean > 0 and after.mean > 0):
            found.unjudged[f"{noun}, which was not measured"].append(row)
        elif column is SPEED and (row.is_busy or twin.is_busy):
            found.unjudged["speed, which was measured on a busy machine"].append(row)
        elif min(before.count, after.count) < 2:
            found.unjudged[f"{noun}, which needs repeats=3 or more in both sweeps"].append(row)
        elif column is MEMORY and row.memory_is_lower_bound != twin.memory_is_lower_bound:
            found.unjudged["memory, which is only a lower bound in one sweep"].append(row)
        else:
            worsening = (after.mean / before.mean) ** power - 1
            yield _Figure(row, twin, column, worsening, partial(_differ, before, after))


def _score(row: Row, twin: Row, found: Check) -> Iterator[_Figure]:
    before, after, monitor = twin.score, row.score, row.monitor
    if not (monitor or twin.monitor):
        return
    if not (before and after and monitor) or score_kind(row) != score_kind(twin):
        found.unjudged["the score, which the twins do not both have"].append(row)
    elif is_clear := _score_test(row, twin, f"val_{monitor.name}", before, after):
        lost = (before.mean - after.mean) * (1 if monitor.higher_is_better else -1)
        yield _Figure(row, twin, score_column(monitor.name), lost / (abs(before.mean) or 1e-12), is_clear)
    else:
        found.unjudged["the score, which needs several seeds, or repeats of the same seed"].append(row)


def _score_test(row: Row, twin: Row, name: str, before: Estimate, after: Estimate) -> _Test | None:
    """None if nothing shows how much the score varies."""
    old, new = twin.by_draw(name), row.by_draw(name)
    is_paired, is_repeated = old.keys() == new.keys(), min(before.count, after.count) > 1
    if is_paired and len(old) > 1 and (gaps := row.mean_over({draw: new[draw] - old[draw] for draw in old})):
        return partial(excludes_zero, gaps)
    if is_repeated and (is_paired or min(len(old), len(new)) > 1):
        return partial(_differ, before, after)
    return None


def _differ(before: Estimate, after: Estimate, confidence: float) -> bool:
    return verdict(after, before, confidence) != "cannot tell"
