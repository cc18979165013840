"""The findings of a comparison, as plain sentences."""

from collections import Counter
from collections.abc import Iterator, Sequence

from runner.analysis.columns import (
    ACCURACY,
    MEMORY,
    PERPLEXITY,
    SPEED,
    TO_TARGET,
    MetricColumn,
    score_columns,
)
from runner.analysis.comparison import Comparison, Row
from runner.analysis.crossover import crossovers
from runner.analysis.notes import first_and_more
from runner.analysis.search_findings import best_found
from runner.analysis.statistics import verdict
from runner.analysis.tune_findings import conclusions
from runner.common.text import format_number


def shared_settings(comparison: Comparison) -> str:
    """The model, dataset, input shape, precision and device, as far as all trials share them."""
    described = [
        (
            trial.settings.get("model"),
            trial.settings.get("dataset"),
            "x".join(map(str, trial.result.applied.input_shape or ())),
            trial.settings.get("precision"),
            (machine := trial.result.environment).chip and f"{machine.device} ({machine.chip})",
        )
        for trial in comparison.trials
    ]
    known = [set(filter(None, column)) for column in zip(*described, strict=True)]
    return ", ".join(str(values.pop()) for values in known if len(values) == 1)


def key_findings(comparison: Comparison) -> list[str]:
    """The findings that cannot be read off the table, such as which row is the fastest."""
    if comparison.tuning:
        return conclusions(comparison, comparison.tuning)
    rows = comparison.eligible_rows
    # If all rows share a target, time to target ranks them instead of samples per second.
    ranks_by_target = len({row.target for row in rows}) == 1 and any(row.reached_target for row in rows)
    return [
        *best_found(comparison),
        *(_at_chance(comparison) if _any_learned(comparison) else []),
        *_times_to_target(comparison),
        *([] if ranks_by_target else _fastest(comparison)),
        *crossovers(comparison),
    ]


def findings(comparison: Comparison) -> list[str]:
    """The key findings, followed by a short summary of the rest of the table."""
    if comparison.tuning:
        return key_findings(comparison)
    rows = comparison.eligible_rows
    return [
        *_only_row(comparison),
        *key_findings(comparison),
        *([] if _any_learned(comparison) else _at_chance(comparison)),
        *_best_by(comparison, rows, MEMORY, "the least memory", "needs the least memory"),
        *_best_by(comparison, rows, ACCURACY, "the highest accuracy"),
        *_best_by(comparison, rows, PERPLEXITY, "the lowest perplexity"),
        *_score_ranges(comparison),
        *_bottlenecks(comparison),
        *_problems(comparison),
    ]


def _names(comparison: Comparison, rows: Sequence[Row]) -> str:
    return first_and_more([comparison.name(row) for row in rows])


def _any_learned(comparison: Comparison) -> bool:
    return any(row.learned for row in comparison.eligible_rows)


def _at_chance(comparison: Comparison) -> Iterator[str]:
    if rows := [row for row in comparison.rows if row.learned is False]:
        consequence = ", so only the rest are ranked" * _any_learned(comparison)
        has_accuracy = all(row.metric(ACCURACY.metric) for row in rows)
        level = "at chance accuracy" if has_accuracy else "no better than guessing"
        yield f"{_names(comparison, rows)} ended {level}{consequence}."


def _times_to_target(comparison: Comparison) -> Iterator[str]:
    for target in dict.fromkeys(row.target for row in comparison.rows if row.target is not None):
        goal = f"{100 * target:g}% accuracy"
        reached = [row for row in comparison.eligible_rows if row.target == target and row.reached_target]
        noun, claim = f"the shortest time to {goal}", f"reaches {goal} soonest"
        if ranked := list(_best_by(comparison, reached, TO_TARGET, noun, claim)):
            yield from ranked
        elif reached:
            yield f"{_names(comparison, reached)} reached {goal} in {TO_TARGET.text(reached[0])}."
        if missed := [row for row in comparison.rows if row.target == target and row.reached_target is False]:
            always = " in every run" * any(row.metric(TO_TARGET.metric) for row in missed)
            yield f"{_names(comparison, missed)} did not reach {goal}{always}."


def _only_row(comparison: Comparison) -> Iterator[str]:
    if len(rows := comparison.eligible_rows) == 1:
        phrases = {
            SPEED: " at {} samples/s",
            MEMORY: " in {} of memory",
            ACCURACY: " to {} accuracy",
            PERPLEXITY: " to a perplexity of {}",
        }
        parts = [phrase.format(text) for column, phrase in phrases.items() if (text := column.text(rows[0]))]
        parts += [f" to {score.heading} {score.text(rows[0])}" for score in _other_scores(comparison, rows)]
        yield f"{comparison.name(rows[0])} trained{','.join(parts)}."


