"""What a comparison comes to, in plain sentences."""

from collections import Counter
from collections.abc import Iterator, Sequence

from runner.analysis.columns import ACCURACY, MEMORY, PERPLEXITY, SPEED, TO_TARGET, Figure
from runner.analysis.comparison import Comparison, Row
from runner.analysis.crossover import crossovers
from runner.analysis.notes import first_of
from runner.analysis.searched import best_found
from runner.analysis.statistics import verdict
from runner.analysis.tuned import conclusions
from runner.common.text import format_number


def what_ran(comparison: Comparison) -> str:
    """What all the trials have in common."""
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


def decisions(comparison: Comparison) -> list[str]:
    """What a table alone does not say."""
    if comparison.tuning:
        return conclusions(comparison, comparison.tuning)
    rows = comparison.contenders
    # Whoever sets a target asks which gets there first, not which takes the most samples a second.
    is_race = len({row.target for row in rows}) == 1 and any(row.reached_target for row in rows)
    return [
        *best_found(comparison),
        *(_at_chance(comparison) if _any_learned(comparison) else []),
        *_targets(comparison),
        *([] if is_race else _fastest(comparison)),
        *crossovers(comparison),
    ]


def findings(comparison: Comparison) -> list[str]:
    """The decisions, and the rest of the table in a few words."""
    if comparison.tuning:
        return decisions(comparison)
    rows = comparison.contenders
    return [
        *_only_row(comparison),
        *decisions(comparison),
        *([] if _any_learned(comparison) else _at_chance(comparison)),
        *_extreme(comparison, rows, MEMORY, "the least memory", "needs the least memory"),
        *_extreme(comparison, rows, ACCURACY, "the highest accuracy"),
        *_extreme(comparison, rows, PERPLEXITY, "the lowest perplexity"),
        *_bounds(comparison),
        *_trouble(comparison),
    ]


def _names(comparison: Comparison, rows: Sequence[Row]) -> str:
    return first_of([comparison.name(row) for row in rows])


def _any_learned(comparison: Comparison) -> bool:
    return any(row.learned for row in comparison.contenders)


def _at_chance(comparison: Comparison) -> Iterator[str]:
    if rows := [row for row in comparison.rows if row.learned is False]:
        so = ", so only the rest are ranked" * _any_learned(comparison)
        yield f"{_names(comparison, rows)} ended at chance accuracy{so}."


def _targets(comparison: Comparison) -> Iterator[str]:
    for target in dict.fromkeys(row.target for row in comparison.rows if row.target is not None):
        goal = f"{100 * target:g}% accuracy"
        reached = [row for row in comparison.contenders if row.target == target and row.reached_target]
        noun, claim = f"the shortest time to {goal}", f"reaches {goal} soonest"
        if ranked := list(_extreme(comparison, reached, TO_TARGET, noun, claim)):
            yield from ranked
        elif reached:
            yield f"{_names(comparison, reached)} reached {goal} in {TO_TARGET.text(reached[0])}."
        if missed := [row for row in comparison.rows if row.target == target and row.reached_target is False]:
            always = " in every run" * any(row.metric(TO_TARGET.metric) for row in missed)
            yield f"{_names(comparison, missed)} did not reach {goal}{always}."


def _only_row(comparison: Comparison) -> Iterator[str]:
    if len(rows := comparison.contenders) == 1:
        phrases = {
            SPEED: " at {} samples/s",
            MEMORY: " in {} of memory",
            ACCURACY: " to {} accuracy",
            PERPLEXITY: " to a perplexity of {}",
        }
        parts = [phrase.format(text) for figure, phrase in phrases.items() if (text := figure.text(rows[0]))]
        yield f"{comparison.name(rows[0])} trained{','.join(parts)}."


def _fastest(comparison: Comparison) -> Iterator[str]:
    speeds = {row: row.speed.mean for row in comparison.contenders if row.speed and row.speed.mean > 0}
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
    elif ties := [row for row, said in verdicts.items() if said == "cannot tell"]:
        yield f"{name(best)} measured fastest ({figures}), {_not_told_from(comparison, ties)}."
    else:
        yield f"{name(best)} is the fastest: {figures}."


def _not_told_from(comparison: Comparison, ties: Sequence[Row]) -> str:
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


def _extreme(
    comparison: Comparison, rows: Sequence[Row], figure: Figure, noun: str, claim: str | None = None
) -> Iterator[str]:
    """`claim` is for a row that beats all others. Learning has none, since repeats share their seed."""
    found = {row: estimate for row in rows if (estimate := row.metric(figure.metric))}
    texts = {row: figure.text(row, margin=False) for row in found}
    if len(set(texts.values())) < 2:
        return
    best, *others = sorted(found, key=lambda row: found[row].mean, reverse=figure is ACCURACY)
    name = comparison.name(best)
    figures = f"{texts[best]}, against {texts[others[-1]]} for {comparison.name(others[-1])}"
    verdicts = {row: verdict(found[best], found[row]) for row in others}
    if ties := [row for row in others if verdicts[row] == "cannot tell" or texts[row] == texts[best]]:
        yield f"{name} measured {noun} ({figures}), {_not_told_from(comparison, ties)}."
    elif claim is None:
        yield f"{name} measured {noun}: {figures} (from one seed each)."
    elif None in verdicts.values():
        yield f"{name} measured {noun}: {figures} (from single runs)."
    elif figure is MEMORY and best.memory_is_lower_bound:
        yield f"{name} measured {noun}: {figures}."
    else:
        yield f"{name} {claim}: {figures}."


def _bounds(comparison: Comparison) -> Iterator[str]:
    profiles = [trial.profile for trial in comparison.trials if trial.profile]
    if len(profiles) == 1:
        yield profiles[0].diagnosis.sentence
    elif profiles:
        counts = Counter(profile.diagnosis.bound_by for profile in profiles).most_common()
        bounds = ", ".join(f"{'launch overhead' if by == 'launch' else by} in {n}" for by, n in counts)
        yield f"Of {len(profiles)} profiled trials, the step is bound by {bounds}."


def _trouble(comparison: Comparison) -> Iterator[str]:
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
