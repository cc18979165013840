"""Readings of the machine, or of the share of it that a container or a Slurm job may use.

No reading raises. One that the system refuses is None, as psutil's memory queries are on macOS 27, and
`runner.sweep.conditions` puts a warning about it in the trial's result.
"""

import ctypes
import math
import os
import resource
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import NamedTuple, ParamSpec, TypeVar

import psutil

P = ParamSpec("P")
T = TypeVar("T")

# Where Linux's /proc and /sys are.
_ROOT = Path("/")


def reading(read: Callable[P, T]) -> Callable[P, T | None]:
    """Makes a function give None where it would raise."""

    @wraps(read)
    def read_or_none(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            return read(*args, **kwargs)
        except Exception:  # Beside its own errors, psutil raises RuntimeError, OSError, KeyError and more.
            return None

    return read_or_none


@reading
def installed_memory() -> int:
    """The whole machine's RAM, whatever the job's quota."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def total_memory() -> int | None:
    """The RAM that this job may use."""
    sizes = [installed_memory(), _slurm_memory(), *(limit for limit, _ in _cgroup_memory() or ())]
    return min(filter(None, sizes), default=None)


@reading
def available_memory() -> int:
    """What this job can still take without swapping or passing its quota."""
    groups = _cgroup_memory() or []
    room = [limit - used for limit, used in groups]
    # Not every cluster has a control group count the job's memory.
    if (quota := _slurm_memory()) and all(quota < limit for limit, _ in groups):
        # Forked workers share most of their pages, so adding them all up would leave too little.
        largest = max(map(process_memory, _descendants(os.getpid())), key=lambda size: size or 0, default=0)
        room.append(quota - (process_memory(os.getpid()) or 0) - (largest or 0))
    return max(0, min([psutil.virtual_memory().available, *room]))


def likely_available_memory() -> float:
    """For deciding whether something fits. Where the system will not say, half of the RAM is assumed."""
    if (available := available_memory()) is not None:
        return available
    return (total_memory() or math.inf) / 2


@reading
def swap_used() -> int:
    return psutil.swap_memory().used


@reading
def free_disk(folder: Path) -> int:
    return shutil.disk_usage(folder).free


@reading
def on_battery() -> bool:
    try:
        battery = psutil.sensors_battery()
    except FileNotFoundError:  # Linux without any power supply in /sys, as in many containers.
        return False
    return battery is not None and battery.power_plugged is False


@reading
def installed_cores() -> int | None:
    """The whole machine's logical cores, whatever the job's share."""
    return psutil.cpu_count()


def usable_cores() -> int:
    """The logical cores that this job may keep busy; 1 if that cannot be read."""
    counts = [installed_cores(), len(pinned_cores() or ()), _cgroup_cores(), _slurm_cores()]
    return min(filter(None, counts), default=1)


def raise_open_file_limit(wanted: int) -> int:
    """Let this process open this many files, as far as the system allows. Returns how many it may open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return wanted
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    except (OSError, ValueError):
        return soft
    return allowed


# Processes


class Footprint(NamedTuple):
    now: int
    peak: int


class _RusageInfoV4(ctypes.Structure):
    """`rusage_info_v4` of macOS's <sys/resource.h>: a UUID and 35 counters, of which five are read here."""

    _fields_ = (
        ("uuid", ctypes.c_uint8 * 16),
        ("user_time", ctypes.c_uint64),
        ("system_time", ctypes.c_uint64),
        ("_before", ctypes.c_uint64 * 5),
        ("phys_footprint", ctypes.c_uint64),
        ("_between", ctypes.c_uint64 * 20),
        ("lifetime_max_phys_footprint", ctypes.c_uint64),
        ("_after", ctypes.c_uint64 * 5),
        ("runnable_time", ctypes.c_uint64),
    )


def rusage(pid: int) -> _RusageInfoV4 | None:
    """None on any system but macOS, and for a process that has ended."""
    usage = _RusageInfoV4()
    if sys.platform != "darwin" or ctypes.CDLL(None).proc_pid_rusage(pid, 4, ctypes.byref(usage)):
        return None
    return usage


@reading
def footprint(pid: int) -> Footprint | None:
    """A process's memory as macOS's Activity Monitor shows it; None on other systems.

    Unlike RSS it includes Metal's buffers and compressed pages. psutil does not offer it.
    """
    usage = rusage(pid)
    return Footprint(usage.phys_footprint, usage.lifetime_max_phys_footprint) if usage else None


@reading
def rss(pid: int) -> int:
    return psutil.Process(pid).memory_info().rss


def process_memory(pid: int) -> int | None:
    """The RAM that a process holds, with Metal's buffers on a Mac."""
    on_mac = footprint(pid)
    return max(filter(None, [rss(pid), on_mac and on_mac.now]), default=None)


@reading
def family_memory(pid: int) -> int:
    """The RAM that a process and its descendants hold. Pages that they share count for each of them."""
    return sum(process_memory(member) or 0 for member in (pid, *_descendants(pid)))


def _descendants(pid: int) -> list[int]:
    return [process.pid for process in psutil.Process(pid).children(recursive=True)]


# Quotas


@reading
def _slurm_memory() -> int:
    """Slurm gives it in MiB, and 0 for the whole node."""
    if per_node := os.environ.get("SLURM_MEM_PER_NODE"):
        return int(per_node) * 2**20
    return int(os.environ["SLURM_MEM_PER_CPU"]) * int(os.environ["SLURM_CPUS_ON_NODE"]) * 2**20


@reading
def _slurm_cores() -> int:
    return int(os.environ["SLURM_CPUS_ON_NODE"])


@reading
def pinned_cores() -> list[int]:
    return psutil.Process().cpu_affinity()


@reading
def throttlings() -> int:
    """How often the job has been paused for using up its quota of CPU time."""
    count = 0
    for folder in _cgroups("cpu"):
        with suppress(OSError, KeyError):
            count += int(_statistics(folder / "cpu.stat")["nr_throttled"])
    return count


@reading
def _cgroup_cores() -> int | None:
    shares = []
    for folder in _cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # No limit is written "max" or -1.
                quota, period = " ".join((folder / name).read_text() for name in names).split()
                if int(quota) > 0:
                    shares.append(math.ceil(int(quota) / int(period)))
    return min(shares, default=None)


@reading
def _cgroup_memory() -> list[tuple[int, int]]:
    """Each limit below the machine's RAM that applies to this process, and the memory counted against it."""
    found = []
    for folder in _cgroups("memory"):
        for limit, usage, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            with suppress(OSError, ValueError):  # No limit is written "max".
                if (size := int((folder / limit).read_text())) < (installed_memory() or math.inf):
                    found.append((size, _cgroup_usage(folder / usage, prefix) or 0))
    return found


@reading
def _cgroup_usage(counter: Path, prefix: str) -> int:
    """Cached files do not count, since Linux drops them when the group needs the room."""
    stat = _statistics(counter.with_name("memory.stat"))
    return int(counter.read_text()) - sum(
        int(stat[f"{prefix}{kind}_file"]) for kind in ("active", "inactive")
    )


def _statistics(file: Path) -> dict[str, str]:
    return dict(line.split() for line in file.read_text().splitlines())


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of the groups above it, in cgroup v1 or v2."""
    for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            yield from (_ROOT / "sys/fs/cgroup" / controllers / level for level in (own, *own.parents))
