"""Sending trials to Slurm, and waiting until each has a result.

This calls submitit, the engine of Hydra's Slurm launcher. The launcher itself blocks until every job has
returned a value, and keeps the job ids to itself, so that no later command could take its jobs over.
"""

import importlib.util
import io
import os
import shlex
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from typing import Any

from runner.common.redaction import HIDDEN, without_secrets
from runner.errors import RequestError
from runner.records.outputs import SweepFolder
from runner.records.result import flatten
from runner.spec import Spec
from runner.sweep.children import finding_runner
from runner.sweep.conclusion import conclude, is_unfinished
from runner.sweep.launchers.slurm import job, queue
from runner.sweep.task import TrialTask

# Slurm's default MaxArraySize.
_LARGEST_ARRAY = 1000
# The options whose variable is not simply SBATCH_ and their name.
_VARIABLES = {"time": "timelimit", "mem": "mem_per_node"}
_LOOK_SECONDS = 1
# The queue is asked less and less often, since it serves the whole cluster.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 3, 30


def check(specs: Sequence[Spec]) -> None:
    if not importlib.util.find_spec("submitit"):
        raise RequestError("launcher=slurm needs a package: pip install hydra-submitit-launcher")
    if missing := [name for name in ("sbatch", "srun", "squeue") if not shutil.which(name)]:
        raise RequestError(f"launcher=slurm needs {missing[0]}. Run it on a cluster's login machine.")
    for spec in specs:
        for key, value in flatten(without_secrets(spec.as_config())).items():
            if HIDDEN in str(value) and key != "tracking.uri":
                raise RequestError(
                    f"{key} holds a password, which is not stored where a job could read it. "
                    "Put it in a variable such as MY_PASSWORD, and write ${oc.env:MY_PASSWORD} in its place."
                )


def on_slurm(task: TrialTask, specs: Mapping[int, Spec]) -> None:
    """A trial that Slurm already holds is waited for, not sent again."""
    folder = task.folder
    held = _held(folder, specs)
    # Jobs that have recorded their stop, but have yet to leave the queue.
    while any(trial.result_file.exists() and is_unfinished(trial) for trial in map(folder.trial, held)):
        time.sleep(_FIRST_PAUSE_SECONDS)
        held = _held(folder, specs)
    fresh = [number for number in specs if number not in held and is_unfinished(folder.trial(number))]
    task.follow(*(number for number in specs if number not in fresh))
    for first in range(0, len(fresh) or 1, _LARGEST_ARRAY):
        some = {number: specs[number] for number in fresh[first : first + _LARGEST_ARRAY]}
        held |= _submit(folder, some) if some else {}
        task.follow(*some)
        _wait(folder, held)


def _held(folder: SweepFolder, specs: Mapping[int, Spec]) -> dict[int, str]:
    return {number: job_id for number, job_id in queue.queued(folder).items() if number in specs}


def _submit(folder: SweepFolder, specs: Mapping[int, Spec]) -> dict[int, str]:
    import submitit
    from submitit.core.utils import FailedJobError

    executor = submitit.SlurmExecutor(queue.logs_of(folder))
    request = _request(list(specs.values())) | {"job_name": queue.announce(folder, list(specs))}
    executor.update_parameters(**request)
    trials = [folder.trial(number) for number in specs]
    earlier = {
        trial.result_file: trial.result_file.read_bytes() for trial in trials if trial.result_file.exists()
    }
    for trial in trials:
        trial.write_config(specs[trial.number].as_config())
        trial.result_file.unlink(missing_ok=True)
    try:
        with _as_requested(request), redirect_stderr(io.StringIO()):  # The error holds sbatch's words too.
            jobs = executor.map_array(job.run, [str(trial.path) for trial in trials])
    except FailedJobError as error:
        for file, content in earlier.items():
            file.write_bytes(content)
        said = " ".join(str(error).replace("sbatch: error:", "").split())
        raise RequestError(f"Slurm refused the jobs: {said.rstrip('.')}. Correct slurm.*.") from None
    return {number: sent.job_id for number, sent in zip(specs, jobs, strict=True)}


@contextmanager
def _as_requested(request: dict[str, Any]) -> Iterator[None]:
    """Without the sizes of a job that this runs in, or the user's defaults, which sbatch would prefer."""
    given = {name for name, value in (request | request["additional_parameters"]).items() if value}
    # SLURM_CONF says which cluster this is.
    names = [name for name in os.environ if name.startswith("SLURM_") and not name.startswith("SLURM_CONF")]
    names += {
        f"SBATCH_{_VARIABLES.get(name, name).upper().replace('-', '_')}" for name in given
    } & os.environ.keys()
    hidden = {name: os.environ.pop(name) for name in names if name not in ("SLURM_CLUSTERS", "SLURM_JWT")}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _request(specs: Sequence[Spec]) -> dict[str, Any]:
    """The jobs of an array are all of one size, which must fit the largest trial."""
    slurm = specs[0].slurm
    needed = max(spec.processes * spec.device.startswith(("cuda", "gpu")) for spec in specs)
    gpus = needed if slurm.gpus is None else slurm.gpus
    return {
        "partition": slurm.partition,
        "account": slurm.account,
        "gres": f"gpu:{gpus}" if gpus else None,
        "cpus_per_task": slurm.cpus,
        "mem": slurm.memory,
        "time": None,
        "array_parallelism": slurm.at_once or len(specs),
        "ntasks_per_node": 1,
        "stderr_to_stdout": True,
        "wckey": None,
        "setup": [f"export {name}={shlex.quote(value)}" for name, value in finding_runner().items()],
        # Some versions of srun do not inherit it.
        "srun_args": [f"--cpus-per-task={slurm.cpus}"] if slurm.cpus else [],
        "additional_parameters": {
            # submitit's warning before the time limit would kill the trial, which saves at SIGTERM.
            "signal": "CONT@0",
            # A job that Slurm began again by itself would already have a result.
            "no-requeue": True,
            **({"time": slurm.time} if slurm.time else {}),
            **{name: value for name, value in slurm.options.items() if value is not False},
        },
    }


def _wait(folder: SweepFolder, jobs: Mapping[int, str]) -> None:
    left, gone = set(jobs), set[int]()
    pause: float = _FIRST_PAUSE_SECONDS
    asked = time.monotonic()
    while left := {number for number in left if not folder.trial(number).result_file.exists()}:
        time.sleep(_LOOK_SECONDS)
        if time.monotonic() - asked < pause:
            continue
        with suppress(queue.QueueError):  # The jobs outlive a restart of the controller.
            # Gone twice in a row, since a shared disk may be slow to show a job's last file.
            now = left - queue.queued(folder).keys()
            for number in now & gone:
                trial = folder.trial(number)
                if trial.result_file not in trial.path.iterdir():  # A listing is fresher than a look-up.
                    conclude(trial, trial.read_config(), job.ending(trial, jobs[number]))
            gone = now
        asked, pause = time.monotonic(), min(1.2 * pause, _LONGEST_PAUSE_SECONDS)
