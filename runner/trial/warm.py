"""Training one trial after another in the same process, so that each finds it as the first one did."""

import gc
import multiprocessing
from collections.abc import Sequence

from runner.common import kept
from runner.devices import process_memory
from runner.devices.environment import describe_host
from runner.devices.torch_private import forget_compiled
from runner.records.outputs import TrialFolder
from runner.records.result import Environment, Result
from runner.spec import Spec
from runner.trial import streams
from runner.trial.trial import Trial
from runner.trial.twin import Twin

# Kernels and caches pile up with each new shape. Past this growth, the process makes way for a fresh one.
_MAX_GROWTH_BYTES = 2e9


class WarmProcess:
    def __init__(self) -> None:
        self._host: Environment | None = None
        self._first_rss: int | None = None

    def train(self, spec: Spec, folder: TrialFolder, twin: Result | None) -> bool:
        """Returns whether the process is fit for another trial. `twin` is the first of the same shape."""
        trials = self._prepare([(spec, folder)], twin)
        trials[0].run()
        return self._tidy(trials)

    def train_side_by_side(self, planned: Sequence[tuple[Spec, TrialFolder]]) -> bool:
        trials = self._prepare(planned, None)
        streams.train_side_by_side(trials)
        return self._tidy(trials)

    def _prepare(self, planned: Sequence[tuple[Spec, TrialFolder]], twin: Result | None) -> list[Trial]:
        is_warm, self._host = self._host is not None, self._host or describe_host()
        kept.enable()
        if is_warm:
            process_memory.forget_peak_rss()
        trials = [
            Trial(spec, folder, host=self._host.model_copy(deep=True), twin=Twin(twin if is_warm else None))
            for spec, folder in planned
        ]
        for trial in trials:
            trial.result.warm_start = is_warm
        return trials

    def _tidy(self, trials: list[Trial]) -> bool:
        """Empties `trials`, since they hold their models."""
        device, is_compiled = trials[0].device, any(trial.spec.compile for trial in trials)
        # The user's code may have changed anything.
        is_sound = all(trial.result.status == "ok" and not trial.folder.code_dir.exists() for trial in trials)
        trials.clear()
        if not (is_sound and device):
            return False
        if is_compiled:
            forget_compiled()
        gc.collect()
        return device.release() and not multiprocessing.active_children() and not self._has_grown()

    def _has_grown(self) -> bool:
        rss = process_memory.rss() or 0
        self._first_rss = self._first_rss or rss
        return rss - self._first_rss > _MAX_GROWTH_BYTES


PROCESS = WarmProcess()
