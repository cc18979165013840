"""Times each phase of a step, synchronizing the device after each."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager

from runner.backends.torch.step import Step
from runner.devices.base import MicroBatches
from runner.tools.profiler.stepping import Clock, around_phases

# `fetch` is the host's part of the data's work, and `data` the device's.
_PHASES = ("fetch", "data", "copy", "forward", "backward", "optimizer")


def time_phases(
    step: Step, batches: Iterator[MicroBatches], steps: int, clock: Clock = time.perf_counter
) -> dict[str, float]:
    """Each phase's median time per step, in milliseconds."""
    rows: list[dict[str, float]] = []

    @contextmanager
    def timed(phase: str) -> Iterator[None]:
        step.device.synchronize()
        started = clock()
        yield
        step.device.synchronize()
        rows[-1][phase] += 1000 * (clock() - started)

    step(next(batches))  # Warm up: after CUDA graphs or other shapes, the allocator has to grow again.
    with around_phases(step, timed):
        for _ in range(steps):
            rows.append(dict.fromkeys(_PHASES, 0.0))
            with timed("fetch"):
                micro_batches = next(batches)
            step(micro_batches)
    return {phase: statistics.median(row[phase] for row in rows) for phase in _PHASES}
