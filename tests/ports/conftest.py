import os

import pytest

from runner.errors import STOP_SIGNAL
from runner.records.outputs import TrialFolder
from runner.trial import stopwatch
from runner.trial.trial import Trial
from tests.support import Trained, small, spec_of


class Stop:
    def __init__(self, after):
        self.after = after

    def step(self, trial):
        if trial.steps == self.after:
            os.kill(os.getpid(), STOP_SIGNAL)


@pytest.fixture
def resume(tmp_path, monkeypatch):
    """As `train`, but the trial is stopped after a step and then resumed."""
    monkeypatch.setattr(stopwatch, "WINDOW_SECONDS", 0)  # It then stops at that very step.

    def resume(*overrides, after):
        folder = TrialFolder(tmp_path / "resumed" / "0")
        folder.path.mkdir(parents=True)
        spec = spec_of(*small(*overrides, f"+hooks.stop={{_target_:{__name__}.Stop,after:{after}}}"))
        stopped = Trial(spec, folder).run()
        assert stopped.status == "interrupted", stopped.reason
        result = Trial(spec, folder).run()
        assert result.resumed_at_steps == [after], (result.reason, result.warnings)
        return Trained(result, folder)

    return resume
