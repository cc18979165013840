"""What a sweep of `rerun` or `continue` takes from the stored trial."""

import shutil
from dataclasses import dataclass

from runner.records.files import writing
from runner.records.outputs import SweepFolder, TrialFolder
from runner.records.result import Origin, Sweep
from runner.sweep import final_states


@dataclass(frozen=True)
class Source:
    trial: TrialFolder
    origin: Origin
    with_code: bool

    def fill(self, folder: SweepFolder, sweep: Sweep) -> list[int]:
        """The new sweep gets copies, so it stands alone. Returns the trials that go on from a state."""
        sweep.origin = self.origin
        if self.with_code:
            with writing(folder.code_dir):
                shutil.copytree(self.trial.code_dir, folder.code_dir, copy_function=shutil.copyfile)
        if self.origin.command != "continue":
            return []
        for trial in folder.trials():
            final_states.start_from(self.trial, trial)
        return folder.numbers()
