"""What a job does on its node. It writes to its own trial's folder, and nowhere else."""

import os
import signal
from contextlib import closing, suppress
from pathlib import Path

from runner.common.redaction import with_secrets
from runner.records.files import write_record
from runner.records.outputs import SweepFolder, TrialFolder
from runner.spec import Spec
from runner.sweep.children import Children
from runner.sweep.conclusion import Ending
from runner.sweep.launchers.slurm.queue import log_folder
from runner.sweep.supervisor import run_trial


def run(path: str) -> None:
    trial = TrialFolder(Path(path))
    spec = Spec.model_validate(with_secrets(trial.read_config()))
    signal.signal(signal.SIGTERM, _interrupt_once)
    try:
        with closing(Children(reuse_imports=False)) as children:
            run_trial(spec, trial, children)
    except KeyboardInterrupt:
        # Slurm signals every process of the job, so the failure that the trial recorded is only a symptom.
        if (result := trial.read_result()) and result.status != "ok":
            result.status, result.reason = ending(trial, _job_id(), is_stopped=True)
            write_record(trial.result_file, result)


def ending(trial: TrialFolder, job: str, is_stopped: bool = False) -> Ending:
    """The status and reason of a trial whose job ended early, going by the job's log."""
    file, log = log_folder(SweepFolder(trial.path.parent)) / f"{job}_0_log.out", None
    with suppress(OSError):
        log = file.read_text(errors="replace")
    if log is None and not is_stopped:
        return "interrupted", f"Slurm job {job} was cancelled before it began, or its node lacks this folder."
    if log and "DUE TO TIME LIMIT" in log:
        return "timeout", f"Slurm job {job} reached its time limit. `resume` continues it."
    if is_stopped or not log or "CANCELLED" in log:
        return "interrupted", f"Slurm job {job} was cancelled or preempted."
    last_line = log.strip().rpartition("\n")[2][:300]
    return "killed", f"Slurm job {job} left no result. The last line of slurm/{file.name}: {last_line}"


def _job_id() -> str:
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def _interrupt_once(number: int, frame: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # A second signal must not cut the saving short.
    raise KeyboardInterrupt
