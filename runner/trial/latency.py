"""Timing single calls, each until the device has finished it."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from runner.records.metrics_log import MetricsLog
from runner.records.result import Metrics
from runner.spec.training import LoopSpec
from runner.trial.stopwatch import Stopwatch

# The calls that each percentile needs, so that five of them lie above it.
CALLS_NEEDED = {50: 10, 95: 100, 99: 500}
# By default the calls last at least the first of these, and go on for p99's sake until the second.
_SHORTEST_SECONDS, _LONGEST_SECONDS = 1, 10
_MAX_CALLS = 100_000
# A processor needs a moment under load to reach its clock speed.
_WARMUP_SECONDS = 0.1
# A CUDA graph is captured in the second call.
_MIN_WARMUP_CALLS = 3


@dataclass
class LatencyTimer:
    settings: LoopSpec
    stopwatch: Stopwatch
    synchronize: Callable[[], None]
    metrics_log: MetricsLog
    latencies: list[float] = field(default_factory=list, init=False)

    def run(self, call: Callable[[int], None], samples: int, between_windows: Callable[[], None]) -> None:
        """`call` is given the number of the call, and queues the work on `samples` samples."""
        stopwatch, log = self.stopwatch, self.metrics_log
        latency = self._warm_up(call, samples)
        calls = self.settings.steps or self._enough_calls(latency)
        log.add("start", 0, {"total_steps": calls})
        for number in range(calls):
            if not stopwatch.open:
                stopwatch.start(warm=True)
            self.latencies.append(self._time(call, number))
            if stopwatch.count(samples) or number == calls - 1:
                window = stopwatch.stop()
                timed = {"steps": window.steps, "samples": window.samples, "seconds": window.seconds}
                log.add("window", number + 1, timed)
                between_windows()
                log.flush()
                if stopwatch.timings.steady.seconds >= (self.settings.stop_after or math.inf):
                    return

    def report(self, metrics: Metrics) -> None:
        steady, seconds = self.stopwatch.timings.steady, sum(self.latencies)
        metrics.timed_steps, metrics.timed_seconds = steady.steps, seconds
        metrics.samples_per_second, metrics.step_ms = steady.samples / seconds, 1000 * seconds / steady.steps
        metrics.warmup_seconds = self.stopwatch.timings.warmup.seconds
        for percent, needed in CALLS_NEEDED.items():
            if steady.steps >= needed:
                setattr(
                    metrics, f"latency_ms_p{percent}", 1000 * float(np.percentile(self.latencies, percent))
                )

    def _warm_up(self, call: Callable[[int], None], samples: int) -> float:
        """Returns about how long a warm call takes."""
        least, latencies, seconds = max(self.settings.untimed_steps, _MIN_WARMUP_CALLS), list[float](), 0.0
        self.stopwatch.start(warm=False)
        while len(latencies) < least or seconds < _WARMUP_SECONDS:
            latencies.append(self._time(call, len(latencies)))
            seconds += latencies[-1]
            self.stopwatch.count(samples)
            self.metrics_log.heartbeat()
        self.stopwatch.stop()
        return statistics.median(latencies[_MIN_WARMUP_CALLS - 1 :])

    def _enough_calls(self, latency: float) -> int:
        if self.settings.stop_after:
            return min(math.ceil(self.settings.stop_after / latency), _MAX_CALLS)
        wanted = max(CALLS_NEEDED[99], _SHORTEST_SECONDS / latency)
        return math.ceil(max(CALLS_NEEDED[50], min(wanted, _LONGEST_SECONDS / latency, _MAX_CALLS)))

    def _time(self, call: Callable[[int], None], number: int) -> float:
        started = self.stopwatch.clock()
        call(number)
        self.synchronize()
        return self.stopwatch.clock() - started
