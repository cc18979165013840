"""This process's memory, as the operating system counts it."""

import ctypes
import os
import re
import resource
import sys
from pathlib import Path

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h

_peak_before_reset = 0


def rss() -> int:
    return psutil.Process().memory_info().rss


def recent_peak_rss() -> int:
    """The peak since `reset_peak_rss` last worked."""
    # Linux's getrusage would include the peak of the process that started this one.
    status = Path("/proc/self/status")
    if status.exists() and (found := re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes())):
        return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def peak_rss() -> int:
    return max(_peak_before_reset, recent_peak_rss())


def reset_peak_rss() -> bool:
    """Whether it worked. Only Linux can."""
    global _peak_before_reset
    _peak_before_reset = peak_rss()
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def release_free_memory() -> None:
    """glibc keeps freed memory, which training could then fill without the process growing."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def keep_freed_memory() -> None:
    """Have glibc reuse a step's tensors. Memory that it gives back must be faulted in again."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the most that it accepts


def return_freed_memory() -> None:
    """Have glibc map each tensor by itself. On its heap, a dropped activation would stay resident."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**20)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**16)
    # Each tensor is now faulted in afresh, which huge pages make cheap. torch reads this at its first tensor.
    os.putenv("THP_MEM_ALLOC_ENABLE", os.environ.get("THP_MEM_ALLOC_ENABLE", "1"))
