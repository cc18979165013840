"""The findings of a comparison, as plain sentences."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from runner.analysis.columns import (
    ACCURACY,
    ENERGY,
    LATENCY,
    MEMORY,
    SPEED,
    TO_TARGET,
    MetricColumn,
    mixes_memory_methods,
    score_column,
)
from runner.analysis.comparison import Comparison, Row
from runner.analysis.crossover import crossovers
from runner.analysis.judge import TIES
from runner.analysis.notes import first_and_more
from runner.analysis.ranking import Ranking, rankings
from runner.analysis.row import is_timing, lowest
from runner.analysis.search_findings import best_found
from runner.analysis.statistics import verdict
from runner.analysis.tune_findings import conclusions
from runner.analysis.twin_findings import against_twins
from runner.analysis.undecided import out_of_budget
from runner.common.text import format_number

_MEDIAN = replace(LATENCY, format=lambda ms: f"{format_number(ms)} ms")
_JOULES = replace(ENERGY, format=lambda joules: f"{format_number(joules)} J per sample")


def shared_settings(comparison: Comparison) -> str:
    """The model, dataset, input shape, precision and device, as far as all trials share them."""
    described = [
        (
            trial.settings.get("model.repo") or trial.settings.get("model"),
            trial.settings.get("dataset"),
            _shape(trial.result.applied.input_shape or ()),
            trial.settings.get("precision"),
            (machine := trial.result.environment).chip and f"{machine.device} ({machine.chip})",
        )
        for trial in comparison.trials
    ]
    known = [set(filter(None, column)) for column in zip(*described, strict=True)]
    return ", ".join(str(values.pop()) for values in known if len(values) == 1)


def _shape(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes)) + " inputs" * (len(sizes) == 1)


def chosen_tasks(comparison: Comparison) -> list[str]:
    """What `task=auto` chose, and why."""
    chosen = ((trial.result.task, trial.result.applied.task_reason) for trial in comparison.trials)
    return [f"task=auto chose {task}: {why.rstrip('.')}." for task, why in dict.fromkeys(chosen) if why]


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
        *_unfinished_folds(comparison),
        *best_scores(comparison),
        *_busy(comparison),
        *against_twins(comparison),
        *_times_to_target(comparison),
        *([] if ranks_by_target else _in_each_mode(comparison, _fastest)),
        *_best_by(comparison, rows, _MEDIAN, "the lowest median latency", "has the lowest median latency"),
        *crossovers(comparison),
        *out_of_budget(comparison),
    ]


def findings(comparison: Comparison) -> list[str]:
    """The key findings, followed by a short summary of the rest of the table."""
    if comparison.tuning:
        return key_findings(comparison)
    return [
        *_only_row(comparison),
        *key_findings(comparison),
        *([] if _any_learned(comparison) else _at_chance(comparison)),
        *_in_each_mode(comparison, _smallest),
        *_in_each_mode(comparison, _most_efficient),
        *_bottlenecks(comparison),
        *_problems(comparison),
    ]


def _in_each_mode(
    comparison: Comparison, find: Callable[[Comparison, Sequence[Row]], Iterator[str]]
) -> Iterator[str]:
    for rows in comparison.eligible_by_mode:
        yield from find(comparison, rows)


def _smallest(comparison: Comparison, rows: Sequence[Row]) -> Iterator[str]:
    if not mixes_memory_methods(rows):
        yield from _best_by(comparison, rows, MEMORY, "the least memory", "needs the least memory")


def _most_efficient(comparison: Comparison, rows: Sequence[Row]) -> Iterator[str]:
    """A counter that stalled would flatter its row, so all must have been measured alike."""
    if len({trial.result.energy_basis for row in rows for trial in row.timed_trials} - {None}) == 1:
        yield from _best_by(comparison, rows, _JOULES, "the least energy", "needs the least energy")


def _busy(comparison: Comparison) -> Iterator[str]:
    if len(comparison.rows) > 1 and (rows := [row for row in comparison.rows if row.is_busy]):
        yield f"Not ranked by speed, because the machine was busy: {_names(comparison, rows)}."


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
        elif quiet := [row for row in reached if not row.is_busy]:
            yield f"{_names(comparison, quiet)} reached {goal} in {TO_TARGET.text(quiet[0])}."
        elif reached:
            yield f"{_names(comparison, reached)} reached {goal}, on a busy machine."
        if missed := [row for row in comparison.rows if row.target == target and row.reached_target is False]:
            always = " in every run" * any(row.metric(TO_TARGET.metric) for row in missed)
            yield f"{_names(comparison, missed)} did not reach {goal}{always}."


def _only_row(comparison: Comparison) -> Iterator[str]:
    if len(rows := comparison.eligible_rows) == 1:
        row = rows[0]
        phrases = {SPEED: " at {} samples/s", MEMORY: " in {} of memory"}
        parts = [phrase.format(text) for column, phrase in phrases.items() if (text := column.text(row))]
        if row.monitor and (score := (column := score_column(row.monitor.name)).text(row)):
            parts.append(f" to {column.heading} {score}")
        yield f"{comparison.name(row)} {'trained' if row.mode == 'train' else 'ran'}{','.join(parts)}."


def _unfinished_folds(comparison: Comparison) -> Iterator[str]:
    if rows := [row for row in comparison.rows if row.folds and row.monitor and not row.score]:
        yield f"{_names(comparison, rows)} did not finish every fold, which leaves no mean to show."


def best_scores(comparison: Comparison) -> Iterator[str]:
    found = rankings(comparison)
    if len(found) > 1:
        yield "The rows differ in their task, score or data, and only those that share all three are ranked."
    for ranking in found:
        if len(ranking.rows) > 1 and ranking.winner.learned is not False:
            yield from _best_score(comparison, ranking)


def _best_score(comparison: Comparison, ranking: Ranking) -> Iterator[str]:
    column = score_column(ranking.monitor.name)
    best, *others = ranking.rows
    texts = {row: column.text(row, margin=False) for row in ranking.rows}
    if len(set(texts.values())) < 2:
        return
    noun = f"the {'highest' if ranking.monitor.higher_is_better else 'lowest'} {column.heading}"
    name = comparison.name(best) + (f" ({ranking.caveat})" if ranking.caveat else "")
    figures = f"{texts[best]}, against {texts[others[-1]]} for {comparison.name(others[-1])}"
    # Without seeds there is no verdict, but repeats can still show that a lead is only noise.
    verdicts = {
        row: comparison.judge.score(best, row) or verdict(best.score, row.score)
        for row in others
        if best.score and row.score
    }
    if ties := {row: found for row, found in verdicts.items() if found in TIES or texts[row] == texts[best]}:
        yield f"{name} measured {noun} ({figures}), {_tie_clause(comparison, ties)}."
    elif all(row.planned_draws == 1 for row in ranking.rows):  # Repeats do not show how much a score varies.
        yield f"{name} measured {noun}: {figures} (from one seed each)."
    elif None in verdicts.values() or any(row.planned_draws == 1 for row in ranking.rows):
        yield f"{name} measured {noun}: {figures} (some from one seed)."
    else:
        yield f"{name} has {noun}: {figures}."


def _fastest(comparison: Comparison, rows: Sequence[Row]) -> Iterator[str]:
    speeds = {row: row.speed.mean for row in rows if row.speed and row.speed.mean > 0 and not row.is_busy}
    # Where every sweep has one row, the sentence on twins has said it all.
    if len(speeds) < 2 or len(comparison.rows) == len(comparison.twins) + 1:
        return
    best, first = lowest(speeds, SPEED.metric, -1), next(iter(speeds))
    others = sorted((row for row in speeds if row is not best), key=speeds.__getitem__, reverse=True)
    other = others[0] if best is first else first
    name = comparison.name
    figures = (
        f"{format_number(speeds[best])} samples/s, {best.ratio_to(other):.2f}x the speed of {name(other)}"
    )
    verdicts = {row: comparison.judge.speed(best, row) for row in others}
    if None in verdicts.values():
        yield f"{name(best)} measured fastest: {figures}. {_why_no_verdict(comparison)}"
    elif ties := {row: found for row, found in verdicts.items() if found != "faster"}:
        yield f"{name(best)} measured fastest ({figures}), {_tie_clause(comparison, ties)}."
    else:
        yield f"{name(best)} is the fastest: {figures}."


def _tie_clause(comparison: Comparison, ties: Mapping[Row, str | None]) -> str:
    if unclear := [row for row, found in ties.items() if found != "same"]:
        more = f" or {len(unclear) - 1} more" if len(unclear) > 1 else ""
        return f"but cannot be told from {comparison.name(unclear[0])}{more}"
    return f"but {_names(comparison, list(ties))} {'are' if len(ties) > 1 else 'is'} the same"


def _why_no_verdict(comparison: Comparison) -> str:
    if any(trial.result.busy and trial.settings.get("repeats", 1) != 1 for trial in comparison.trials):
        return "Too few repeats had the machine to themselves for a verdict."
    if comparison.is_repeated:
        return "Some settings ran only once."
    if any(sweep.record.trials is None for sweep in comparison.sweeps):
        return "For a verdict, sweep the best values with repeats=3."
    if any(trial.settings.get("repeats", 1) != 1 for trial in comparison.trials):
        return "Too few repeats finished for a verdict."
    return "Add repeats=3 for a verdict."


def _best_by(
    comparison: Comparison, rows: Sequence[Row], column: MetricColumn, noun: str, claim: str
) -> Iterator[str]:
    """Names the row with the lowest cost. `claim` is the wording for one that clearly beats all others."""
    rows = [row for row in rows if not (row.is_busy and is_timing(column.metric))]
    found = {row: estimate for row in rows if (estimate := row.metric(column.metric))}
    texts = {row: column.text(row, margin=False) for row in found}
    if len(set(texts.values())) < 2:
        return
    best = lowest(found, column.metric)
    others = sorted((row for row in found if row is not best), key=lambda row: found[row].mean)
    name = comparison.name(best)
    figures = f"{texts[best]}, against {texts[others[-1]]} for {comparison.name(others[-1])}"
    verdicts = {row: comparison.judge.figure(best, row, column.metric) for row in others}
    unbeaten = [row for row in others if verdicts[row] not in ("lower", None) or texts[row] == texts[best]]
    if ties := {row: verdicts[row] for row in unbeaten}:
        yield f"{name} measured {noun} ({figures}), {_tie_clause(comparison, ties)}."
    elif None in verdicts.values():
        yield f"{name} measured {noun}: {figures} (from single runs)."
    elif column.is_lower_bound(best):
        yield f"{name} measured {noun}: {figures}."
    else:
        yield f"{name} {claim}: {figures}."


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
    is_complete = all(sweep.is_complete for sweep in comparison.sweeps)  # Otherwise `progress` counts them.
    if is_complete and not trials:
        yield "No trial has a result."
    if is_complete and failures:
        kinds = ", ".join(f"{count} {status}" for status, count in failures.most_common())
        yield f"{failures.total()} {whole} did not finish: {kinds}."
    if wrong := sum(trial.result.verified is False for trial in trials):
        yield f"{wrong} {whole} failed the check against the CPU."
    if slowed := [trial.slowdown for trial in trials if trial.slowdown]:
        yield f"{len(slowed)} {whole} slowed while running, by up to {max(slowed):.0%}."
