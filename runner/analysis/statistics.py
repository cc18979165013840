"""Means, intervals and verdicts. Each sample is a whole process, because its steps are correlated."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Literal

CONFIDENCE = 0.95

Verdict = Literal["faster", "slower", "cannot tell"]


@dataclass(frozen=True)
class Estimate:
    mean: float
    count: int
    standard_error: float | None  # None for a single value.

    @property
    def margin(self) -> float | None:
        """Half the width of Student's interval for the mean."""
        return None if self.standard_error is None else self.standard_error * _critical_t(self.count - 1)

    @property
    def interval(self) -> tuple[float, float] | None:
        margin = self.margin
        return None if margin is None else (self.mean - margin, self.mean + margin)


def estimate(values: Sequence[float]) -> Estimate | None:
    if not values:
        return None
    error = stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return Estimate(fmean(values), len(values), error)


def verdict(speed: Estimate, baseline: Estimate) -> Verdict | None:
    """Welch's test, since two devices are not equally noisy. None unless both sides were repeated."""
    if speed.standard_error is None or baseline.standard_error is None:
        return None
    error = math.hypot(speed.standard_error, baseline.standard_error)
    margin = 0.0
    if error > 0:
        share = (speed.standard_error / error) ** 2
        freedom = 1 / (share**2 / (speed.count - 1) + (1 - share) ** 2 / (baseline.count - 1))
        margin = error * _critical_t(freedom)
    if abs(speed.mean - baseline.mean) <= margin:
        return "cannot tell"
    return "faster" if speed.mean > baseline.mean else "slower"


def _critical_t(freedom: float) -> float:
    from scipy.special import stdtrit  # Imported here because it is slow, and only repeats need it.

    return float(stdtrit(freedom, (1 + CONFIDENCE) / 2))
