"""How long a trial's processes wait for a core, and how long other programs run on its cores.

Neither shows contention alone. Others may run on cores that the trial leaves idle, and a trial with more
threads than cores waits for itself.
"""

import ctypes
import os
import sys
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from runner.common import machine


@dataclass(frozen=True)
class CpuLoad:
    """Counters in seconds, summed over cores. Only their growth means anything."""

    # For each thread, or on macOS each process: the time that it was ready to run, and had no core.
    waiting: dict[int, float]
    own: float
    everyone: float
    idle: float
    # What the host of a virtual machine kept from it.
    stolen: float
    throttlings: int | None

    def lost_since(self, before: "CpuLoad") -> tuple[float, float] | None:
        """The trial's waiting, and the others' running. None if the job's own quota made it wait."""
        if self.throttlings != before.throttlings:
            return None
        waited = sum(max(0, seconds - before.waiting.get(task, 0)) for task, seconds in self.waiting.items())
        own, everyone = self.own - before.own, self.everyone - before.everyone
        if self.idle - before.idle > everyone:
            waited = 0  # Most cores were free, so this is only the time that threads take to wake.
        stolen = (self.stolen - before.stolen) * own / max(own, everyone) if own > 0 else 0
        return waited + stolen, everyone - own + stolen


def members(groups: Collection[int]) -> list[int]:
    """The processes in these process groups. This is far quicker than finding a process's descendants."""
    group_of = machine.reading(os.getpgid)
    return [pid for pid in psutil.pids() if pid and group_of(pid) in groups]


@machine.reading
def read(groups: Collection[int]) -> CpuLoad | None:
    """`groups` are the trial's process groups, which hold its workers too."""
    waiting: dict[int, float] = {}
    ended = os.times()
    own = ended.children_user + ended.children_system
    for pid in members(groups):
        with suppress(psutil.Error, OSError):  # It has just ended.
            times = psutil.Process(pid).cpu_times()
            own += times.user + times.system
            waiting |= _waiting_on_macos(pid) if sys.platform == "darwin" else _waiting_on_linux(pid)
    cores, pinned = psutil.cpu_times(percpu=True), machine.pinned_cores()
    if pinned and len(pinned) < len(cores):
        cores = [core for number, core in enumerate(cores) if number in pinned]
    everyone = sum(core.user + core.nice + core.system for core in cores)
    idle = sum(core.idle for core in cores)
    stolen = sum(getattr(core, "steal", 0) for core in cores)
    return CpuLoad(waiting, own, everyone, idle, stolen, machine.throttlings()) if waiting else None


def _waiting_on_linux(pid: int) -> dict[int, float]:
    waiting = {}
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):
            waiting[int(thread.name)] = int((thread / "schedstat").read_bytes().split()[1]) / 1e9
    return waiting


def _waiting_on_macos(pid: int) -> dict[int, float]:
    """The time that macOS calls runnable includes the time spent running."""
    if (usage := machine.rusage(pid)) is None:
        return {}
    return {pid: (usage.runnable_time - usage.user_time - usage.system_time) * _seconds_per_tick()}


@cache
def _seconds_per_tick() -> float:
    nanoseconds = (ctypes.c_uint32 * 2)()  # A fraction: 125/3 on Apple silicon.
    ctypes.CDLL(None).mach_timebase_info(nanoseconds)
    return float(nanoseconds[0] / nanoseconds[1] / 1e9)
