"""Trials as the jobs of a Hydra launcher: a plugin, or Hydra's own where callbacks expect its job events."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from omegaconf import DictConfig

from runner.analysis.search_findings import cost
from runner.config.composer import explaining, to_spec
from runner.config.multirun import Multirun
from runner.config.plan import PlannedTrial
from runner.sweep.trial_runner import TrialRunner


class PluginLauncher:
    def __init__(self, multirun: Multirun, trial_runner: TrialRunner) -> None:
        self._multirun, self._job = multirun, _Job(trial_runner)

    def launch(self, trials: Sequence[PlannedTrial]) -> None:
        multirun = self._multirun
        with explaining():
            launcher = Plugins.instance().instantiate_launcher(multirun.context, self._job, multirun.config)
        # Hydra numbers the jobs of one launch consecutively, so each gap starts a new launch.
        for _, group in groupby(enumerate(trials), lambda pair: pair[1].number - pair[0]):
            batch = [trial for _, trial in group]
            for job in launcher.launch([trial.overrides for trial in batch], initial_job_idx=batch[0].number):
                _ = job.return_value  # This raises what the job raised.


@dataclass(frozen=True)
class _Job:
    """The function that Hydra calls for each job. It is a class so that launchers can pickle it."""

    trial_runner: TrialRunner

    def __call__(self, config: DictConfig) -> float:
        # The spec is validated again here. A pickled one would put its passwords in the launcher's files.
        spec = to_spec(config)
        return cost(self.trial_runner.run(int(HydraConfig.get().job.num), spec), spec.objective)
