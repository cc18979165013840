"""Seeing one trial through, so that it ends in a result.json however its process ends."""

import math
import re
import signal
import time

from runner.checkup import StepCheck
from runner.errors import RequestError
from runner.outputs import TrialFolder, read_record, write_record
from runner.profile import LOG_MARK
from runner.result import Result, Status
from runner.spec import Spec
from runner.sweep.children import Child, Children, environment_for
from runner.sweep.conditions import Conditions
from runner.sweep.memory_guard import MemoryGuard

_CHECK_EVERY_SECONDS = 1.0

Ending = tuple[Status, str]


def run_trial(spec: Spec, folder: TrialFolder, children: Children) -> Result:
    folder.write_config(spec.as_config())
    folder.log_file.touch()
    folder.metrics_file.touch()  # From here on, the trial counts as started.
    conditions, check = Conditions(), None
    try:
        check = _verify(spec, folder, children) if spec.verify else None
        if check and check.disagreement:
            ending: Ending = ("error", f"{check.verdict} Try engine=plain, precision=fp32 or device=cpu.")
        else:
            conditions = Conditions()  # Afresh: what the check swapped is not the trial's doing.
            with children.start("train", [str(folder.path)], folder.log_file, environment_for(spec)) as child:
                ending = _wait(child, spec, folder, conditions)
    except RequestError as error:
        ending = ("error", str(error))
    except KeyboardInterrupt:
        _conclude(spec, folder, conditions, ("interrupted", "The sweep was interrupted."), check)
        raise
    return _conclude(spec, folder, conditions, ending, check)


def _verify(spec: Spec, folder: TrialFolder, children: Children) -> StepCheck:
    """In a process of its own, which leaves the trial no warm cache and no high-water mark."""
    file = folder.path / "check.json"
    file.unlink(missing_ok=True)
    arguments = [str(file), spec.as_config(), False]
    with children.start("check_step", arguments, folder.log_file, environment_for(spec)) as child:
        _, reason = _wait(child, spec, folder, Conditions())
    return read_record(file, StepCheck) or StepCheck(problem=reason)


def _wait(child: Child, spec: Spec, folder: TrialFolder, conditions: Conditions) -> Ending:
    """How the process ended. It is the trial's ending unless the child recorded one of its own."""
    started = last_sign = time.monotonic()
    signs, guard = None, MemoryGuard(spec, child.pid, folder)
    while (code := guard.watch(child.wait, min(_CHECK_EVERY_SECONDS, spec.timeout or math.inf))) is None:
        if guard.breach:
            return "oom", guard.breach
        conditions.sample()
        now = time.monotonic()
        if (latest := [file.stat().st_mtime_ns for file in (folder.metrics_file, folder.log_file)]) != signs:
            signs, last_sign = latest, now
        if spec.timeout and now - started >= spec.timeout:
            return "timeout", f"Stopped after timeout={spec.timeout:g} seconds. Raise it, or train less."
        if spec.stall_timeout and now - last_sign >= spec.stall_timeout:
            return "timeout", (
                f"No sign of life for {spec.stall_timeout:g} seconds. "
                "If it was only slow, raise stall_timeout."
            )
    if code == -signal.SIGKILL:
        return "killed", "Killed by SIGKILL, which is how the system reclaims memory. Try a smaller batch."
    last_line = _read_log(folder).strip().rpartition("\n")[2][:300]
    last_words = f" The last line of trial.log: {last_line}" if last_line else ""
    if code < 0:
        return "killed", f"Killed by signal {-code} ({signal.strsignal(-code)}).{last_words}"
    return "error", f"The process exited with code {code} before the trial was done.{last_words}"


def _conclude(
    spec: Spec, folder: TrialFolder, conditions: Conditions, ending: Ending, check: StepCheck | None
) -> Result:
    result = read_record(folder.draft_file, Result) or Result(status="killed", config=spec.as_config())
    if result.status == "killed":
        result.status, result.reason = ending
    _add_what_only_the_log_shows(result, _read_log(folder).partition(LOG_MARK)[0])
    if check:
        _add_check(result, check)
    result.warnings += conditions.warnings()
    result.metrics.swap_growth_bytes = conditions.swap_growth
    write_record(folder.result_file, result)
    folder.draft_file.unlink(missing_ok=True)
    return result


def _add_check(result: Result, check: StepCheck) -> None:
    result.warnings += check.warnings
    if check.problem is None:
        result.verified = check.passed
    elif result.status == "ok":  # Otherwise the trial's own reason says more.
        result.warnings.append(check.verdict)
    if check.disagreement:
        result.environment = check.environment


def _add_what_only_the_log_shows(result: Result, log: str) -> None:
    """Metal reports some failures, and torch its CPU fallback, only on standard error."""
    if "command buffer exited with error status" in log and result.status in ("ok", "diverged"):
        result.status = "oom" if "OutOfMemory" in log else "error"
        result.reason = (
            "Metal reported a failed command buffer, so the numbers are unsound. Try a smaller batch."
        )
    if "will fall back to run on the CPU" in log:
        operators = sorted(set(re.findall(r"operator '([^']+)'[^\n]*will fall back to run on the CPU", log)))
        named = ", ".join(operators) or "an operator"
        result.warnings.append(
            f"CPU fallback: {named} ran on the CPU, so the speed is not that of MPS alone."
        )


def _read_log(folder: TrialFolder) -> str:
    return folder.log_file.read_text(encoding="utf-8", errors="replace")
