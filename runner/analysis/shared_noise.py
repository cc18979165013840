"""The noise that several settings share. Three runs say little about it, and eighteen say much more."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from runner.analysis.statistics import Difference, Estimate, critical_f, critical_t

# By a setting's runs: how many times the others' variance its own may be. The fewer the runs, the more
# that ratio varies by chance. With six or more, a setting's own noise is known well enough.
_MAX_VARIANCE_RATIO = {2: 20, 3: 20, 4: 20, 5: 8}
_MIN_SETTINGS = 3

K = TypeVar("K")


@dataclass(frozen=True)
class SharedNoise(Generic[K]):
    # The settings that share it, each with the standard error that follows from it.
    estimates: dict[K, Estimate]

    @classmethod
    def of(cls, estimates: Mapping[K, Estimate]) -> "SharedNoise[K]":
        """Takes means on a log scale. A setting that is plainly noisier than the rest is left out."""
        members = [key for key, own in estimates.items() if own.is_log and own.count in _MAX_VARIANCE_RATIO]
        members.sort(key=lambda key: _variance([estimates[key]]))
        while len(members) >= _MIN_SETTINGS:
            *rest, noisiest = every = [estimates[key] for key in members]
            if _variance([noisiest]) <= _MAX_VARIANCE_RATIO[noisiest.count] * _variance(rest):
                variance, freedom = _variance(every), sum(own.freedom for own in every)
                shared = (
                    replace(own, standard_error=math.sqrt(variance / own.count), shared_freedom=freedom)
                    for own in every
                )
                return cls(dict(zip(members, shared, strict=True)))
            members.pop()
        return cls({})

    def difference(self, first: K, second: K) -> Difference:
        one, other = self.estimates[first], self.estimates[second]
        return Difference(
            math.log(one.mean / other.mean), math.hypot(_error(one), _error(other)), one.freedom
        )

    def separates(self, first: K, second: K, risk: float) -> bool:
        """Closed testing: two settings differ if every group that holds both is uneven.

        That keeps the risk of all the comparisons together, and finds more than dividing it among them.
        """
        return all(_is_uneven(group, risk) for group in self._groups(first, second))

    def _groups(self, first: K, second: K) -> Iterator[list[Estimate]]:
        """Of each size, the group that looks most even: the pair, and those nearest to its middle."""
        pair = [self.estimates[first], self.estimates[second]]
        middle = math.sqrt(pair[0].mean * pair[1].mean)
        others = [own for key, own in self.estimates.items() if key not in (first, second)]
        others.sort(key=lambda own: abs(math.log(own.mean / middle)))
        return (pair + others[:size] for size in range(len(others) + 1))


def _is_uneven(group: Sequence[Estimate], risk: float) -> bool:
    """The analysis of variance finds means that are spread out, and that of means one that stands apart."""
    size, freedom, runs = len(group), group[0].freedom, sum(own.count for own in group)
    variance = _variance(group[:1])
    centre = sum(own.count * math.log(own.mean) for own in group) / runs
    squares = [(own.count * (math.log(own.mean) - centre) ** 2, own.count) for own in group]
    if sum(square for square, _ in squares) > variance * (size - 1) * critical_f(size - 1, freedom, risk):
        return True
    furthest = max(square / (1 - count / runs) for square, count in squares)
    return furthest > variance * critical_t(freedom, risk / size) ** 2


def _variance(estimates: Sequence[Estimate]) -> float:
    """That of one run, pooled over these settings."""
    squares = sum(own.freedom * own.count * _error(own) ** 2 for own in estimates)
    return squares / sum(own.freedom for own in estimates)


def _error(estimate: Estimate) -> float:
    return estimate.standard_error or 0.0
