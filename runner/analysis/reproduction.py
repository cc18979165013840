"""Holding a sweep against the figures that its recipe's source published."""

import re
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import Any

from runner.analysis.comparison import Comparison, Row
from runner.recipe import Check, Published, Reference, Reproduction, Unit, Verdict
from runner.result import Environment, spell
from runner.spec import GROUPS

# Settings that leave a protocol whole, and those that change only how long it takes.
_NEUTRAL = (
    *("device", "data_dir", "dataset.download.mirrors", "tracking", "mps", "threads", "repeats"),
    *("timeout", "stall_timeout", "checkpoint_every", "profile", "profiler", "verify", "target_accuracy"),
    *("objective", "launcher", "slurm", "keras.python"),
)
_SPEED_ONLY = (
    *(
        "engine",
        "speedups",
        "compile",
        "workers",
        "persistent_workers",
        "untimed_steps",
        "log_every",
        "hooks",
        "parallel",
    ),
)
_DEPENDS_ON_HARDWARE = re.compile(r"second|_ms$|_bytes$|joules|ceiling")
_VENDOR_WORDS = {"nvidia", "geforce", "tesla", "apple", "gpu", "cpu"}
_UNITS: dict[Unit | None, Callable[[float], float]] = {
    None: lambda value: value,
    "percent": lambda share: 100 * share,
    "error_percent": lambda share: 100 * (1 - share),
    "minutes": lambda seconds: seconds / 60,
    "GB": lambda count: count / 1e9,
}


def reproduce(
    name: str, published: Published, protocol: Sequence[dict[str, Any]], comparison: Comparison
) -> Reproduction:
    changes = {row: _changes(row.settings, protocol) for row in comparison.rows}
    checks = [
        _check(reference, row, changes[row], row.describe(comparison.keys))
        for reference in published.references
        for row in comparison.rows
        if reference.where.items() <= row.settings.items()
    ]
    every_change = list(dict.fromkeys(change for found in changes.values() for change in found))
    verdict, why = _overall(checks, every_change, comparison)
    described = published.model_dump(include={"source", "deviations", "show"})
    return Reproduction(name=name, **described, changes=every_change, checks=checks, verdict=verdict, why=why)


def _overall(checks: Sequence[Check], changes: Sequence[str], comparison: Comparison) -> tuple[Verdict, str]:
    if real := [change for change in changes if not _is_among(change, _SPEED_ONLY)]:
        return "not comparable", f"{' '.join(real)} changes the protocol."
    verdicts = [check.verdict for check in checks]
    judged = len(verdicts) - verdicts.count("not comparable")
    if "differs" in verdicts:
        return "differs", f"{verdicts.count('differs')} of {judged} figures that could be judged."
    # A device that this machine lacks says nothing against the rest; a run that broke off does.
    broke_off = any(trial.result.status not in ("ok", "unsupported") for trial in comparison.trials)
    if broke_off or comparison.sweeps[0].record.status != "finished":
        return "not comparable", "Not every trial finished."
    if judged:
        return "matches", f"{judged} of {judged} figures that could be judged."
    return "not comparable", "No published figure can be judged on this run."


def _changes(settings: dict[str, Any], protocol: Sequence[dict[str, Any]]) -> list[str]:
    """How these settings differ from the nearest of the recipe's own trials."""

    def against(own: dict[str, Any]) -> Iterator[str]:
        swapped = [group for group in GROUPS if settings[group] != own[group]]
        for key in {**own, **settings}:
            goes_without_saying = key not in swapped and _is_among(key, swapped)
            if settings.get(key) != own.get(key) and not goes_without_saying and not _is_among(key, _NEUTRAL):
                yield f"{key}={spell(settings.get(key))}"

    candidates = [list(against(own)) for own in protocol]
    return min(candidates, key=lambda found: (sum(not _is_among(c, _SPEED_ONLY) for c in found), len(found)))


def _is_among(setting: str, keys: Sequence[str]) -> bool:
    return f"{setting.partition('=')[0]}.".startswith(tuple(f"{key}." for key in keys))


def _check(reference: Reference, row: Row, changes: Sequence[str], setting: str) -> Check:
    ours, environment = _measured(reference, row), row.trials[0].result.environment
    verdict, why = _judge(reference, row, ours, changes)
    return Check(
        reference=reference,
        setting=setting,
        trials=[trial.number for trial in row.trials],
        machine=environment.chip and f"{environment.chip} ({environment.device})",
        ours=ours,
        verdict=verdict,
        why=why,
    )


def _measured(reference: Reference, row: Row) -> float | None:
    if reference.step is None:
        mean = row.metric(reference.metric)
        return None if mean is None else _UNITS[reference.unit](mean.mean)
    losses = [
        loss
        for trial in row.ok_trials
        for event in trial.folder.read_history()
        if event.kind == "train"
        and event.step == reference.step
        and (loss := event.values["loss"]) is not None
    ]
    return fmean(losses) if losses and row.settings["log_every"] == 1 else None


def _judge(reference: Reference, row: Row, ours: float | None, changes: Sequence[str]) -> tuple[Verdict, str]:
    is_timing = bool(_DEPENDS_ON_HARDWARE.search(reference.metric))
    unlearned = is_timing and any(trial.result.learned is False for trial in row.ok_trials)
    if ours is None:
        return (
            "not comparable",
            "it was not measured" if row.ok_trials else f"the trial ended as {row.status}",
        )
    if matter := [change for change in changes if is_timing or not _is_among(change, _SPEED_ONLY)]:
        return "not comparable", f"{' '.join(matter)} changes the protocol"
    if reference.tolerance is None and reference.tolerance_share is None:
        return "not comparable", reference.because.rstrip(".")

    environment, figures = row.ok_trials[0].result.environment, reference.figures
    fitting = [ends for name, ends in figures.items() if name and is_same_hardware(name, environment)]
    if is_timing and not fitting:
        return "not comparable", "other hardware" + ", and the model did not learn" * unlearned
    if unlearned:
        return "differs", "the model did not learn, so its time means nothing"
    # What does not depend on hardware may lie anywhere among the published runs.
    ends = [end for pair in (fitting if is_timing else figures.values()) for end in pair]
    slack = reference.tolerance or (reference.tolerance_share or 0) * abs(fmean(ends))
    low, high = min(ends) - slack, max(ends) + slack
    # Rounded, so that binary fractions cannot push a figure on the very edge out.
    inside = round(low, 9) <= round(ours, 9) <= round(high, 9)
    return (
        ("matches", f"within {low:.5g} to {high:.5g}")
        if inside
        else ("differs", f"outside {low:.5g} to {high:.5g}")
    )


def is_same_hardware(published: str, environment: Environment) -> bool:
    """`M1 Pro GPU` is an Apple M1 Pro's MPS, and neither its CPU nor an M1 Max. Brackets are remarks."""

    def words(name: str) -> list[str]:
        return re.sub(r"\(.*?\)", "", name).lower().split()

    def model(name: str) -> list[str]:
        # "Tesla V100-SXM2-16GB" is a V100.
        return [
            word.partition("-sxm")[0].partition("-pcie")[0]
            for word in words(name)
            if word not in _VENDOR_WORDS
        ]

    same_kind = ("cpu" in words(published)) == (environment.device == "cpu")
    return same_kind and model(published) == model(environment.chip or "")
