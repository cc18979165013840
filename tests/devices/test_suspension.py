"""A job that Slurm suspends with SIGSTOP, and continues later."""

import itertools
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from runner.records.outputs import TrialFolder
from runner.sweep import supervisor
from tests.support import command, small, spec_of, stored_results, sweep_folder
from tests.support.planted_models import Linear

# Sends the signals from another process, and prints how long the pause really was.
PAUSE = """
import os, signal, time
os.kill(os.getppid(), signal.SIGSTOP)
started = time.monotonic()
time.sleep(1.5)
print(time.monotonic() - started, flush=True)
os.kill(os.getppid(), signal.SIGCONT)
"""
CLOCK = f"""
import subprocess, sys, time
from runner.common import suspension
with suspension.watching():
    wall, own = time.perf_counter(), suspension.clock()
    time.sleep(0.2)
    suspension.clock()
    subprocess.run([sys.executable, "-c", {PAUSE!r}])
    print(suspension.clock() - own, time.perf_counter() - wall)
"""


def test_the_clock_stands_still_only_while_the_process_is_stopped():
    done = subprocess.run([sys.executable, "-c", CLOCK], capture_output=True, text=True, check=True)
    paused, own, wall = map(float, done.stdout.split())
    assert 0.2 <= own <= wall - paused
    assert "The trial was suspended for" in done.stderr


def is_suspended_once():
    passes = itertools.count(1)

    def habit(images):
        if next(passes) == 15:
            print("paused for", subprocess.check_output([sys.executable, "-c", PAUSE], text=True).strip())
        return images

    return Linear(habit)


@pytest.mark.slow
def test_a_suspended_trial_is_not_timed_as_training(tmp_path):
    command(tmp_path, *small("model=lenet", f"model._target_={__name__}.is_suspended_once", "batch=8"))
    (result,) = stored_results(tmp_path)
    assert any("suspended for" in warning for warning in result["warnings"])
    folder = TrialFolder(sweep_folder(tmp_path) / "0")
    paused = float(re.search(r"paused for (\S+)", folder.log_file.read_text())[1])
    times = [event.time for event in folder.read_events()[0]]
    # The first event follows the first step, and the last follows all training.
    assert 0 < result["metrics"]["timed_seconds"] <= times[-1] - times[0] - paused


def test_timeouts_leave_out_the_time_that_the_whole_job_was_suspended(tmp_path, monkeypatch):
    folder, now = TrialFolder(tmp_path), [0.0]
    folder.metrics_file.touch()
    folder.log_file.touch()

    def watch(wait, seconds):
        now[0] += 3600 if now[0] == 2 else 1

    guard = SimpleNamespace(watch=watch, breach=None)
    monkeypatch.setattr(supervisor, "MemoryGuard", lambda *_: guard)
    monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=lambda: now[0]))
    child, conditions = SimpleNamespace(pid=0, wait=None), SimpleNamespace(sample=lambda: None)
    for limit in ("timeout", "stall_timeout"):
        now[0] = 0
        status, _ = supervisor._wait(child, spec_of(f"{limit}=60"), [folder], conditions)
        assert status == "timeout"
        assert 3600 + 50 < now[0] <= 3600 + 60
