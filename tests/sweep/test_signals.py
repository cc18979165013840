"""SIGINT that reaches one of a trial's processes, and not the command."""

import os
import signal
import time
from pathlib import Path

import pytest

from runner.records.outputs import TrialFolder
from runner.sweep.supervisor import run_trial
from tests.support import command, small, spec_of, stored_results

pytestmark = pytest.mark.slow


class InterruptsOnce:
    """Sends SIGINT to its own process or to its parent, unless `marker` shows that it already has."""

    def __init__(self, marker, victim="self"):
        self._marker, self._pid = Path(marker), os.getpid() if victim == "self" else os.getppid()

    def step(self, trial):
        if os.environ.get("RANK", "0") == "0" and not self._marker.exists():
            self._marker.touch()
            os.kill(self._pid, signal.SIGINT)
            time.sleep(600)


def interrupting(folder, victim="self"):
    return f"+hooks.sigint={{_target_:{__name__}.InterruptsOnce,marker:'{folder}/sent',victim:{victim}}}"


@pytest.mark.mac
def test_the_trial_is_killed_the_sweep_goes_on_and_resume_runs_it_again(tmp_path):
    done = command(tmp_path, *small("seed=0,1", interrupting(tmp_path)))
    killed, other = stored_results(tmp_path)
    assert (done.returncode, killed["status"], other["status"]) == (1, "killed", "ok")
    assert killed["reason"].startswith("Killed by signal 2")
    assert command(tmp_path, "resume").returncode == 0
    again, unchanged = stored_results(tmp_path)
    assert (again["status"], unchanged) == ("ok", other)


@pytest.mark.long
@pytest.mark.parametrize("victim", ["self", "parent"], ids=["a rank", "torchrun"])
def test_a_trial_of_several_processes_is_killed_too(tmp_path, children, victim):
    spec = spec_of(*small("processes=2", interrupting(tmp_path, victim)))
    result = run_trial(spec, TrialFolder(tmp_path / "0"), children)
    assert (result.status, "by signal 2" in result.reason) == ("killed", True), result.reason
