"""Measuring a trial's peak RSS inside pytest's process, on a system that cannot reset that peak."""

import gc
import mmap
import os
from contextlib import ExitStack, contextmanager

from runner.devices import process_memory


@contextmanager
def at_its_peak(device="cpu"):
    """Fills memory up to the peak of earlier tests, so that growth raises the peak as in a new process."""
    with ExitStack() as ballast:
        if device == "cpu" and not process_memory.reset_peak_rss():
            gc.collect()
            for _ in range(3):  # On a Mac, RSS and the footprint have separate peaks.
                if (missing := process_memory.recent_peak_rss() - process_memory.rss()) > 0:
                    block = ballast.enter_context(mmap.mmap(-1, missing, flags=mmap.MAP_PRIVATE))
                    block[:: mmap.PAGESIZE] = os.urandom(len(range(0, missing, mmap.PAGESIZE)))
        yield
