"""Timing steps in windows that are synchronised at both ends."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from runner.common import suspension
from runner.devices import Device
from runner.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from runner.errors import UnsupportedError
from runner.records.result import Result
from runner.trial.contention import Contention, CpuGauge, GpuGauge
from runner.trial.energy import Energy, EnergyGauge

# Long enough that waiting for the device costs nothing, short enough for a live progress bar.
WINDOW_SECONDS = 0.5
_FIRST_WINDOW_STEPS = 8
# The metrics that would be those of all the trials in a process.
_SHARED_FIGURES = (
    *("timed_steps", "timed_seconds", "warmup_seconds", "train_seconds", "eval_seconds", "epoch_seconds"),
    *("first_epoch_seconds", "mean_epoch_seconds", "mean_epoch_seconds_with_eval"),
    *("samples_per_second", "tokens_per_second", "step_ms", "peak_memory_bytes", "peak_rss_bytes"),
)


@dataclass
class Window:
    """Steps that were all warm or all warm-up. Also the sum of such windows."""

    warm: bool
    steps: int = 0
    samples: int = 0
    seconds: float = 0.0
    tokens: int = 0

    def add(self, other: "Window") -> None:
        self.steps += other.steps
        self.samples += other.samples
        self.seconds += other.seconds
        self.tokens += other.tokens


@dataclass
class Timings:
    steady: Window = field(default_factory=lambda: Window(warm=True))
    warmup: Window = field(default_factory=lambda: Window(warm=False))
    # These two are of the steady windows.
    energy: Energy = field(default_factory=Energy)
    contention: Contention = field(default_factory=Contention)

    @property
    def seconds(self) -> float:
        return self.steady.seconds + self.warmup.seconds


class Gauge(Protocol):
    """Measures something else over the steady windows. It is read outside their time."""

    def start(self) -> None: ...

    def stop(self, counts: bool) -> None:
        """`counts` is False for a window in which the trial was suspended, while the machine went on."""

    def settle(self) -> None:
        """Take any reading that was put off."""


def gauges_for(
    timings: Timings, device: Device, group: ProcessGroup = SINGLE_PROCESS, with_energy: bool = True
) -> list[Gauge]:
    """Energy and contention, whatever the framework. Every process of the group must call it."""
    own = group.all_gather(os.getpgrp())
    if not group.is_leader:
        return []
    found: list[Gauge] = [GpuGauge(timings.contention, own, device)] if device.kind != "cpu" else []
    found.append(CpuGauge(timings.contention, own))
    if with_energy and group.size == 1:  # A meter would see only one of several GPUs or machines.
        with suppress(UnsupportedError):  # `doctor` gives the reason.
            found.append(EnergyGauge(timings.energy, device.energy_meter()))
    return found


class Stopwatch:
    """Adds to `timings`. Whatever happens between `stop` and the next `start` is not counted."""

    # Whether the device's time and memory are this trial's alone.
    is_alone = True

    def __init__(
        self,
        timings: Timings,
        synchronize: Callable[[], None],
        gauges: Sequence[Gauge] = (),
        clock: Callable[[], float] = suspension.clock,
    ) -> None:
        self.timings, self.clock = timings, clock
        self.open: Window | None = None
        self._synchronize, self._gauges = synchronize, gauges
        self._started = self._suspended_before = 0.0
        self._window_steps = _FIRST_WINDOW_STEPS

    def start(self, warm: bool) -> None:
        self._synchronize()
        self.open = Window(warm)
        self._suspended_before = suspension.clock.suspended_seconds
        for gauge in self._gauges if warm else ():
            gauge.start()
        self._started = self.clock()

    def count(self, samples: int, tokens: int = 0) -> bool:
        """Add a step to the open window, and say whether the window is full."""
        window = self.open
        assert window is not None
        window.steps += 1
        window.samples += samples
        window.tokens += tokens
        # The clock alone will not do: the host can queue minutes of a GPU's work in an instant.
        too_long = self.clock() - self._started >= WINDOW_SECONDS or window.steps >= self._window_steps
        return too_long or not window.warm

    def stop(self) -> Window:
        window, self.open = self.open, None
        assert window is not None
        self._synchronize()
        window.seconds = self.clock() - self._started
        for gauge in reversed(self._gauges) if window.warm else ():
            gauge.stop(counts=suspension.clock.suspended_seconds == self._suspended_before)
        steady = self.timings.steady
        (steady if window.warm else self.timings.warmup).add(window)
        if steady.seconds > 0:
            self._window_steps = max(1, round(WINDOW_SECONDS * steady.steps / steady.seconds))
        return window

    def report(self, result: Result) -> None:
        """Add what the gauges found to a result that has its speed."""
        for gauge in self._gauges:
            gauge.settle()
        self.timings.energy.report(result)
        self.timings.contention.report(result)


class SharedStopwatch(Stopwatch):
    """For a trial among others. Its windows only pace the loop, and none of them counts as steady."""

    is_alone = False

    def __init__(self, timings: Timings, synchronize: Callable[[], None]) -> None:
        super().__init__(Timings(), synchronize)
        self._unsteady = timings.warmup

    def stop(self) -> Window:
        window = super().stop()
        window.warm = False
        self._unsteady.add(window)
        return window

    def report(self, result: Result) -> None:
        result.shared_device, result.memory_method, result.memory_is_lower_bound = True, None, False
        for name in _SHARED_FIGURES:
            setattr(result.metrics, name, None)


class DistributedStopwatch(Stopwatch):
    """All processes must close a window after the same step, so the leader's clock sets its length."""

    def __init__(
        self,
        timings: Timings,
        synchronize: Callable[[], None],
        group: ProcessGroup,
        gauges: Sequence[Gauge] = (),
    ) -> None:
        def synchronize_all() -> None:
            synchronize()
            group.barrier()

        super().__init__(timings, synchronize_all, gauges)
        self._group, self._window_steps = group, 1

    def count(self, samples: int, tokens: int = 0) -> bool:
        super().count(samples, tokens)
        assert self.open
        return self.open.steps >= self._window_steps or not self.open.warm

    def stop(self) -> Window:
        window, timings = super().stop(), self.timings
        own = (timings.steady, timings.warmup, self._window_steps)
        timings.steady, timings.warmup, self._window_steps = self._group.broadcast(own)
        return window
