"""What to be wary of in a comparison, and what its profiles advise."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from runner.analysis.comparison import Comparison
from runner.analysis.machines import differences
from runner.analysis.stored import Trial


def cautions(comparison: Comparison) -> list[str]:
    """About the comparison as a whole."""
    found = [*_unfinished(comparison), *differences(comparison)]
    baseline = comparison.baseline
    if baseline and any(
        r.sweep is not baseline.sweep and r.verdict_against(baseline) for r in comparison.rows
    ):
        found.append("Separate sweeps are not interleaved, so a verdict between them includes any drift.")
    return found


def trial_notes(comparison: Comparison) -> list[str]:
    """Why trials failed, and their warnings."""

    def notes(trial: Trial) -> Iterable[str]:
        if _is_routine_probe(comparison, trial):
            return []
        # Any further lines are a traceback, which was shown when the trial ended.
        return filter(None, [(trial.result.reason or "").partition("\n")[0], *warnings_of(trial)])

    return by_sentence(comparison, notes)


def trial_warnings(comparison: Comparison) -> list[str]:
    return by_sentence(
        comparison, lambda trial: [] if _is_routine_probe(comparison, trial) else warnings_of(trial)
    )


def _is_routine_probe(comparison: Comparison, trial: Trial) -> bool:
    """`tune` expects its probes to be short, and some to be too large or too slow."""
    tuning = comparison.tuning
    if tuning is None or trial.number in tuning.confirmations:
        return False
    return trial.result.status in ("ok", "oom", "timeout")


def diagnoses(comparison: Comparison) -> list[str]:
    def diagnose(trial: Trial) -> Iterator[str]:
        if trial.profile:
            sentence, advice = trial.profile.diagnosis.sentence, trial.profile.diagnosis.advice
            already_said = all(override in sentence for override in advice)
            yield sentence if already_said else f"{sentence} Try: {' '.join(advice)}"

    return by_sentence(comparison, diagnose)


def warnings_of(trial: Trial) -> Iterator[str]:
    yield from trial.result.warnings
    if trial.slowdown:
        yield (
            f"Slowed by {trial.slowdown:.0%} from its first third to its last. "
            "The machine may have warmed up, or been busy with other work."
        )
    for name in trial.damaged_files:
        yield f"{name} is damaged, and was left out."


def by_sentence(comparison: Comparison, sentences: Callable[[Trial], Iterable[str]]) -> list[str]:
    """Each sentence once, after the rows it is about; with the trials, if not about all of a row's."""
    rows: dict[str, list[str]] = defaultdict(list)
    for row in comparison.rows:
        numbers: dict[str, list[str]] = defaultdict(list)
        for trial in row.trials:
            for sentence in dict.fromkeys(sentences(trial)):
                numbers[sentence].append(str(trial.number))
        for sentence, some in numbers.items():
            which = (
                f" (trial{'s' * (len(some) > 1)} {', '.join(some)})" if len(some) < len(row.trials) else ""
            )
            rows[sentence].append(f"#{row.label}{which}")
    return [f"{', '.join(labels)}: {sentence}" for sentence, labels in rows.items()]


def _unfinished(comparison: Comparison) -> Iterator[str]:
    for sweep in comparison.sweeps:
        yield from sweep.unreadable
        record, done = sweep.record, len(sweep.trials)
        if record.status != "finished" or done < (record.trials or 0):
            name = f"Sweep {comparison.sweep_name(sweep)}" if len(comparison.sweeps) > 1 else "The sweep"
            state = "was interrupted" if record.status == "interrupted" else "is not complete"
            count = f"{done} of {record.trials}" if record.trials else done
            yield f"{name} {state}. Trials with a result: {count}."
