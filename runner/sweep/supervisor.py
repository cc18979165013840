"""Runs trials in a child process, and writes each one's result.json however that process ends."""

import math
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from runner.common import machine, own_code
from runner.common.locks import holding
from runner.errors import RequestError
from runner.records.checkup import StepCheck
from runner.records.files import DamagedError, read_record, writing
from runner.records.outputs import TrialFolder
from runner.records.result import Result, Status
from runner.spec import Spec
from runner.sweep.children import Child, Children, NoAnswerError, environment_for
from runner.sweep.conclusion import RESUMED_MARK, Ending, conclude, read_log
from runner.sweep.conditions import Conditions
from runner.sweep.memory_guard import MemoryGuard
from runner.sweep.provenance import code_variables

_CHECK_EVERY_SECONDS = 1.0
# A longer gap between two checks means that the job was suspended. That time does not count for timeouts.
_MAX_GAP_SECONDS = 5.0
# How long an interrupted trial gets to finish its step and save its state.
_GRACE_SECONDS = 5.0
_FULL_DISK_BYTES = 1_000_000
_INTERRUPTED: Ending = ("interrupted", "The sweep was interrupted.")
# Any other ending of a trial among others may be their fault.
_OWN_DOING: tuple[Status, ...] = ("ok", "diverged")


def run_trial(spec: Spec, folder: TrialFolder, children: Children) -> Result:
    with _starting(spec, folder):
        return _supervise(spec, folder, children)


def run_side_by_side(trials: Sequence[tuple[Spec, TrialFolder]], children: Children) -> list[Result | None]:
    """None stands for a trial that is left unfinished, and has to show what it does alone."""
    (spec, first), folders = trials[0], [folder for _, folder in trials]
    arguments = [(str(folder.path), spec.as_config()) for spec, folder in trials]
    conditions, environment = Conditions(first.path.parent), environment_for(spec) | code_variables(first)
    with ExitStack() as started:
        for trial in trials:
            started.enter_context(_starting(*trial))
        try:
            with (
                suppress(RequestError, NoAnswerError),
                children.start(
                    "train_side_by_side", arguments, first.log_file, environment, children.slot.kind
                ) as child,
            ):
                _wait_or_stop(child, spec, folders, conditions)
        except KeyboardInterrupt:
            for spec, folder in trials:
                conclude(folder, spec.as_config(), _INTERRUPTED, conditions)
            raise
        return [_conclude_if_own_doing(folder, conditions) for folder in folders]


def _conclude_if_own_doing(folder: TrialFolder, conditions: Conditions) -> Result | None:
    with suppress(DamagedError):
        if (draft := read_record(folder.draft_file, Result)) and draft.status in _OWN_DOING:
            return conclude(folder, draft.config, (draft.status, ""), conditions)
    folder.draft_file.unlink(missing_ok=True)
    return None


@contextmanager
def _starting(spec: Spec, folder: TrialFolder) -> Iterator[None]:
    folder.write_config(spec.as_config())
    with writing(folder.path), holding(folder.marker):
        with folder.log_file.open("a") as log:
            log.write(RESUMED_MARK * folder.has_started)
        folder.metrics_file.touch()  # From here on, the trial counts as started.
        yield


def _supervise(spec: Spec, folder: TrialFolder, children: Children) -> Result:
    config, check = spec.as_config(), None
    conditions = Conditions(folder.path.parent, children.slot)
    code = own_code.checksums(folder.code_dir)
    try:
        check = _verify(spec, folder, children) if spec.verify else None
        if check and check.disagreement:
            ending: Ending = ("error", f"{check.verdict} Try engine=plain, precision=fp32 or device=cpu.")
        else:
            if check:  # Start again, so that swapping during the check does not count for the trial.
                conditions = Conditions(folder.path.parent, children.slot)
            ending = _train(spec, folder, children, conditions)
    except RequestError as error:
        ending = ("error", str(error))
    except NoAnswerError as error:
        ending = ("killed", str(error))
    except KeyboardInterrupt:
        conclude(folder, config, _INTERRUPTED, conditions, check, code)
        raise
    return conclude(folder, config, ending, conditions, check, code)


def _train(spec: Spec, folder: TrialFolder, children: Children, conditions: Conditions) -> Ending:
    slot, environment = children.slot, environment_for(spec) | code_variables(folder)
    function, twin = ("train_and_stay", [slot.twin]) if slot.kind else ("train", [])
    arguments = [str(folder.path), spec.as_config(), *twin]
    with children.start(function, arguments, folder.log_file, environment, slot.kind) as child:
        return _wait_or_stop(child, spec, [folder], conditions)


def _wait_or_stop(child: Child, spec: Spec, folders: Sequence[TrialFolder], conditions: Conditions) -> Ending:
    try:
        return _wait(child, spec, folders, conditions)
    except KeyboardInterrupt:
        child.ask_to_stop()
        child.wait(_GRACE_SECONDS)
        raise


def _verify(spec: Spec, folder: TrialFolder, children: Children) -> StepCheck:
    """The check has its own process, so that it neither warms the trial's caches nor raises its peak."""
    file = folder.path / "check.json"
    file.unlink(missing_ok=True)
    arguments = [str(file), spec.as_config(), False]
    with children.start(
        "check_step", arguments, folder.log_file, environment_for(spec) | code_variables(folder)
    ) as child:
        _, reason = _wait(child, spec, [folder], Conditions(folder.path.parent))
    return read_record(file, StepCheck) or StepCheck(problem=reason)


def _wait(child: Child, spec: Spec, folders: Sequence[TrialFolder], conditions: Conditions) -> Ending:
    """Enforce the time and memory limits until the process ends, and return a status and reason for it."""
    checked, elapsed, last_output = time.monotonic(), 0.0, 0.0
    folder, files = folders[0], [file for each in folders for file in (each.metrics_file, each.log_file)]
    mtimes, guard = None, MemoryGuard(spec, child.pid, folder)
    while (code := guard.watch(child.wait, min(_CHECK_EVERY_SECONDS, spec.timeout or math.inf))) is None:
        if guard.breach:
            return "oom", guard.breach
        conditions.sample()
        before, checked = checked, time.monotonic()
        elapsed += min(checked - before, _MAX_GAP_SECONDS)
        if (latest := [file.stat().st_mtime_ns for file in files]) != mtimes:
            mtimes, last_output = latest, elapsed
        if spec.timeout and elapsed >= spec.timeout:
            return "timeout", f"Stopped after timeout={spec.timeout:g} seconds. Raise it, or train less."
        if spec.stall_timeout and elapsed - last_output >= spec.stall_timeout:
            return "timeout", (
                f"No sign of life for {spec.stall_timeout:g} seconds. "
                "If it was only slow, raise stall_timeout."
            )
    if code == -signal.SIGKILL:
        return "killed", "Killed by SIGKILL, which is how the system reclaims memory. Try a smaller batch."
    if code > 0 and (free := machine.free_disk(folder.path)) is not None and free < _FULL_DISK_BYTES:
        return "interrupted", "The disk is full. Free some space."
    last_line = read_log(folder).strip().rpartition("\n")[2][:300]
    log_tail = f" The last line of trial.log: {last_line}" if last_line else ""
    if code < 0:
        return "killed", f"Killed by signal {-code} ({signal.strsignal(-code)}).{log_tail}"
    return "error", f"The process exited with code {code} before the trial was done.{log_tail}"
