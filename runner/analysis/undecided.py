"""Which rows `repeats=auto` has yet to repeat, and what it says of those that stay undecided."""

from collections.abc import Iterator

from runner.analysis.comparison import Comparison, Row
from runner.analysis.row import lowest
from runner.analysis.twin_findings import labels
from runner.spec.repeats import stages


def further_repeats(comparison: Comparison) -> dict[Row, int]:
    """How many more each row needs for its next stage. It follows from the stored results alone."""
    timed = [row for row in comparison.rows if row.max_repeats and row.speed]
    # A row between two stages was interrupted, and is not judged until it has reached the next.
    goals = {row: _next_stage(row, row.repeats - 1) for row in timed}
    if all(goals[row] <= row.repeats for row in timed):
        for pair in _undecided(comparison):
            done = min(row.repeats for row in pair)
            goals |= {row: max(goals[row], _next_stage(row, done)) for row in pair}
    return {row: goal - row.repeats for row, goal in goals.items() if goal > row.repeats}


def out_of_budget(comparison: Comparison) -> Iterator[str]:
    if len(comparison.sweeps) > 1:
        return
    spent = [
        row for row, other in _undecided(comparison) if min(row.repeats, other.repeats) >= row.max_repeats
    ]
    if rows := list(dict.fromkeys(spent)):
        yield (
            f"Still undecided after max_repeats={rows[0].max_repeats}: {labels(rows)}. "
            f"In a new sweep, raise that or margin={comparison.margin:g}, or time for longer."
        )


def _undecided(comparison: Comparison) -> list[tuple[Row, Row]]:
    """Each row is judged against the baseline, and against the fastest for as long as both still run."""
    timed = [row for row in comparison.rows if row.max_repeats and row.speed]
    if not (timed and (baseline := comparison.baseline)):
        return []
    pairs = [(row, baseline) for row in timed if row is not baseline]
    if rivals := [row for row in comparison.eligible_rows if row in timed and not row.is_busy]:
        fastest, most = lowest(rivals, "samples_per_second", -1), max(row.repeats for row in timed)
        others = [row for row in rivals if row is not fastest and baseline not in (row, fastest)]
        pairs += [(row, fastest) for row in others if row.repeats == fastest.repeats == most]
    return [pair for pair in pairs if comparison.judge.speed(*pair) in (None, "cannot tell")]


def _next_stage(row: Row, done: int) -> int:
    return next((count for count in stages(row.max_repeats) if count > done), row.max_repeats)
