"""Timing steps in windows that are synchronised at both ends."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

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
    joules: float = 0.0

    def add(self, other: "Window") -> None:
        self.steps += other.steps
        self.samples += other.samples
        self.seconds += other.seconds
        self.joules += other.joules


class Stopwatch:
    """Runs only from `start` to `stop`; whatever happens between two windows is not counted."""

    def __init__(
        self,
        synchronize: Callable[[], None],
        joules: Callable[[], float | None] = lambda: None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.steady, self.warmup = Window(warm=True), Window(warm=False)
        self.open: Window | None = None
        self._synchronize, self._joules, self.clock = synchronize, joules, clock
        self._started = self._joules_at_start = 0.0
        self._window_steps = _FIRST_WINDOW_STEPS

    @property
    def seconds(self) -> float:
        return self.steady.seconds + self.warmup.seconds

    def state_dict(self) -> dict[str, Any]:
        return {"steady": asdict(self.steady), "warmup": asdict(self.warmup)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steady, self.warmup = Window(**state["steady"]), Window(**state["warmup"])

    def start(self, warm: bool) -> None:
        self._synchronize()
        self.open = Window(warm)
        self._joules_at_start = self._joules() or 0.0
        self._started = self.clock()

    def count(self, samples: int) -> bool:
        """Add a step to the open window, and say whether the window is full."""
        window = self.open
        assert window is not None
        window.steps += 1
        window.samples += samples
        # The clock alone will not do: the host can queue minutes of a GPU's work in an instant.
        too_long = window.steps >= self._window_steps or self.clock() - self._started >= WINDOW_SECONDS
        return too_long or not window.warm

    def stop(self) -> Window:
        window, self.open = self.open, None
        assert window is not None
        self._synchronize()
        window.seconds = self.clock() - self._started
        window.joules = (self._joules() or 0.0) - self._joules_at_start
        (self.steady if window.warm else self.warmup).add(window)
        if self.steady.seconds > 0:
            self._window_steps = max(1, round(WINDOW_SECONDS * self.steady.steps / self.steady.seconds))
        return window
