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
    # The degrees of freedom, if the error comes from more values than its own.
    shared_freedom: int | None = None

    @property
    def freedom(self) -> int:
        return self.shared_freedom or self.count - 1

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's interval for the mean."""
        if self.standard_error is None:
            return None
        reach = self.standard_error * critical_t(self.freedom, 1 - CONFIDENCE)
        if self.is_log:
            return self.mean / math.exp(reach), self.mean * math.exp(reach)
        return self.mean - reach, self.mean + reach

    @property
    def margin(self) -> float | None:
        """How far the interval reaches above the mean. On a log scale it reaches less far below."""
        return None if (interval := self.interval) is None else interval[1] - self.mean


@dataclass(frozen=True)
class Difference:
    """Between two means. On a log scale it is the logarithm of their ratio."""

    gap: float
    error: float
    freedom: float

    @classmethod
    def of(cls, first: Estimate, second: Estimate) -> "Difference | None":
        """Welch's, which lets the two be unequally noisy. None unless both were repeated."""
        if first.standard_error is None or second.standard_error is None:
            return None
        if first.is_log and second.is_log:
            gap, errors = math.log(first.mean / second.mean), [first.standard_error, second.standard_error]
        else:
            gap = first.mean - second.mean
            errors = [
                (side.standard_error or 0) * (side.mean if side.is_log else 1) for side in (first, second)
            ]
        error = math.hypot(*errors)
        share = (errors[0] / error) ** 2 if error else 0.5
        return cls(gap, error, 1 / (share**2 / first.freedom + (1 - share) ** 2 / second.freedom))

    @classmethod
    def paired(cls, gaps: Estimate) -> "Difference | None":
        return None if gaps.standard_error is None else cls(gaps.mean, gaps.standard_error, gaps.freedom)

    def is_clear(self, risk: float) -> bool:
        """The two-sided test of whether there is any difference."""
        return abs(self.gap) > self.error * critical_t(self.freedom, risk)

    def is_within(self, margin: float, risk: float) -> bool:
        """Two one-sided tests of whether the difference is no larger than the margin."""
        return abs(self.gap) + self.error * critical_t(self.freedom, 2 * risk) <= margin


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
    logs = [math.log(value / values[0]) for value in values]
    centre, count = fmean(logs), len(logs)
    error = math.dist(logs, [centre] * count) / math.sqrt(count * (count - 1)) if count > 1 else None
    return Estimate(values[0] * math.exp(centre), count, error, is_log=True)


def fold_estimate(values: Sequence[float]) -> Estimate | None:
    """For one score per fold. Folds share training data, so Student's own interval would be too narrow.

    Nadeau and Bengio's correction adds the ratio of validation to training samples, 1/(k-1), to 1/k.
    """
    if (folds := len(values)) < 2:
        return estimate(values)
    return Estimate(fmean(values), folds, stdev(values) * math.sqrt(1 / folds + 1 / (folds - 1)))


def verdict(speed: Estimate, baseline: Estimate, confidence: float = CONFIDENCE) -> Verdict | None:
    """Welch's test of one pair alone. `Judge` gives the verdicts of a whole comparison."""
    if (difference := Difference.of(speed, baseline)) is None:
        return None
    if not difference.is_clear(1 - confidence):
        return "cannot tell"
    return "faster" if difference.gap > 0 else "slower"


def excludes_zero(gaps: Estimate, confidence: float = CONFIDENCE) -> bool:
    """Student's test of paired differences."""
    return (difference := Difference.paired(gaps)) is not None and difference.is_clear(1 - confidence)


def critical_t(freedom: float, risk: float) -> float:
    """The value that Student's t exceeds, in either direction, with this probability."""
    from scipy.special import stdtrit  # Imported here because it is slow, and only repeats need it.

    return float(stdtrit(freedom, 1 - risk / 2))


def critical_f(between: int, within: int, risk: float) -> float:
    from scipy.special import fdtri

    return float(fdtri(between, within, 1 - risk))
