"""The warnings that accompany a comparison, and the advice from its profiles."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from runner.analysis import provenance
from runner.analysis.comparison import Comparison
from runner.analysis.machines import differences
from runner.analysis.stored import StoredSweep, Trial

# The settings that affect the number of threads, with their defaults.
_THREAD_SETTINGS = {"threads": None, "parallel": 1, "processes": 1}


def sweep_warnings(comparison: Comparison) -> list[str]:
    """Warnings about the comparison as a whole."""
    found = [*_unfinished(comparison), *differences(comparison), *provenance.differences(comparison)]
    found += _differing_threads(comparison)
    if len(comparison.sweeps) > 1 and comparison.speed_verdicts:
        found.append("Separate sweeps are not interleaved, so a verdict between them includes any drift.")
    if any(sweep.record.extensions for sweep in comparison.sweeps) and comparison.is_repeated:
        found.append(
            "Trials that `extend` added ran later, so a verdict against the others includes any drift."
        )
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
            includes_advice = all(override in sentence for override in advice)
            yield sentence if includes_advice else f"{sentence} Try: {' '.join(advice)}"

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
    """Lists each sentence once, after its rows. Trials are named if it applies to only part of a row."""
    rows: dict[str, list[str]] = defaultdict(list)
    for row in comparison.rows:
        numbers: dict[str, list[str]] = defaultdict(list)
        for trial in row.trials:
            for sentence in dict.fromkeys(sentences(trial)):
                numbers[sentence].append(str(trial.number))
        for sentence, affected in numbers.items():
            which = (
                f" (trial{'s' * (len(affected) > 1)} {', '.join(affected)})"
                if len(affected) < len(row.trials)
                else ""
            )
            rows[sentence].append(f"#{row.label}{which}")
    return [f"{', '.join(labels)}: {sentence}" for sentence, labels in rows.items()]


def _unfinished(comparison: Comparison) -> Iterator[str]:
    for sweep in comparison.sweeps:
        yield from sweep.unreadable
        yield from (f"{comparison.sweep_name(sweep)}: {failure}" for failure in sweep.failed_checks or ())
        if not sweep.is_complete:
            yield progress(comparison, sweep)


def progress(comparison: Comparison, sweep: StoredSweep) -> str:
    """How far a sweep has come that is not complete. It counts every trial once."""
    name = f"Sweep {comparison.sweep_name(sweep)}" if len(comparison.sweeps) > 1 else "The sweep"
    state = "was interrupted" if sweep.record.status == "interrupted" else "is not complete"
    counts = Counter[str](trial.result.status for trial in sweep.trials)
    total = max(sweep.record.trials or 0, len(sweep.trials))
    counts["without a result"] = total - len(sweep.trials)
    finished = f"{counts.pop('ok', 0)} of {total} trial{'s' * (total != 1)} finished"
    others = "".join(f", {count} {status}" for status, count in counts.items() if count)
    return f"{name} {state}: {finished}{others}."


def _differing_threads(comparison: Comparison) -> Iterator[str]:
    labels: dict[object, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for row in comparison.rows:
        requested = tuple(row.settings.get(key) or default for key, default in _THREAD_SETTINGS.items())
        for threads in dict.fromkeys(filter(None, (t.result.applied.threads for t in row.ok_trials))):
            labels[requested][threads].append(f"#{row.label}")
    for counts in labels.values():
        if len(counts) > 1:
            found = " against ".join(
                f"{threads} ({first_and_more(rows)})" for threads, rows in counts.items()
            )
            yield (
                f"CPU threads differ, though no setting does: {found}. "
                "OMP_NUM_THREADS or the machine chose them; threads=N makes them equal."
            )


def first_and_more(names: Sequence[str]) -> str:
    return names[0] + f" and {len(names) - 1} more" * (len(names) > 1)
