"""This process's memory, as the operating system counts it. On a Mac that includes Metal's buffers."""

import ctypes
import os
import re
import resource
import sys
from contextlib import suppress
from pathlib import Path

from runner.common import machine

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h

_peak_before_reset = 0


def rss() -> int | None:
    return machine.process_memory(os.getpid())


def recent_peak_rss() -> int:
    """The peak since `reset_peak_rss` last worked."""
    # On Linux, getrusage would include the peak of the process that started this one.
    with suppress(OSError):
        if found := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return int(found[1]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    footprint = machine.footprint(os.getpid())
    return max(peak, footprint.peak if footprint else 0)


def peak_rss() -> int:
    return max(_peak_before_reset, recent_peak_rss())


def reset_peak_rss() -> bool:
    """Returns whether the peak could be reset, which only Linux allows."""
    global _peak_before_reset
    _peak_before_reset = peak_rss()
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def forget_peak_rss() -> None:
    """Leave earlier trials out of `peak_rss`, where the peak can be reset."""
    global _peak_before_reset
    reset_peak_rss()
    _peak_before_reset = 0


def release_free_memory() -> None:
    """Return glibc's free memory to the system. Training could otherwise fill it without RSS growing."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def keep_freed_memory() -> None:
    """Make glibc keep freed tensors for the next step, which saves faulting their pages in again."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the most that it accepts


def return_freed_memory() -> None:
    """Make glibc map each tensor separately. On its heap, a freed activation would stay resident."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**20)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**16)
    # Each tensor is now faulted in afresh, which huge pages make cheap. torch reads this at its first tensor.
    os.putenv("THP_MEM_ALLOC_ENABLE", os.environ.get("THP_MEM_ALLOC_ENABLE", "1"))
