"""Running one trial of a sweep on this machine."""

from contextlib import suppress
from dataclasses import dataclass, field

from runner.records.files import DamagedError
from runner.records.outputs import SweepFolder
from runner.records.result import Result
from runner.spec import Spec
from runner.sweep import final_states
from runner.sweep.children import Children
from runner.sweep.conditions import leaves_a_core_free
from runner.sweep.isolation import Sharing
from runner.sweep.slot import Slot
from runner.sweep.supervisor import run_trial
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
        if result.status != "ok":  # Its process may not know, as when only the log shows the failure.
            children.cool()
        if result.status != "ok" or not final_states.all_fit(self.folder, spec.state_limit_bytes):
            final_states.keep_best(self.folder, spec.state_limit_bytes)
        children.slot = Slot()
        for watcher in self.watchers:
            if spec.parallel > 1 or leaves_a_core_free(result.environment.device or spec.device):
                watcher.wake()
            else:
                watcher.settle()  # Between two trials, its work disturbs no timing.
        return result

    def follow(self, *numbers: int) -> None:
        """Start showing and tracking these trials. Any result of an earlier attempt must be gone by now."""
        for watcher in self.watchers:
            watcher.follow(*numbers)
