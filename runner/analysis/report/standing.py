"""Which rows may head a ranking on the page, and how the others are marked."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import median_low

from runner.analysis.comparison import Comparison, Row
from runner.analysis.ranking import rankings
from runner.analysis.stored import Trial
from runner.analysis.twins import data_name

# A value that is this many times the usual size has run away.
_RUNAWAY = 100


def mark(row: Row, is_timing: bool = True) -> str | None:
    """Why the row's figures must not be taken for a result. A busy machine spoils only the timings."""
    if row.status != "ok":
        return row.status
    if row.failed_check:
        return "failed the check"
    if row.learned is False and not row.sweep.tuning:  # The probes of `tune` are too short to learn.
        return "learned nothing"
    if not row.is_whole:
        return f"only {row.ok_draws} of {row.planned_draws}"
    return "busy machine" if is_timing and row.is_busy else None


def tier(row: Row, is_timing: bool = True) -> int:
    """0 for a sound row, 1 for a marked one and 2 for one that failed. Rankings go tier by tier."""
    return bool(mark(row, is_timing)) + (row.status != "ok")


def title(comparison: Comparison, row: Row) -> str:
    setting = row.describe(comparison.keys) or row.value("model")
    return f"#{row.label} {setting}" + (f" ({flaw})" if (flaw := mark(row)) else "")


def shown_trial(row: Row) -> Trial:
    """The trial whose curves and predictions stand for the row."""
    return (row.ok_trials or row.trials)[0]


def by_task(rows: Iterable[Row]) -> dict[str, list[Row]]:
    """The rows that finished, by their task."""
    tasks: dict[str, list[Row]] = {}
    for row in rows:
        if row.ok_trials:
            result = row.ok_trials[0].result
            # The first release stored no task, and had these two.
            task = result.task or ("language_model" if result.metrics.val_perplexity else "classification")
            tasks.setdefault(task, []).append(row)
    return tasks


def best_first(comparison: Comparison, rows: Iterable[Row]) -> list[Row]:
    """Where there are several rankings, as for different data, their winners come first."""
    places = {row: place for ranking in rankings(comparison) for place, row in enumerate(ranking.rows)}
    return sorted(rows, key=lambda row: (tier(row, is_timing=False), places.get(row, len(places))))


def without_runaways(values: Mapping[Row, Sequence[float]]) -> list[float]:
    """The values that an axis should show. It leaves out those of a divergence, which would flatten the rest.

    The usual size, for each task and dataset, is that of the soundest rows' first values or the best's last.
    """
    kinds: dict[object, list[Row]] = {}
    for row in [row for row in values if row.status != "diverged"] or values:
        kinds.setdefault((shown_trial(row).result.task, data_name(row)), []).append(row)
    kept = []
    for rows in kinds.values():
        tiers = {row: tier(row, is_timing=False) for row in rows}
        soundest = [row for row in rows if tiers[row] == min(tiers.values())]
        usual = median_low(abs(values[row][0]) for row in soundest)
        if gains := {row: gain for row in soundest if (gain := _gain(row)) is not None}:
            # A score such as BLEU may rightly grow a hundredfold.
            usual = max(usual, abs(values[max(gains, key=gains.__getitem__)][-1]))
        kept += [value for row in rows for value in values[row] if abs(value) <= max(1, _RUNAWAY * usual)]
    return kept


def _gain(row: Row) -> float | None:
    if not (row.monitor and row.score):
        return None
    return row.score.mean if row.monitor.higher_is_better else -row.score.mean
