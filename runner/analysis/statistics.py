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
    # On a log scale the mean is geometric, and the error is that of its logarithm.
    is_log: bool = False

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's interval for the mean."""
        if self.standard_error is None:
            return None
        reach = self.standard_error * _critical_t(self.count - 1)
        if self.is_log:
            return self.mean / math.exp(reach), self.mean * math.exp(reach)
        return self.mean - reach, self.mean + reach

    @property
    def margin(self) -> float | None:
        """How far the interval reaches above the mean. On a log scale it reaches less far below."""
        return None if (interval := self.interval) is None else interval[1] - self.mean


def estimate(values: Sequence[float]) -> Estimate | None:
    if not values:
        return None
    error = stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
    return Estimate(fmean(values), len(values), error)


def log_estimate(values: Sequence[float]) -> Estimate | None:
    """For speeds, times and sizes, whose noise is a factor. The interval can then never reach below 0."""
    if not values or min(values) <= 0:
        return estimate(values)
    # Logarithms of ratios keep the mean of equal values exact.
    logs = estimate([math.log(value / values[0]) for value in values])
    assert logs
    return Estimate(values[0] * math.exp(logs.mean), logs.count, logs.standard_error, is_log=True)


def fold_estimate(values: Sequence[float]) -> Estimate | None:
    """For one score per fold. Folds share training data, so Student's own interval would be too narrow.

    Nadeau and Bengio's correction adds the ratio of validation to training samples, 1/(k-1), to 1/k.
    """
    if (folds := len(values)) < 2:
        return estimate(values)
    return Estimate(fmean(values), folds, stdev(values) * math.sqrt(1 / folds + 1 / (folds - 1)))


def verdict(speed: Estimate, baseline: Estimate, confidence: float = CONFIDENCE) -> Verdict | None:
    """Welch's test, since two devices are not equally noisy. None unless both sides were repeated."""
    if speed.standard_error is None or baseline.standard_error is None:
        return None
    if speed.is_log and baseline.is_log:
        gap, errors = math.log(speed.mean / baseline.mean), [speed.standard_error, baseline.standard_error]
    else:
        gap = speed.mean - baseline.mean
        errors = [
            (side.standard_error or 0) * (side.mean if side.is_log else 1) for side in (speed, baseline)
        ]
    margin = 0.0
    if (error := math.hypot(*errors)) > 0:
        share = (errors[0] / error) ** 2
        freedom = 1 / (share**2 / (speed.count - 1) + (1 - share) ** 2 / (baseline.count - 1))
        margin = error * _critical_t(freedom, confidence)
    if abs(gap) <= margin:
        return "cannot tell"
    return "faster" if gap > 0 else "slower"


def excludes_zero(difference: Estimate, confidence: float = CONFIDENCE) -> bool:
    """Student's test of paired differences."""
    error = difference.standard_error
    return error is not None and abs(difference.mean) > error * _critical_t(difference.count - 1, confidence)


def _critical_t(freedom: float, confidence: float = CONFIDENCE) -> float:
    from scipy.special import stdtrit  # Imported here because it is slow, and only repeats need it.

    return float(stdtrit(freedom, (1 + confidence) / 2))
