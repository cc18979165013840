"""What a comparison comes to, in plain sentences."""

from collections import Counter
from collections.abc import Callable, Iterator

from runner.analysis.columns import ACCURACY, MEMORY, PERPLEXITY, SPEED, Figure
from runner.analysis.comparison import Comparison, Row
from runner.analysis.crossover import crossovers
from runner.analysis.tuned import conclusions
from runner.text import format_number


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
    return [*_fastest(comparison), *crossovers(comparison)]


def findings(comparison: Comparison) -> list[str]:
    """The decisions, and the rest of the table in a few words."""
    if comparison.tuning:
        return decisions(comparison)
    return [
        *_only_row(comparison),
        *decisions(comparison),
        *_extreme(comparison, MEMORY, min, "needs the least memory"),
        *_extreme(comparison, ACCURACY, max, "is the most accurate"),
        *_extreme(comparison, PERPLEXITY, min, "has the lowest perplexity"),
        *_bounds(comparison),
        *_trouble(comparison),
    ]


def _sound_rows(comparison: Comparison) -> list[Row]:
    """A row that computes the wrong thing wins nothing."""
    return [row for row in comparison.rows if row.status == "ok" and not row.failed_check]


def _only_row(comparison: Comparison) -> Iterator[str]:
    if len(rows := _sound_rows(comparison)) == 1:
        phrases = {
            SPEED: " at {} samples/s",
            MEMORY: " in {} of memory",
            ACCURACY: " to {} accuracy",
            PERPLEXITY: " to a perplexity of {}",
        }
        parts = [phrase.format(text) for figure, phrase in phrases.items() if (text := figure.text(rows[0]))]
        yield f"{comparison.name(rows[0])} trained{','.join(parts)}."


def _fastest(comparison: Comparison) -> Iterator[str]:
    speeds = {row: row.speed.mean for row in _sound_rows(comparison) if row.speed and row.speed.mean > 0}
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
    elif ties := [row for row, verdict in verdicts.items() if verdict == "cannot tell"]:
        more = f" or {len(ties) - 1} more" if len(ties) > 1 else ""
        yield f"{name(best)} measured fastest ({figures}), but cannot be told from {name(ties[0])}{more}."
    else:
        yield f"{name(best)} is the fastest: {figures}."


def _why_no_verdict(comparison: Comparison) -> str:
    if comparison.is_repeated:
        return "Some settings ran only once."
    if any(sweep.record.trials is None for sweep in comparison.sweeps):
        return "For a verdict, sweep the best values with repeats=3."
    if any(trial.settings.get("repeats", 1) > 1 for trial in comparison.trials):
        return "Too few repeats finished for a verdict."
    return "Add repeats=3 for a verdict."


def _extreme(comparison: Comparison, figure: Figure, pick: Callable[..., Row], claim: str) -> Iterator[str]:
    means = {row: found.mean for row in _sound_rows(comparison) if (found := row.metric(figure.metric))}
    texts = {row: figure.text(row, margin=False) for row in means}
    if len(set(texts.values())) > 1:
        best, worst = pick(means, key=means.get), pick(means, key=lambda row: -means[row])
        ties = sum(text == texts[best] for text in texts.values()) - 1
        tied = f", level with {ties} more" if ties else ""
        yield (
            f"{comparison.name(best)} {claim}{tied}: {texts[best]}, "
            f"against {texts[worst]} for {comparison.name(worst)}."
        )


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
