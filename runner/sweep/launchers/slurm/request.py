"""What sbatch is asked for, and the environment that it is asked in."""

import importlib.util
import os
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from runner.common.redaction import HIDDEN, without_secrets
from runner.common.targets import finding_runner
from runner.errors import RequestError
from runner.records.result import flatten
from runner.spec import Spec
from runner.spec.slurm import SlurmSpec

# The variables that override an option, where they are not simply SBATCH_ and the option's name.
_VARIABLES = {
    "time": ["SBATCH_TIMELIMIT"],
    "mem": ["SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU"],
    "no-requeue": ["SBATCH_REQUEUE", "SBATCH_NO_REQUEUE"],
}
# The launcher needs sbatch to return at once, and the array and its logs to be as submitit sets them.
_ALWAYS_HIDDEN = ("SBATCH_WAIT", "SBATCH_ARRAY_INX", "SBATCH_OUTPUT", "SBATCH_ERROR")
# These say which cluster to use. The other SLURM_ variables describe a job that this command runs inside.
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")


def check(specs: Sequence[Spec]) -> None:
    """Refuse a sweep that cannot go to Slurm, before anything is written."""
    if not importlib.util.find_spec("submitit"):
        raise RequestError("launcher=slurm needs a package: pip install hydra-submitit-launcher")
    if missing := [name for name in ("sbatch", "srun", "squeue") if not shutil.which(name)]:
        raise RequestError(f"launcher=slurm needs {missing[0]}. Run it on a cluster's login machine.")
    if os.environ.get("SBATCH_CLUSTERS"):
        raise RequestError(
            "SBATCH_CLUSTERS sends jobs to a cluster where squeue does not look. Set SLURM_CLUSTERS instead."
        )
    for spec in specs:
        for key, value in flatten(without_secrets(spec.as_config())).items():
            if HIDDEN in str(value) and key != "tracking.uri":
                raise RequestError(
                    f"{key} holds a password, which is not stored where a job could read it. "
                    "Put it in a variable such as MY_PASSWORD, and write ${oc.env:MY_PASSWORD} in its place."
                )


def sbatch_parameters(slurm: SlurmSpec, specs: Sequence[Spec]) -> dict[str, Any]:
    """submitit's parameters for one array. Its jobs are all of one size, which must fit the largest trial."""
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
        # srun would inherit sbatch's --export and drop those exports. Some versions do not inherit the cores.
        "srun_args": ["--export=ALL", *([f"--cpus-per-task={slurm.cpus}"] if slurm.cpus else [])],
        "additional_parameters": {
            # A trial reads its passwords and import path from the environment, whatever the site's default.
            "export": "ALL",
            # submitit's warning before the time limit would kill the trial, which saves at SIGTERM instead.
            "signal": "CONT@0",
            # `resume` restarts jobs. One that Slurm requeued by itself would already have a result.
            "no-requeue": True,
            **({"time": slurm.time} if slurm.time else {}),
            **{name: value for name, value in slurm.options.items() if value is not False},
        },
    }


@contextmanager
def hiding_overrides(parameters: dict[str, Any]) -> Iterator[None]:
    """Hide the environment variables that sbatch would prefer to these parameters."""
    names = {name for name in os.environ if name.startswith("SLURM_")}
    names = {name for name in names if not name.startswith(_CLUSTER_VARIABLES)} | set(_ALWAYS_HIDDEN)
    for option, value in (parameters | parameters["additional_parameters"]).items():
        if value:
            names.update(_VARIABLES.get(option, [f"SBATCH_{option.upper().replace('-', '_')}"]))
    hidden = {name: os.environ.pop(name) for name in names & os.environ.keys()}
    try:
        yield
    finally:
        os.environ.update(hidden)
