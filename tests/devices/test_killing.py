"""What a killed trial leaves behind."""

import _multiprocessing
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from runner.common.processes import kill_family
from tests.support import is_running, wait_until

# What a DataLoader does on macOS, and a process outside the group, as torchrun starts them.
TRIAL = """
import json, multiprocessing, os, subprocess, sys, time
from runner.common.processes import kill_family

spawn = multiprocessing.get_context("spawn")
lock, worker = spawn.Lock(), spawn.Process(target=time.sleep, args=[600])
worker.start()
rank = subprocess.Popen(["sleep", "600"], start_new_session=True)
print(json.dumps([lock._semlock.name, worker.pid, rank.pid]), flush=True)
sys.stdin.readline()
kill_family(os.getpid())
"""


def exists(semaphore):
    try:
        _multiprocessing.SemLock._rebuild(0, 1, 1, semaphore)
    except FileNotFoundError:
        return False
    return True


@pytest.mark.parametrize("killer", ["the parent", "the trial itself", "the system"])
def test_a_killed_trial_leaves_no_semaphore_and_no_process(killer):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", TRIAL], start_new_session=True, **pipes) as trial:
        semaphore, *pids = json.loads(trial.stdout.readline())
        worker, rank = map(psutil.Process, pids)
        assert exists(semaphore)
        if killer == "the system":
            rank.kill()  # Nothing leads to it once its parent is gone. A real one watches for that.
            os.kill(trial.pid, signal.SIGKILL)
            trial.wait()
        if killer == "the trial itself":
            trial.stdin.close()
        else:
            kill_family(trial.pid)
        assert trial.wait() == -signal.SIGKILL
    wait_until(lambda: not (is_running(worker) or is_running(rank) or exists(semaphore)), seconds=20)
