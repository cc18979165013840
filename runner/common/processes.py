"""Ending a trial's processes without leaking what they shared."""

import os
import signal
import time
from contextlib import suppress

import psutil

from runner.common.cpu_load import members
from runner.common.machine import reading

# These two remove a DataLoader's semaphores and shared memory once its processes are gone, and then exit.
# Killed too, they would leave both behind until the machine restarts.
_CLEANERS = ("multiprocessing.resource_tracker", "torch_shm_manager")
_CLEANING_SECONDS = 2


def kill_family(leader: int) -> None:
    """Kill the leader of a process group and all that it started. The leader itself may call this."""
    family = _family(leader) or set()
    cleaners = {pid for pid in family if _is_cleaning(pid)}
    for pid in (*family - cleaners, leader):
        with suppress(ProcessLookupError, PermissionError):
            # The group's id cannot be reused while it has members, but a finished leader's own id can.
            if pid != leader or os.getpgid(pid) == leader:
                os.kill(pid, signal.SIGKILL)
    deadline = time.monotonic() + _CLEANING_SECONDS
    while any(map(_is_cleaning, cleaners)) and time.monotonic() < deadline:
        time.sleep(0.01)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


@reading
def _family(leader: int) -> set[int]:
    """The group holds the orphans of a leader that has ended; torchrun's processes are outside it."""
    family = set(members([leader]))
    if leader in family:
        with suppress(psutil.Error):
            family |= {process.pid for process in psutil.Process(leader).children(recursive=True)}
    return family - {leader}


@reading
def _is_cleaning(pid: int) -> bool:
    """A process that has exited has no command line."""
    command = " ".join(psutil.Process(pid).cmdline())
    return any(name in command for name in _CLEANERS)
