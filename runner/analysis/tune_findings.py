"""The findings of `tune`, as plain sentences."""

from collections.abc import Iterator

from runner.analysis.columns import ENERGY, MEMORY, POWER, SPEED
from runner.analysis.comparison import Comparison, Row
from runner.common.text import format_bytes, some_of
from runner.records.tuning import HEADROOM, Setting, Tuning

SUPERLATIVES = {"speed": "fastest", "energy": "most efficient", "power": "least power-hungry"}
_COSTS = {"energy": ENERGY, "power": POWER}


def conclusions(comparison: Comparison, tuning: Tuning) -> list[str]:
    rows = {trial.number: row for row in comparison.rows for trial in row.trials}
    found = [*_winner(comparison, tuning, rows), *_largest(tuning, rows)]
    if rows:
        found.append(
            f"Each trial had to fit in {format_bytes(tuning.allowed_bytes)}, which leaves {HEADROOM:.0%} of "
            f"{format_bytes(tuning.memory_bytes)} free."
        )
    # A second try counts in the place of the first.
    last = {(_name(row), n in tuning.confirmations): row for n, row in rows.items() if row.ok_trials}
    if busy := [f"#{row.label}" for row in last.values() if row.is_busy]:
        found.append(f"{some_of(busy)} ran on a busy machine, so another setting may be better. Tune again.")
    if tuning.ran_out_of_time:
        found.append(f"time_budget={tuning.time_budget:g} left some settings untried. Raise it to try them.")
    return found


def _winner(comparison: Comparison, tuning: Tuning, rows: dict[int, Row]) -> Iterator[str]:
    if tuning.winner not in rows:
        yield f"There is nothing to recommend: {_why_no_winner(comparison, tuning)}"
        return
    best = rows[tuning.winner]
    # Where a setting had a longer confirmation run, that run counts instead of its probe.
    longer = {_name(rows[number]): rows[number] for number in tuning.confirmations if number in rows}
    counted = (longer.get(_name(row), row) for row in comparison.rows if row.speed)
    first = next((row for row in counted if row.speed), best)
    column = _COSTS.get(tuning.objective)
    cost = f"{column.text(best)} {column.heading} and " if column else ""
    yield (
        f"{SUPERLATIVES[tuning.objective].capitalize()} that fits: {_name(best)}, at {cost}"
        f"{SPEED.text(best)} samples/s in {MEMORY.text(best)}, confirmed by a longer run (#{best.label})."
    )
    if (ratio := _gain(tuning, best, first)) > 1:
        gain = f"{1 / ratio:.2f}x the {tuning.objective}" if column else f"{ratio:.2f}x the speed"
        yield f"That is {gain} of the first that fitted (#{first.label})."
    yield from _better_probes(comparison, tuning, best, longer)
    samples = best.ok_trials[0].result.metrics.train_samples
    if samples and (tuning.effective_batch or 0) > samples:
        yield f"The training set has only {samples:,} samples, so no step reaches effective_batch."
    if tuning.effective_batch is None and {"batch", "accumulation"} & set(comparison.keys):
        yield "The samples in a step change what the model learns. effective_batch=N holds them fixed."


def _gain(tuning: Tuning, row: Row, other: Row) -> float:
    """How many times better `row` is at the objective; 0 if the two cannot be compared."""
    if row.is_busy or other.is_busy:
        return 0
    if not (column := _COSTS.get(tuning.objective)):
        return row.ratio_to(other) or 0
    ours, theirs = (each.metric(column.metric) for each in (row, other))
    is_alike = row.trials[0].result.energy_basis == other.trials[0].result.energy_basis
    return theirs.mean / ours.mean if ours and theirs and is_alike else 0


def _better_probes(
    comparison: Comparison, tuning: Tuning, best: Row, longer: dict[str, Row]
) -> Iterator[str]:
    """Explains why rows that measured better than the winner did not win."""
    unconfirmed, better = [], "faster" if tuning.objective == "speed" else f"less {tuning.objective}"
    for row in comparison.rows:
        if _gain(tuning, row, best) <= 1:
            continue
        if again := longer.get(_name(row)):
            outcome = "counts in its place" if again.status == "ok" else f"ended as {again.status}"
            yield f"#{row.label} measured {better}, but its longer run (#{again.label}) {outcome}."
        else:
            unconfirmed.append(f"#{row.label}")
    if unconfirmed:
        yield f"{', '.join(unconfirmed)} measured {better}, but had no longer run."


def _why_no_winner(comparison: Comparison, tuning: Tuning) -> str:
    stored, statuses = comparison.sweeps[0], {row.status for row in comparison.rows}
    if stored.record.status != "finished":
        return "the search has not ended."
    if tuning.objective != "speed" and "ok" in statuses and not tuning.front:
        return "the energy counters stalled. Tune for speed instead."
    if tuning.ran_out_of_time or "timeout" in statuses:
        return "time ran out first. Raise time_budget."
    if "ok" in statuses:
        return "no setting that fitted passed the longer run."
    if "oom" in statuses:
        return "no setting fits. Allow more memory, or use a smaller model, dataset.size or dataset.limit."
    return "no setting trained."


def _largest(tuning: Tuning, rows: dict[int, Row]) -> Iterator[str]:
    if tuning.largest not in rows:
        return
    row = rows[tuning.largest]
    batch, mode = row.value("batch"), row.describe(Setting._fields[2:])
    if tuning.too_large in rows:
        failed = rows[tuning.too_large]
        yield (
            f"Largest batch that fits: {batch}, with {mode} (#{row.label}); "
            f"{failed.value('batch')} does not (#{failed.label})."
        )
    else:
        yield f"Largest batch that was tried and fits: {batch}, with {mode} (#{row.label})."


def _name(row: Row) -> str:
    return row.describe(Setting._fields)
