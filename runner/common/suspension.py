"""A clock that stands still while this process is suspended, as Slurm does to a job that must give way."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from runner.errors import warn

_NOTABLE_SECONDS = 1


class _RunningClock:
    def __init__(self) -> None:
        self.suspended_seconds = 0.0
        self._last_reading = time.perf_counter(), time.thread_time()

    def __call__(self) -> float:
        while True:
            suspended = self.suspended_seconds
            self._last_reading = now, _ = time.perf_counter(), time.thread_time()
            if suspended == self.suspended_seconds:  # Otherwise the signal came between these lines.
                return now - suspended

    def on_continue(self, *_: object) -> None:
        """SIGSTOP cannot be caught, so all idle time since the last reading counts as suspension.

        Training reads the clock at every step, which keeps the error within one step.
        """
        wall, cpu = self._last_reading
        self._last_reading = now, cpu_now = time.perf_counter(), time.thread_time()
        self.suspended_seconds += max(0.0, (now - wall) - (cpu_now - cpu))


# Like `time.perf_counter`, less the suspensions that happened inside `watching`.
clock = _RunningClock()


@contextmanager
def watching() -> Iterator[None]:
    """Keep suspensions out of `clock`, and warn of them. Only the main thread can do this."""
    clock()
    before, handler = clock.suspended_seconds, signal.signal(signal.SIGCONT, clock.on_continue)
    try:
        yield
    finally:
        signal.signal(signal.SIGCONT, handler)
        if (seconds := clock.suspended_seconds - before) > _NOTABLE_SECONDS:
            warn(f"The trial was suspended for {seconds:,.0f} s, which is left out of its timings.")