def _fastest(comparison: Comparison) -> Iterator[str]:
    speeds = {row: row.speed.mean for row in comparison.eligible_rows if row.speed and row.speed.mean > 0}
    if len(speeds) < 2:
        return
    best, second, *_ = ranked = sorted(speeds, key=speeds.__getitem__, reverse=True)
    first = next(iter(speeds))
    other = second if best is first else first
    name = comparison.name
    figures = (
        f"{format_number(speeds[best])} samples/s, {best.ratio_to(other):.2f}x the speed of {name(other)}"
    )
    verdicts = {row: best.verdict_against(row) for row in ranked[1:]}
    if None in verdicts.values():
        yield f"{name(best)} measured fastest: {figures}. {_why_no_verdict(comparison)}"
    elif ties := [row for row, outcome in verdicts.items() if outcome == "cannot tell"]:
        yield f"{name(best)} measured fastest ({figures}), {_tie_clause(comparison, ties)}."
    else:
        yield f"{name(best)} is the fastest: {figures}."


def _tie_clause(comparison: Comparison, ties: Sequence[Row]) -> str:
    more = f" or {len(ties) - 1} more" if len(ties) > 1 else ""
    return f"but cannot be told from {comparison.name(ties[0])}{more}"


def _why_no_verdict(comparison: Comparison) -> str:
    if comparison.is_repeated:
        return "Some settings ran only once."
    if any(sweep.record.trials is None for sweep in comparison.sweeps):
        return "For a verdict, sweep the best values with repeats=3."
    if any(trial.settings.get("repeats", 1) > 1 for trial in comparison.trials):
        return "Too few repeats finished for a verdict."
    return "Add repeats=3 for a verdict."


def _best_by(
    comparison: Comparison, rows: Sequence[Row], column: MetricColumn, noun: str, claim: str | None = None
) -> Iterator[str]:
    """Names the best row by one metric. `claim` is the wording for a row that clearly beats all others.

    Scores have no `claim`: repeats share their seed, so they do not show how much a score varies.
    """
    found = {row: estimate for row in rows if (estimate := row.metric(column.metric))}
    texts = {row: column.text(row, margin=False) for row in found}
    if len(set(texts.values())) < 2:
        return
    best, *others = sorted(found, key=lambda row: found[row].mean, reverse=column is ACCURACY)
    name = comparison.name(best)
    figures = f"{texts[best]}, against {texts[others[-1]]} for {comparison.name(others[-1])}"
    verdicts = {row: verdict(found[best], found[row]) for row in others}
    if ties := [row for row in others if verdicts[row] == "cannot tell" or texts[row] == texts[best]]:
        yield f"{name} measured {noun} ({figures}), {_tie_clause(comparison, ties)}."
    elif claim is None:
        yield f"{name} measured {noun}: {figures} (from one seed each)."
    elif None in verdicts.values():
        yield f"{name} measured {noun}: {figures} (from single runs)."
    elif column is MEMORY and best.memory_is_lower_bound:
        yield f"{name} measured {noun}: {figures}."
    else:
        yield f"{name} {claim}: {figures}."


def _other_scores(comparison: Comparison, rows: Sequence[Row]) -> list[MetricColumn]:
    """The scores that these rows have, besides accuracy and perplexity."""
    others = (score for score in score_columns(comparison) if score not in (ACCURACY, PERPLEXITY))
    return [score for score in others if any(row.metric(score.metric) for row in rows)]


def _score_ranges(comparison: Comparison) -> Iterator[str]:
    """A result does not say whether a higher score is better, so this names both ends."""
    rows, name = comparison.eligible_rows, comparison.name
    for score in _other_scores(comparison, rows):
        means = {row: found.mean for row in rows if (found := row.metric(score.metric))}
        low, high = min(means, key=means.__getitem__), max(means, key=means.__getitem__)
        if score.text(low) != score.text(high):
            yield (
                f"{score.heading} ranges from {score.text(low)} for {name(low)} "
                f"to {score.text(high)} for {name(high)} (from one seed each)."
            )


def _bottlenecks(comparison: Comparison) -> Iterator[str]:
    profiles = [trial.profile for trial in comparison.trials if trial.profile]
    if len(profiles) == 1:
        yield profiles[0].diagnosis.sentence
    elif profiles:
        counts = Counter(profile.diagnosis.bound_by for profile in profiles).most_common()
        bounds = ", ".join(f"{'launch overhead' if by == 'launch' else by} in {n}" for by, n in counts)
        yield f"Of {len(profiles)} profiled trials, the step is bound by {bounds}."


def _problems(comparison: Comparison) -> Iterator[str]:
    trials = comparison.trials
    whole = f"of {len(trials)} trial{'s' * (len(trials) != 1)}"
    failures = Counter(trial.result.status for trial in trials if trial.result.status != "ok")
    if not trials:
        yield "No trial has a result."
    if failures:
        kinds = ", ".join(f"{count} {status}" for status, count in failures.most_common())
        yield f"{failures.total()} {whole} did not finish: {kinds}."
    if wrong := sum(trial.result.verified is False for trial in trials):
        yield f"{wrong} {whole} failed the check against the CPU."
    if slowed := [trial.slowdown for trial in trials if trial.slowdown]:
        yield f"{len(slowed)} {whole} slowed while running, by up to {max(slowed):.0%}."
