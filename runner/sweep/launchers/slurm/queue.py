"""Which of a sweep's trials are in Slurm's queue. File locks cannot tell, as they may not span machines."""

import os
import re
import secrets
import subprocess
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from runner.common.text import first_line
from runner.errors import RequestError
from runner.records.files import read_record, write_record
from runner.records.outputs import SweepFolder
from runner.records.result import Record

_TIMEOUT_SECONDS = 60

# squeue's reason codes for a job that asks for what it can never get. By default, sbatch accepts such jobs.
# PartitionNodeLimit is not among them, since it can also mean that nodes are down for now.
_IMPOSSIBLE = re.compile(
    r"Partition(TimeLimit|Config)|BadConstraints|DependencyNeverSatisfied|MaxMemPerLimit"
    r"|(Account|QOS)NotAllowed|InvalidQOS|(Assoc|QOS)Max\w+Per(Job|Node)\w*|QOSMin\w+"
)
# Its reason codes for a job that only waits for its turn.
_ORDINARY = ("None", "Priority", "Resources", "JobArrayTaskLimit", "BeginTime", "Prolog", "Cleaning")


class QueueError(RequestError):
    """Slurm could not be asked."""


class QueuedJob(NamedTuple):
    id: str
    state: str
    partition: str
    reason: str

    @property
    def is_delayed(self) -> bool:
        """Whether it waits for more than its turn, as when it is held or its partition is down."""
        return self.state == "PENDING" and self.reason not in _ORDINARY

    @property
    def can_never_start(self) -> bool:
        # For a job in several partitions, squeue gives the reason of only one of them.
        return self.is_delayed and "," not in self.partition and bool(_IMPOSSIBLE.fullmatch(self.reason))


class _Arrays(Record):
    """slurm.json: for each array's job name, the trial number of each of its indices."""

    trials: dict[str, list[int]] = Field(default_factory=dict)


def log_folder(folder: SweepFolder) -> Path:
    return folder.path / "slurm"


def register_array(folder: SweepFolder, numbers: list[int], in_queue: Collection[int]) -> str:
    """Name an array and record it. This comes before sbatch, so that a kill leaves no job unrecorded.

    Arrays with no trial `in_queue` are forgotten, which keeps squeue's command line short.
    """
    arrays, name = _read(folder), f"runner-{secrets.token_hex(4)}"
    live = {old: trials for old, trials in arrays.trials.items() if any(n in in_queue for n in trials)}
    arrays.trials = live | {name: numbers}
    write_record(folder.path / "slurm.json", arrays)
    return name


def queued(folder: SweepFolder) -> dict[int, QueuedJob]:
    """The job of each trial that is pending, running or still completing."""
    if not (arrays := _read(folder).trials):
        return {}
    columns = "--format=%j %K %i %T %P %r"
    try:
        listing = _run("squeue", "--noheader", "--all", "--array", f"--name={','.join(arrays)}", columns)
    except QueueError as error:
        raise QueueError(
            f"Cannot ask Slurm whether jobs of {folder.argument} still run ({error}). Try again on the "
            "cluster; or, if you know that none does, delete the sweep's slurm.json."
        ) from None
    # With SLURM_CLUSTERS, squeue also prints a heading.
    rows = (line.split(maxsplit=5) for line in listing.splitlines() if line.startswith(tuple(arrays)))
    # A single job is not sent as an array, so it has no index.
    return {
        arrays[name][int(index) if index.isdecimal() else 0]: QueuedJob(*job) for name, index, *job in rows
    }


def cancel(jobs: Iterable[QueuedJob]) -> None:
    try:
        _run("scancel", *(job.id for job in jobs))
    except QueueError as error:
        raise QueueError(f"Cannot cancel jobs that can never start ({error}). Use scancel.") from None


def _run(program: str, *arguments: str) -> str:
    # The user's own filters, such as SQUEUE_PARTITION, would hide jobs.
    env = {name: value for name, value in os.environ.items() if not name.startswith(f"{program.upper()}_")}
    try:
        return subprocess.run(
            [program, *arguments],
            env=env,
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SECONDS,
            check=True,
        ).stdout
    except (OSError, subprocess.SubprocessError) as error:
        last_line = str(getattr(error, "stderr", None) or "").strip().rpartition("\n")[2]
        raise QueueError(last_line or first_line(error)) from None


def _read(folder: SweepFolder) -> _Arrays:
    return read_record(folder.path / "slurm.json", _Arrays) or _Arrays()
