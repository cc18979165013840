"""Detects a trial that slowed down as it ran, for example through thermal throttling."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from runner.records.result import Event

# With less data than this, a brief load on the machine would look like a trend.
_MIN_SECONDS = 5.0
_MIN_WINDOWS_PER_THIRD = 4
_NOTABLE_DROP = 0.1


class Window(NamedTuple):
    steps: float
    samples: float
    seconds: float


def timed_windows(events: Iterable[Event]) -> list[Window]:
    found = ([e.values.get(name) or 0 for name in Window._fields] for e in events if e.kind == "window")
    return [Window(*values) for values in found if min(values) > 0]


def slowdown(windows: Sequence[Window]) -> float | None:
    """The share of its speed that a trial lost from its first third to its last, if that is clear."""
    if sum(window.seconds for window in windows) < _MIN_SECONDS:
        return None
    first, last = _leading_third(windows), _leading_third(windows[::-1])
    if min(len(first), len(last)) < _MIN_WINDOWS_PER_THIRD:
        return None
    # A short last batch lowers samples/s and raises steps/s. Only a slower machine lowers both.
    drop = min(
        _clear_drop(first, last, lambda window: window.samples / window.seconds),
        _clear_drop(first, last, lambda window: window.steps / window.seconds),
    )
    return drop if drop >= _NOTABLE_DROP else None


def _leading_third(windows: Sequence[Window]) -> list[Window]:
    left, third = sum(window.seconds for window in windows) / 3, []
    for window in windows:
        if left <= 0:
            break
        third.append(window)
        left -= window.seconds
    return third


def _clear_drop(first: list[Window], last: list[Window], rate: Callable[[Window], float]) -> float:
    """The relative drop of the median. It is 0 unless even fast late windows trail slow early ones."""
    if _quantile(last, rate, 0.9) >= _quantile(first, rate, 0.2):
        return 0
    return 1 - _quantile(last, rate, 0.5) / _quantile(first, rate, 0.5)


def _quantile(windows: list[Window], rate: Callable[[Window], float], share: float) -> float:
    """Weighted by steps, so that a stall or the short window at an epoch's end counts for little."""
    left = share * sum(window.steps for window in windows)
    for window in sorted(windows, key=rate):
        left -= window.steps
        if left <= 0:
            break
    return rate(window)
