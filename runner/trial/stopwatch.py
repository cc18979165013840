"""Timing steps in windows that are synchronised at both ends."""

from collections.abc import Callable
from dataclasses import dataclass, field

from runner.common import suspension
from runner.distributed.process_group import ProcessGroup

# Long enough that waiting for the device costs nothing, short enough for a live progress bar.
WINDOW_SECONDS = 0.5
_FIRST_WINDOW_STEPS = 8


@dataclass
class Window:
    """Steps that were all warm or all warm-up. Also the sum of such windows."""

    warm: bool
    steps: int = 0
    samples: int = 0
    seconds: float = 0.0
    # None once any reading was missing.
    joules: float | None = 0.0

    def add(self, other: "Window") -> None:
        self.steps += other.steps
        self.samples += other.samples
        self.seconds += other.seconds
        self.joules = None if self.joules is None or other.joules is None else self.joules + other.joules


@dataclass
class Timings:
    steady: Window = field(default_factory=lambda: Window(warm=True))
    warmup: Window = field(default_factory=lambda: Window(warm=False))

    @property
    def seconds(self) -> float:
        return self.steady.seconds + self.warmup.seconds


class Stopwatch:
    """Adds to `timings`. Whatever happens between `stop` and the next `start` is not counted."""

    def __init__(
        self,
        timings: Timings,
        synchronize: Callable[[], None],
        joules: Callable[[], float | None] = lambda: None,
        clock: Callable[[], float] = suspension.clock,
    ) -> None:
        self.timings, self.clock = timings, clock
        self.open: Window | None = None
        self._synchronize, self._joules = synchronize, joules
        self._started = 0.0
        self._joules_at_start: float | None = None
        self._window_steps = _FIRST_WINDOW_STEPS

    def start(self, warm: bool) -> None:
        self._synchronize()
        self.open = Window(warm)
        self._joules_at_start = self._joules()
        self._started = self.clock()

    def count(self, samples: int) -> bool:
        """Add a step to the open window, and say whether the window is full."""
        window = self.open
        assert window is not None
        window.steps += 1
        window.samples += samples
        # The clock alone will not do: the host can queue minutes of a GPU's work in an instant.
        too_long = self.clock() - self._started >= WINDOW_SECONDS or window.steps >= self._window_steps
        return too_long or not window.warm

    def stop(self) -> Window:
        window, self.open = self.open, None
        assert window is not None
        self._synchronize()
        window.seconds = self.clock() - self._started
        before, now = self._joules_at_start, self._joules()
        window.joules = None if before is None or now is None else now - before
        steady = self.timings.steady
        (steady if window.warm else self.timings.warmup).add(window)
        if steady.seconds > 0:
            self._window_steps = max(1, round(WINDOW_SECONDS * steady.steps / steady.seconds))
        return window


class DistributedStopwatch(Stopwatch):
    """All processes must close a window after the same step, so the leader's clock sets its length."""

    def __init__(self, timings: Timings, synchronize: Callable[[], None], group: ProcessGroup) -> None:
        def synchronize_all() -> None:
            synchronize()
            group.barrier()

        super().__init__(timings, synchronize_all)  # Without joules, which would be those of one GPU.
        self._group, self._window_steps = group, 1

    def count(self, samples: int) -> bool:
        super().count(samples)
        assert self.open
        return self.open.steps >= self._window_steps or not self.open.warm

    def stop(self) -> Window:
        window, timings = super().stop(), self.timings
        own = (timings.steady, timings.warmup, self._window_steps)
        timings.steady, timings.warmup, self._window_steps = self._group.broadcast(own)
        return window
