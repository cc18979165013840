"""Running a sweep's trials on this machine."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from runner.config.plan import PlannedTrial
from runner.records.files import DamagedError
from runner.records.outputs import SweepFolder
from runner.records.result import Result
from runner.spec import Spec
from runner.sweep import final_states
from runner.sweep.children import Children
from runner.sweep.conditions import leaves_a_core_free
from runner.sweep.isolation import Sharing, kind_of
from runner.sweep.slot import Slot
from runner.sweep.supervisor import run_side_by_side, run_trial
from runner.sweep.watcher import Watcher


@dataclass(frozen=True)
class TrialRunner:
    """With only a folder it can be pickled, so that a launcher can send it to another process."""

    folder: SweepFolder
    children: Children | None = None
    watchers: list[Watcher] = field(default_factory=list)
    sharing: Sharing = field(default_factory=Sharing)

    def run(self, number: int, spec: Spec) -> Result:
        trial = self.folder.trial(number)
        children = self.children or Children(reuse_imports=False)
        with suppress(DamagedError):
            # A resumed trial's timings include its earlier runs, so it stays marked if they shared a device.
            if trial.resume_file.exists() and (earlier := trial.read_result()) and earlier.shared_device:
                children.slot.is_shared = True
        trial.result_file.unlink(missing_ok=True)
        self.follow(number)
        self.sharing.place(spec, trial, children)
        result = run_trial(spec, trial, children)
        self.sharing.note(spec, result)
        self._tidy(spec, [result], children)
        return result

    def run_side_by_side(self, trials: Sequence[PlannedTrial]) -> list[PlannedTrial]:
        """Returns those that are left to be run alone."""
        assert self.children
        planned = [(trial.spec, self.folder.trial(trial.number)) for trial in trials]
        for _, folder in planned:
            folder.result_file.unlink(missing_ok=True)
        self.follow(*(trial.number for trial in trials))
        self.children.slot.kind = kind_of(trials[0].spec)
        results = run_side_by_side(planned, self.children)
        self._tidy(trials[0].spec, results, self.children)
        return [trial for trial, result in zip(trials, results, strict=True) if result is None]

    def _tidy(self, spec: Spec, results: Sequence[Result | None], children: Children) -> None:
        are_ok = all(result and result.status == "ok" for result in results)
        if not are_ok:  # Their process may not know, as when only the log shows the failure.
            children.cool()
        if not are_ok or not final_states.all_fit(self.folder, spec.state_limit_bytes):
            final_states.keep_best(self.folder, spec.state_limit_bytes)
        children.slot = Slot()
        device = (results[0] and results[0].environment.device) or spec.device
        for watcher in self.watchers:
            if spec.parallel > 1 or leaves_a_core_free(device):
                watcher.wake()
            else:
                watcher.settle()  # Between two trials, its work disturbs no timing.

    def follow(self, *numbers: int) -> None:
        """Start showing and tracking these trials. Any result of an earlier attempt must be gone by now."""
        for watcher in self.watchers:
            watcher.follow(*numbers)
