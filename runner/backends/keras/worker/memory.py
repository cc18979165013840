"""Reads this process's peak memory without psutil, which the worker's Python may lack."""

import re
import resource
import sys
from contextlib import suppress
from pathlib import Path


def peak_rss() -> int:
    # Linux's getrusage would include the peak of the process that started this one.
    with suppress(OSError):
        if found := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_peak_rss() -> None:
    """Only Linux can reset the peak. Elsewhere little is lost, because loading the data hardly raises it."""
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
