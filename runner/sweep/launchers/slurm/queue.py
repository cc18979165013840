"""Which of a sweep's trials Slurm holds. Only the queue knows: file locks may not reach across machines."""

import os
import secrets
import subprocess
from pathlib import Path

from pydantic import Field

from runner.common.text import first_line
from runner.errors import RequestError
from runner.records.outputs import SweepFolder, read_record, write_record
from runner.records.result import Record

_ANSWER_SECONDS = 60


class QueueError(RequestError):
    """Slurm could not be asked."""


class _Arrays(Record):
    """slurm.json: the trial of each index, by the name of the array."""

    trials: dict[str, list[int]] = Field(default_factory=dict)


def logs_of(folder: SweepFolder) -> Path:
    return folder.path / "slurm"


def announce(folder: SweepFolder, numbers: list[int]) -> str:
    """A name for an array. It is recorded before the array is sent, so that no job goes unnoticed."""
    arrays, name = _read(folder), f"runner-{secrets.token_hex(4)}"
    arrays.trials[name] = numbers
    write_record(folder.path / "slurm.json", arrays)
    return name


def queued(folder: SweepFolder) -> dict[int, str]:
    """The job id of each trial that is pending, running or still ending."""
    if not (arrays := _read(folder).trials):
        return {}
    command = ["squeue", "--noheader", "--all", "--array", f"--name={','.join(arrays)}", "--format=%j %K %i"]
    # The user's own filters, such as SQUEUE_PARTITION, would hide jobs that still run.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        answer = subprocess.run(
            command, env=env, capture_output=True, text=True, timeout=_ANSWER_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError) as error:
        said = str(getattr(error, "stderr", None) or "").strip().rpartition("\n")[2] or first_line(error)
        raise QueueError(
            f"Cannot ask Slurm whether jobs of {folder.argument} still run ({said}). Try again on the "
            "cluster; or, if you know that none does, delete the sweep's slurm.json."
        ) from None
    jobs = (line.split() for line in answer.stdout.splitlines())
    # A job that is sent alone has no index.
    return {arrays[name][int(index) if index.isdecimal() else 0]: job for name, index, job in jobs}


def _read(folder: SweepFolder) -> _Arrays:
    return read_record(folder.path / "slurm.json", _Arrays) or _Arrays()
