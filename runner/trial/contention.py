"""How much of the CPU and the GPU other programs took from the timed steps."""

import os
import time
from collections.abc import Collection
from dataclasses import dataclass

from runner.common import cpu_load, machine, suspension
from runner.devices import Device
from runner.records.result import Result

# From these shares on, a trial is busy. The GPU's is higher, because the display always takes some of it.
_BUSY_SHARES = {"CPU": 0.1, "GPU": 0.25}
# The system counts in ticks of 10 ms, so a smaller loss may be only their rounding.
_MIN_LOST_SECONDS = 0.1
# Reading the CPU's load takes about a millisecond. Where that adds up, some windows go unread.
_FREE_READING_SECONDS, _MAX_READING_SHARE = 0.05, 0.01
# Asking who uses the GPU leaves it idle for a moment, so that is done rarely.
_GPU_EVERY_SECONDS = 5


@dataclass
class Contention:
    # The timed seconds that were watched, and how long in them the trial waited and others ran.
    cpu_seconds: float = 0.0
    waited: float = 0.0
    others_ran: float = 0.0
    gpu_seconds: float = 0.0
    gpu_taken: float = 0.0

    def report(self, result: Result) -> None:
        """The result must have its timings already."""
        metrics = result.metrics
        metrics.cpu_contention = _share(min(self.waited, self.others_ran), self.cpu_seconds)
        metrics.gpu_contention = _share(self.gpu_taken, self.gpu_seconds)
        result.busy = bool(_taken(result))


def busy_warnings(result: Result) -> list[str]:
    return [
        f"Other programs took the {part} while it was timed. Close them, and run it again to compare speeds."
        for part in _taken(result)
    ]


def _share(lost: float, seconds: float) -> float | None:
    return min(max(lost / seconds, 0), 1) if seconds else None


def _taken(result: Result) -> list[str]:
    if os.environ.get("RUNNER_IGNORE_BUSY") == "1":
        return []
    metrics = result.metrics
    shares = {"CPU": metrics.cpu_contention or 0, "GPU": metrics.gpu_contention or 0}
    return [
        part
        for part, share in shares.items()
        if share >= _BUSY_SHARES[part] and share * (metrics.timed_seconds or 0) >= _MIN_LOST_SECONDS
    ]


class CpuGauge:
    def __init__(self, contention: Contention, groups: Collection[int]) -> None:
        self._contention, self._groups = contention, groups
        self._allowance = _FREE_READING_SECONDS
        self._before: cpu_load.CpuLoad | None = None
        self._started = 0.0

    def start(self) -> None:
        self._before = self._read() if self._allowance > 0 else None
        self._started = suspension.clock()

    def stop(self, counts: bool) -> None:
        now = self._before and self._read()
        seconds, contention = suspension.clock() - self._started, self._contention
        self._allowance += _MAX_READING_SHARE * seconds
        if counts and self._before and now and (lost := now.lost_since(self._before)):
            contention.cpu_seconds += seconds
            contention.waited += lost[0]
            contention.others_ran += lost[1]

    def settle(self) -> None:
        pass

    def _read(self) -> cpu_load.CpuLoad | None:
        started = time.thread_time()
        load = cpu_load.read(self._groups)
        self._allowance -= time.thread_time() - started
        return load


class GpuGauge:
    """A reading spans several windows and the pauses between them. Its share is applied to the windows."""

    def __init__(self, contention: Contention, groups: Collection[int], device: Device) -> None:
        self._contention = contention
        self._read = machine.reading(lambda: device.share_of_others(cpu_load.members(groups)))
        self._read_at: float | None = None
        self._started = self._timed = 0.0

    def start(self) -> None:
        if self._read_at is None:
            self._read()
            self._read_at = suspension.clock()
        self._started = suspension.clock()

    def stop(self, counts: bool) -> None:
        now = suspension.clock()
        self._timed += (now - self._started) * counts
        if now - (self._read_at or now) >= _GPU_EVERY_SECONDS:
            self.settle()

    def settle(self) -> None:
        if not self._timed:
            return
        if (share := self._read()) is not None:
            self._contention.gpu_seconds += self._timed
            self._contention.gpu_taken += self._timed * min(share, 1)
        self._read_at, self._timed = suspension.clock(), 0.0
