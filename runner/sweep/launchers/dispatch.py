"""Choosing how a sweep's trials are run."""

from runner.spec import Spec
from runner.sweep.launchers.parallel import side_by_side
from runner.sweep.launchers.slurm.submission import on_slurm
from runner.sweep.task import Dispatch


def own_dispatch(spec: Spec) -> Dispatch | None:
    """None where the settings ask for nothing that Hydra's launcher cannot do."""
    if spec.launcher == "slurm":
        return on_slurm
    return side_by_side if spec.parallel > 1 else None
