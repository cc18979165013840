"""Every score of every row, by the data and the weights that it was measured on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from runner.analysis.columns import Cell, Columns, score_column
from runner.analysis.comparison import Comparison, Row
from runner.analysis.report import standing
from runner.records.result import Metrics, Result, Scores
from runner.records.scores import judged_scores

_PARTS = {"val": "validation", "test": "test"}


@dataclass(frozen=True)
class ScoreTable:
    title: str
    rows: list[Row]
    groups: dict[str, Columns]  # Under headings such as "test". Each column has a cell for each of `rows`.


def score_tables(comparison: Comparison) -> Iterator[ScoreTable]:
    """A table for each task, and a second one if the best weights of any trial are not its last."""
    tasks = standing.by_task(comparison.rows)
    for task, rows in tasks.items():
        of_task = f" ({task})" * (len(tasks) > 1)
        results = [trial.result for row in rows for trial in row.ok_trials]
        has_best = any(result.best and result.best.steps != result.metrics.steps for result in results)
        if last := _groups(rows, _last):
            yield ScoreTable(f"The last weights{of_task}" * bool(has_best or of_task), rows, last)
        if has_best:
            steps = {"": {"step": list(map(_best_step, rows))}}
            yield ScoreTable(f"The best weights, in best.pt{of_task}", rows, steps | _groups(rows, _best))


def _last(result: Result) -> Scores:
    return result.scores or judged_scores(result)  # The first release kept its scores among the metrics.


def _best(result: Result) -> Scores:
    return result.best.scores if result.best else {}


def _best_step(row: Row) -> str:
    steps = sorted({trial.result.best.steps for trial in row.ok_trials if trial.result.best})
    if not steps:
        return "-"
    return Cell.of(f"{steps[0]:,} to {steps[-1]:,}" if steps[1:] else f"{steps[0]:,}", steps[0])


def _groups(rows: list[Row], scores_of: Callable[[Result], Scores]) -> dict[str, Columns]:
    rows = [_judged_by(scores_of, row) for row in rows]
    trials, groups = [trial for row in rows for trial in row.ok_trials], {}
    for part, heading in _PARTS.items():
        if names := dict.fromkeys(name for trial in trials for name in trial.result.scores.get(part, {})):
            groups[heading] = {
                name: [score_column(name, part).text(row) or "-" for row in rows] for name in names
            }
    return groups


def _judged_by(scores_of: Callable[[Result], Scores], row: Row) -> Row:
    """A copy of the row with only these scores, so that they get the results table's means and intervals."""

    def only(result: Result) -> Result:
        return result.model_copy(update={"scores": scores_of(result), "best": None, "metrics": Metrics()})

    return replace(row, trials=[replace(trial, result=only(trial.result)) for trial in row.trials])
