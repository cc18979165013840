"""The sentences under a table that explain its marks and columns."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from runner.analysis.columns import (
    ERROR,
    MEMORY,
    SPEED,
    TIMES_OR_DIVIDED,
    TO_TARGET,
    TOO_WIDE,
    is_at_chance,
    metric_columns,
    mixes_memory_methods,
    with_energy,
)
from runner.analysis.comparison import Comparison, Row
from runner.common.text import some_of
from runner.records.scores import is_judged_by_best


def captions(comparison: Comparison, with_ratios: bool = True, with_energy_method: bool = True) -> list[str]:
    found = list(_interval_captions(comparison))
    if with_ratios:
        found += _verdict_captions(comparison)
    if with_ratios and len(comparison.sweeps) > 1:
        found.append("Each ratio is against the row's twin in A.")
    if not comparison.tuning and any(is_judged_by_best(trial.result) for trial in comparison.trials):
        found.append("With patience, the scores are those of the best evaluation.")
    if comparison.tuning and comparison.tuning.front:
        found.append("front: no other setting was both faster and smaller.")
    if not comparison.tuning and any(row.metric(TO_TARGET.metric) for row in comparison.rows):
        found.append("Time to target includes warm-up and compiling, but not evaluation.")
    if any(row.metric(ERROR.metric) for row in comparison.rows):
        found.append("vs fp32: the outputs' relative distance from those of plain fp32.")
    if with_energy_method and (not comparison.tuning or comparison.tuning.objective != "speed"):
        found += energy_captions(comparison.rows)
    if mixes_memory_methods(comparison.rows):
        found.append(
            "Some memory is a process's growth and some an allocator's peak. The two do not compare."
        )
    if any(row.failed_check for row in comparison.rows):
        found.append("! marks a row that failed the check against the CPU.")
    if any(map(is_at_chance, comparison.rows)):
        found.append("? marks a row that learned nothing.")
    if any(row.is_busy for row in comparison.rows):
        found.append("~ marks a row that was timed on a busy machine.")
    if left_out := sum(len(row.ok_trials) - len(row.timed_trials) for row in comparison.rows):
        found.append(f"The timings leave out {left_out} of the runs, in which the machine was busy.")
    return found


def energy_captions(rows: Sequence[Row]) -> Iterator[str]:
    labels: dict[str, dict[str, None]] = defaultdict(dict)
    for row in rows:
        for result in with_energy(row):
            labels[result.energy_method or "NVML: GPU"][f"#{row.label}"] = None
    if labels:
        methods = (
            f"{name} ({some_of([*at], 3)})" if len(labels) > 1 else name for name, at in labels.items()
        )
        yield f"Energy is from {'; '.join(methods)}. It includes other programs' use."
    if lacking := dict.fromkeys(part for row in rows for r in with_energy(row) for part in r.energy_lacks):
        yield f">= marks a partial sum of energy. Missing or stalled: {', '.join(lacking)}."


def _interval_captions(comparison: Comparison) -> Iterator[str]:
    """What the means and their intervals are."""
    rows = comparison.rows
    if comparison.is_repeated:
        count = _span(row.speed.count for row in rows if row.speed)
        is_wide = any(
            TIMES_OR_DIVIDED in (c.text(row) or "") for row in rows for c in (SPEED, MEMORY, TO_TARGET)
        )
        marks = f"± or {TIMES_OR_DIVIDED}" if is_wide else "±"
        is_warm = any(trial.result.warm_start for trial in comparison.trials)
        samples = "trials" if is_warm else "processes"
        yield f"Geometric means of {count} {samples}; {marks} is the 95% interval."
        if is_warm:
            yield "They shared a process. isolation=process widens it by how processes differ."
    if seeded := [len(row.seeds) for row in rows if len(row.seeds) > 1 and not row.folds]:
        yield f"Scores are means of {_span(seeded)} seeds, with Student's 95% interval in the score's unit."
    if folded := [row.folds for row in rows if row.folds]:
        yield (
            f"Scores are means of {_span(folded)} folds, with a 95% interval in the score's unit, "
            "widened for the training data that folds share (Nadeau and Bengio)."
        )
    if any(TOO_WIDE in text for texts in metric_columns(comparison).values() for text in texts):
        yield f"{TOO_WIDE} marks a mean whose runs are too few, or too far apart, for a useful interval."


def _verdict_captions(comparison: Comparison) -> Iterator[str]:
    margin = f"{100 * comparison.margin:g}%"
    if "same" in comparison.speed_verdicts.values():
        yield f"same: the speeds are within {margin} of each other."
    if comparison.assumes_equal_noise:
        yield "A verdict here assumes that the rows are equally noisy. repeats=5 would check."
    if "same" in comparison.score_verdicts.values():
        yield f"same score: it is within {margin} of the baseline's error."
    if len({row.repeats for row in comparison.rows if row.max_repeats and row.speed}) > 1:
        yield "Each ratio and verdict is of the rounds in which both rows ran."


def _span(counts: Iterable[int]) -> str:
    low, *others = sorted(set(counts))
    return f"{low} to {others[-1]}" if others else str(low)
