"""Makes Linux behave as macOS does wherever that matters to the product.

Processes are spawned, there is no /proc and no glibc, the peak RSS cannot be reset, RSS leaves out Metal's
buffers, and on macOS 27 psutil's memory queries raise. Only the product's modules are told that the platform
is "darwin", since torch and the standard library would then look for a Mac's binaries.
"""

import ctypes
import errno
import os
import platform
import re
import resource
import struct
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

# Offsets in `struct rusage_info_v4` of <sys/resource.h>.
_FOOTPRINT_OFFSET, _PEAK_FOOTPRINT_OFFSET, _RUSAGE_BYTES = 72, 240, 296
_USER_TIME_OFFSET, _RUNNABLE_TIME_OFFSET = 16, 288
# Apple silicon counts time in ticks of 125/3 ns.
_TIMEBASE = (125, 3)


def _release():
    return os.environ.get("MPS_SIM_MACOS", "15")


def _memory(pid):
    """Linux's own counters, in bytes. Metal's heaps are what it counts as RssShmem."""
    with open(f"/proc/{pid}/status") as file:  # noqa: PTH123 (pathlib no longer finds /proc)
        counters = re.findall(r"(\w+):\s*(\d+) kB", file.read())
    absent = dict.fromkeys(("VmHWM", "RssAnon", "RssFile", "RssShmem"), 0)  # from a zombie
    return SimpleNamespace(**absent | {name: int(size) * 1024 for name, size in counters})


def _ticks(pid):
    """The time that the process's threads have run, and that they have run or waited to."""
    running = waiting = 0
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError), open(thread / "schedstat") as file:  # noqa: PTH123
            ran, waited, _ = map(int, file.read().split())
            running, waiting = running + ran, waiting + waited
    return (nanoseconds * _TIMEBASE[1] // _TIMEBASE[0] for nanoseconds in (running, running + waiting))


def _mach_timebase_info(buffer):
    struct.pack_into("II", buffer, 0, *_TIMEBASE)
    return 0


def _getrusage(who):
    memory = _memory("self")
    return SimpleNamespace(ru_maxrss=memory.VmHWM - memory.RssShmem)


def _proc_pid_rusage(pid, flavor, buffer):
    if flavor != 4 or ctypes.sizeof(buffer._obj) < _RUSAGE_BYTES:
        raise AssertionError("macOS would write past this buffer")
    try:
        memory, (running, runnable) = _memory(pid), _ticks(pid)
    except OSError:
        return -1
    struct.pack_into("QQ", buffer._obj, _USER_TIME_OFFSET, running - running // 4, running // 4)
    struct.pack_into("Q", buffer._obj, _RUNNABLE_TIME_OFFSET, runnable)
    struct.pack_into("Q", buffer._obj, _FOOTPRINT_OFFSET, memory.RssAnon + memory.RssShmem)
    struct.pack_into("Q", buffer._obj, _PEAK_FOOTPRINT_OFFSET, memory.VmHWM - memory.RssFile)
    return 0


def _load_library(name, **options):
    system = SimpleNamespace(proc_pid_rusage=_proc_pid_rusage, mach_timebase_info=_mach_timebase_info)
    return ctypes.CDLL(name, **options) if name else system


class _StandIn:
    """A module with some attributes replaced. Assignments reach the real module."""

    def __init__(self, module, **replaced):
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)

    def __setattr__(self, name, value):
        setattr(self._module, name, value)


_STAND_INS = {
    "sys": _StandIn(sys, platform="darwin"),
    "platform": _StandIn(
        platform,
        system=lambda: "Darwin",
        machine=lambda: "arm64",
        mac_ver=lambda: (f"{_release()}.0", ("", "", ""), "arm64"),
        libc_ver=lambda: ("", ""),
    ),
    "resource": _StandIn(resource, getrusage=_getrusage),
    "ctypes": _StandIn(ctypes, CDLL=_load_library),
}


def import_product(module, execute):
    execute(module)
    for name, stand_in in _STAND_INS.items():
        if vars(module).get(name) is stand_in._module:
            setattr(module, name, stand_in)


def import_multiprocessing(multiprocessing, execute):
    execute(multiprocessing)
    multiprocessing.context._default_context._default_context = multiprocessing.get_context("spawn")


def import_psutil(psutil, execute):
    execute(psutil)
    memory_info = psutil.Process.memory_info

    def without_metal(process):
        info = memory_info(process)
        try:
            return info._replace(rss=max(0, info.rss - _memory(process.pid).RssShmem))
        except OSError:
            raise psutil.NoSuchProcess(process.pid) from None

    def failing_on_27(query):
        def call():
            if _release() == "27":
                raise RuntimeError("host_statistics64(HOST_VM_INFO64) syscall failed")
            return query()

        return call

    without_metal.cache_activate = memory_info.cache_activate
    without_metal.cache_deactivate = memory_info.cache_deactivate
    psutil.Process.memory_info = without_metal
    psutil.virtual_memory = failing_on_27(psutil.virtual_memory)
    psutil.swap_memory = failing_on_27(psutil.swap_memory)
    del psutil.Process.cpu_affinity


def hide_proc():
    """From pathlib, which the product uses. psutil and torch open their files directly."""
    real_open = Path.open

    def open_unless_in_proc(path, *args, **kwargs):
        if str(path).startswith("/proc/"):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        return real_open(path, *args, **kwargs)

    Path.open = open_unless_in_proc
