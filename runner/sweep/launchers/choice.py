"""Choosing the launcher for a sweep."""

from collections.abc import Callable

from runner.config.multirun import Multirun
from runner.spec import Spec
from runner.sweep.launchers import Launcher
from runner.sweep.launchers.local import LocalLauncher
from runner.sweep.launchers.plugin import PluginLauncher
from runner.sweep.launchers.slurm.launcher import SlurmLauncher
from runner.sweep.trial_runner import TrialRunner


def choose_launcher(
    spec: Spec, trial_runner: TrialRunner, warn: Callable[[str], None], multirun: Multirun | None = None
) -> Launcher:
    """`spec` is that of any trial, since a sweep's trials all have the same launch settings."""
    if multirun and multirun.plan.needs_hydra_launcher:
        return PluginLauncher(multirun, trial_runner)
    if spec.launcher == "slurm":
        return SlurmLauncher(spec.slurm, trial_runner, warn)
    return LocalLauncher(spec.parallel, trial_runner, warn)
