"""Writes a trial's result.json from what its process left behind."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from runner.common.redaction import hide_secrets, without_secrets
from runner.records.checkup import StepCheck
from runner.records.files import DamagedError, read_record, replacing, write_record
from runner.records.outputs import TrialFolder
from runner.records.profile import LOG_MARK
from runner.records.result import RESUMABLE, Result, Status
from runner.sweep.conditions import Conditions
from runner.sweep.provenance import add_code

RESUMED_MARK = "--- resumed ---\n"

# A trial's status, and the reason for it.
Ending = tuple[Status, str]


def conclude(
    folder: TrialFolder,
    config: dict[str, Any],
    ending: Ending,
    conditions: Conditions | None = None,
    check: StepCheck | None = None,
    earlier_code: Mapping[str, str] | None = None,
) -> Result:
    """`ending` gives the status and reason, unless the process recorded its own."""
    result = Result(status="killed", config=without_secrets(config))
    with suppress(DamagedError):
        result = read_record(folder.draft_file, Result) or result
    if result.status == "killed" and not result.reason:
        result.status, result.reason = ending
    log = read_log(folder)
    # Only this attempt's part of the log counts, without the output of the profiler that runs after it.
    _add_log_findings(result, log.rpartition(RESUMED_MARK)[2].partition(LOG_MARK)[0])
    if (hidden := hide_secrets(log)) != log:  # Output from C libraries bypasses the child's redaction.
        with replacing(folder.log_file) as scratch:
            scratch.write_text(hidden, encoding="utf-8")
    add_code(result, folder, earlier_code or {})
    if check:
        _add_check(result, check)
    if conditions:
        result.warnings += conditions.warnings()
        result.metrics.swap_growth_bytes = conditions.swap_growth
        result.gpus = conditions.slot.gpus
        result.shared_device |= conditions.slot.is_shared
    write_record(folder.result_file, result)
    folder.draft_file.unlink(missing_ok=True)
    if result.status == "ok":
        folder.resume_file.unlink(missing_ok=True)
    return result


def _add_check(result: Result, check: StepCheck) -> None:
    result.warnings += check.warnings
    if check.problem is None:
        result.verified = check.passed
    elif result.status == "ok":  # Otherwise the trial's own reason says more.
        result.warnings.append(check.verdict)
    if check.disagreement:
        result.environment = check.environment


def _add_log_findings(result: Result, log: str) -> None:
    """Metal reports some failures, and torch its CPU fallback, only on standard error."""
    ran_out = "OutOfMemory" in log or "Insufficient Memory" in log
    # After one command buffer has run out of memory, later ones fail with errors that do not say so.
    overruled = ("ok", "diverged", "error") if ran_out else ("ok", "diverged")
    if "command buffer exited with error status" in log and result.status in overruled:
        result.status = "oom" if ran_out else "error"
        result.reason = (
            "Metal reported a failed command buffer, so the numbers are unsound. Try a smaller batch."
        )
    if "will fall back to run on the CPU" in log:
        operators = sorted(set(re.findall(r"operator '([^']+)'[^\n]*will fall back to run on the CPU", log)))
        named = ", ".join(operators) or "an operator"
        result.warnings.append(
            f"CPU fallback: {named} ran on the CPU, so the speed is not that of MPS alone."
        )


def read_log(folder: TrialFolder) -> str:
    return folder.log_file.read_text(encoding="utf-8", errors="replace") if folder.log_file.exists() else ""


def is_unfinished(trial: TrialFolder) -> bool:
    """Whether `resume` has to run this trial."""
    try:
        result = trial.read_result()
    except DamagedError:
        return True
    return result is None or result.status in RESUMABLE
