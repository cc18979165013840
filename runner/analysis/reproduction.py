"""Checks a sweep against the figures that its recipe's source published."""

import re
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from runner.analysis.comparison import Comparison, Row
from runner.analysis.protocol_changes import Change, coverage, diff_from_protocol
from runner.analysis.row import is_timing
from runner.records.recipe import Check, Published, Reference, Reproduction, Unit, Verdict
from runner.records.result import Environment

_DEPENDS_ON_HARDWARE = re.compile(r"second|_ms(_|$)|_bytes|joules|watts|ceiling")
_VENDOR_WORDS = {"nvidia", "geforce", "tesla", "apple"}
# How sources name the kind of device, and in brackets how our own table names it.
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
    seeds = [part for row in comparison.rows for seed in row.seeds if (part := row.where({"seed": seed}))]
    diffs = {part: diff_from_protocol(part, protocol, metrics) for part in seeds}
    changed = {row: diff_from_protocol(row, protocol, metrics).changes for row in comparison.rows}
    checks = [
        _check(reference, part, changed[row], part.describe(comparison.keys))
        for reference in published.references
        for row in comparison.rows
        if (part := row.where(reference.where))
    ]
    changes = list(dict.fromkeys(change for found in changed.values() for change in found))
    verdict, why = _overall_verdict(checks, changes, comparison)
    ran, prescribed = coverage([diff for row, diff in diffs.items() if row.ok_trials], protocol)
    if verdict != "not comparable" and ran < prescribed:
        why += f" Only {ran} of the recipe's {prescribed} settings ran."
    return Reproduction(
        name=name,
        **published.model_dump(include={"source", "deviations", "show"}),
        changes=[change.override for change in changes],
        checks=checks,
        verdict=verdict,
        why=why,
    )


def _overall_verdict(
    checks: Sequence[Check], changes: Sequence[Change], comparison: Comparison
) -> tuple[Verdict, str]:
    if overrides := [change.override for change in changes if not change.is_speed_only]:
        return "not comparable", f"{' '.join(overrides)} changes the protocol."
    verdicts = [check.verdict for check in checks]
    judged = len(verdicts) - verdicts.count("not comparable")
    if "differs" in verdicts:
        return "differs", f"{verdicts.count('differs')} of {judged} figures that could be judged."
    # A device that this machine lacks does not prevent a match, but a trial that failed does.
    has_failure = any(trial.result.status not in ("ok", "unsupported") for trial in comparison.trials)
    if has_failure or comparison.sweeps[0].record.status != "finished":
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
    needs_hardware = bool(_DEPENDS_ON_HARDWARE.search(reference.metric))
    results = [trial.result for trial in row.ok_trials]
    if not results:
        return "not comparable", f"the trial ended as {row.status}"
    if not row.is_whole:
        return "not comparable", f"only {row.ok_draws} of its {row.planned_draws} runs finished"
    # Whether a target is reached depends neither on the hardware nor on the speed.
    missed = "to_target" in reference.metric and any(r.metrics.steps_to_target is None for r in results)
    speed_counts = needs_hardware and not missed
    if overrides := [change.override for change in changes if speed_counts or not change.is_speed_only]:
        return "not comparable", f"{' '.join(overrides)} changes the protocol"
    if not reference.has_tolerance:
        return "not comparable", reference.because.rstrip(".")
    if missed:
        return "differs", "the target was never reached"

    environment, figures = results[0].environment, reference.figures
    at_chance = needs_hardware and any(result.learned is False for result in results)
    same_hardware = [ends for name, ends in figures.items() if name and is_same_hardware(name, environment)]
    if needs_hardware and not same_hardware:
        why = _why_not_the_same(reference, environment)
        return "not comparable", why + ", and the model did not learn" * at_chance
    if row.is_busy and is_timing(reference.metric):
        return "not comparable", "the machine was busy"
    if ours is None:
        return "not comparable", _NOT_MEASURED
    if at_chance:
        return "differs", "the model did not learn, so its time means nothing"
    # A metric that does not depend on hardware may lie anywhere in the range of all published runs.
    ends = [end for pair in (same_hardware if needs_hardware else figures.values()) for end in pair]
    slack = reference.tolerance or (reference.tolerance_share or 0) * abs(fmean(ends))
    low, high = min(ends) - slack, max(ends) + slack
    # Round first, so that floating-point error cannot reject a value exactly on the boundary.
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
    """Whether a published name means this device: `M1 Pro GPU` is neither that Mac's CPU nor an M1 Max.

    A name with a remark in brackets matches no machine, unless the remark is this GPU's number of cores.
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

    chip, published_words = environment.chip or "", set(words(published))
    # Apple's CPU and GPU share the chip's name. Without a qualifier, it means the GPU.
    is_gpu = published_words & _GPU_WORDS or ("apple" in words(chip) and not published_words & _CPU_WORDS)
    other_kind = is_gpu if environment.device == "cpu" else published_words & _CPU_WORDS
    return not other_kind and model(published) == model(chip)
