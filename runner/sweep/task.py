"""Running one trial of a sweep, and several in turn."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from runner.analysis.searched import cost
from runner.records.outputs import DamagedError, SweepFolder
from runner.spec import Spec
from runner.sweep.children import Children
from runner.sweep.slot import Slot
from runner.sweep.supervisor import run_trial
from runner.sweep.watcher import Watcher


@dataclass(frozen=True)
class TrialTask:
    """Runs one trial. With only a folder, a launcher can send it to another process or machine."""

    folder: SweepFolder
    children: Children | None = None
    watchers: list[Watcher] = field(default_factory=list)

    def __call__(self, number: int, spec: Spec) -> float:
        trial = self.folder.trial(number)
        children = self.children or Children(reuse_imports=False)
        with suppress(DamagedError):
            # The timings of a trial that goes on include those of its earlier processes.
            if trial.resume_file.exists() and (earlier := trial.read_result()) and earlier.shared_device:
                children.slot.is_shared = True
        trial.result_file.unlink(missing_ok=True)
        self.follow(number)
        result = run_trial(spec, trial, children)
        children.slot = Slot()
        for watcher in self.watchers:
            watcher.wake()  # Now, while nothing is being timed.
        return cost(result, spec.objective)

    def follow(self, *numbers: int) -> None:
        """Have these trials shown and tracked, now that their files hold no stale result."""
        for watcher in self.watchers:
            watcher.follow(*numbers)


# Sees these trials, given by number, through to their results.
Dispatch = Callable[[TrialTask, Mapping[int, Spec]], None]


def in_turn(task: TrialTask, specs: Mapping[int, Spec]) -> None:
    for number, spec in specs.items():
        task(number, spec)
