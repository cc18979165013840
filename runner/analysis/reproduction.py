"""Holding a sweep against the figures that its recipe's source published."""

import re
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from runner.analysis.comparison import Comparison, Row
from runner.analysis.protocol_changes import Change, coverage, departure
from runner.records.recipe import Check, Published, Reference, Reproduction, Unit, Verdict
from runner.records.result import Environment

_DEPENDS_ON_HARDWARE = re.compile(r"second|_ms$|_bytes|joules|ceiling")
_VENDOR_WORDS = {"nvidia", "geforce", "tesla", "apple"}
# As sources write them, and as the table's own row does.
_CPU_WORDS, _GPU_WORDS = {"cpu", "(cpu)"}, {"gpu", "(gpu)", "(mps)", "(cuda)"}
_NOT_MEASURED = "it was not measured"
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
    metrics = [reference.metric for reference in published.references]
    departures = {row: departure(row, protocol, metrics) for row in comparison.rows}
    checks = [
        _check(reference, row, departures[row].changes, row.describe(comparison.keys))
        for reference in published.references
        for row in comparison.rows
        if reference.where.items() <= row.settings.items()
    ]
    changes = list(dict.fromkeys(change for found in departures.values() for change in found.changes))
    verdict, why = _overall(checks, changes, comparison)
    ran, asked = coverage([found for row, found in departures.items() if row.ok_trials], protocol)
    if verdict != "not comparable" and ran < asked:
        why += f" Only {ran} of the recipe's {asked} settings ran."
    return Reproduction(
        name=name,
        **published.model_dump(include={"source", "deviations", "show"}),
        changes=[change.override for change in changes],
        checks=checks,
        verdict=verdict,
        why=why,
    )


def _overall(
    checks: Sequence[Check], changes: Sequence[Change], comparison: Comparison
) -> tuple[Verdict, str]:
    if real := [change.override for change in changes if not change.is_speed_only]:
        return "not comparable", f"{' '.join(real)} changes the protocol."
    verdicts = [check.verdict for check in checks]
    judged = len(verdicts) - verdicts.count("not comparable")
    if "differs" in verdicts:
        return "differs", f"{verdicts.count('differs')} of {judged} figures that could be judged."
    # A device that this machine lacks says nothing against the rest; a run that broke off does.
    broke_off = any(trial.result.status not in ("ok", "unsupported") for trial in comparison.trials)
    if broke_off or comparison.sweeps[0].record.status != "finished":
        return "not comparable", "Not every trial finished."
    if missing := dict.fromkeys(check.reference.metric for check in checks if check.why == _NOT_MEASURED):
        return "not comparable", f"This run did not measure {' or '.join(missing)}."
    if judged:
        return "matches", f"{judged} of {judged} figures that could be judged."
    return "not comparable", "No published figure can be judged on this run."


def _check(reference: Reference, row: Row, changes: Sequence[Change], setting: str) -> Check:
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


def _judge(
    reference: Reference, row: Row, ours: float | None, changes: Sequence[Change]
) -> tuple[Verdict, str]:
    is_timing = bool(_DEPENDS_ON_HARDWARE.search(reference.metric))
    results = [trial.result for trial in row.ok_trials]
    if not results:
        return "not comparable", f"the trial ended as {row.status}"
    # A target is missed on any hardware, and at any speed.
    missed = "to_target" in reference.metric and any(r.metrics.steps_to_target is None for r in results)
    speed_counts = is_timing and not missed
    if matter := [change.override for change in changes if speed_counts or not change.is_speed_only]:
        return "not comparable", f"{' '.join(matter)} changes the protocol"
    if not reference.has_tolerance:
        return "not comparable", reference.because.rstrip(".")
    if missed:
        return "differs", "the target was never reached"

    environment, figures = results[0].environment, reference.figures
    unlearned = is_timing and any(result.learned is False for result in results)
    fitting = [ends for name, ends in figures.items() if name and is_same_hardware(name, environment)]
    if is_timing and not fitting:
        why = _why_not_the_same(reference, environment)
        return "not comparable", why + ", and the model did not learn" * unlearned
    if ours is None:
        return "not comparable", _NOT_MEASURED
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


def _why_not_the_same(reference: Reference, environment: Environment) -> str:
    for name in reference.figures:
        if name is None:
            return "the source's hardware is not named"
        if is_same_hardware(name.rpartition(" (")[0] or name, environment):
            return f"{name} has a remark, and is only shown"
    return "other hardware"


def is_same_hardware(published: str, environment: Environment) -> bool:
    """`M1 Pro GPU` is an Apple M1 Pro's MPS, and neither its CPU nor an M1 Max.

    A remark in brackets is part of the name, and so fits no machine, unless it gives this GPU's cores.
    """
    published = published.replace(f"({environment.gpu_cores} cores)", "")

    def words(name: str) -> list[str]:
        return re.sub(r"\((r|tm)\)", " ", name.lower()).split()

    def model(name: str) -> list[str]:
        # "Tesla V100-SXM2-16GB" is a V100.
        return [
            word.partition("-sxm")[0].partition("-pcie")[0]
            for word in words(name)
            if word not in _VENDOR_WORDS | _CPU_WORDS | _GPU_WORDS
        ]

    chip, said = environment.chip or "", set(words(published))
    # Only Apple's CPU and GPU share a name, which alone means the GPU.
    is_gpu = said & _GPU_WORDS or ("apple" in words(chip) and not said & _CPU_WORDS)
    other_kind = is_gpu if environment.device == "cpu" else said & _CPU_WORDS
    return not other_kind and model(published) == model(chip)
