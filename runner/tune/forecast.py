"""Predicting the memory and merit of untried settings from the probes so far.

Memory and the time of a pass are both modelled as a fixed part plus a part per sample. An untried mode is
estimated from the nearest tried one, scaled by the ratio that the same change made between other modes.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from itertools import product

from runner.records.tuning import Mode
from runner.tune.evidence import Evidence, Probe

# Defaults until a ratio has been measured. They are optimistic, so that a mode that could win is tried.
_MEMORY_SHARES = {
    "fp32": 1,
    "bf16": 0.55,
    "fp16": 0.55,
    "keep": 1,
    "recompute": 0.3,
    "host": 0.27,
    "disk": 0.25,
    "both": 0.27,
}
_SPEED_SHARES = {"keep": 1, "recompute": 0.85, "host": 0.9, "disk": 0.88, "both": 0.82}
_UNKNOWN_PRECISION_SPEED = 1.3


def _guess_memory(new: str, old: str) -> float:
    return _MEMORY_SHARES[new] / _MEMORY_SHARES[old]


def _guess_speed(new: str, old: str) -> float:
    return _SPEED_SHARES[new] / _SPEED_SHARES[old] if new in _SPEED_SHARES else _UNKNOWN_PRECISION_SPEED


class Forecast:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence

    def max_batch(self, mode: Mode) -> float:
        """The batch that would fill the memory."""
        nearest = (self._evidence.fitting(mode) or [self._evidence.leader])[-1]
        per_sample = min(self._estimates(mode, self._bytes_per_sample, _guess_memory))
        return (nearest.room - self._fixed_bytes(nearest)) / per_sample

    @property
    def is_rough(self) -> bool:
        """Until some mode has run at two batches, `max_batch` assumes that no memory is fixed."""
        return all(
            self._measured_fixed_bytes(probe.setting.mode) is None for probe in self._evidence.fitting()
        )

    def merit(self, mode: Mode, batch: int) -> float:
        def at_batch(probe: Probe) -> float:
            return probe.merit * self.gain(probe.setting.mode, probe.setting.batch, batch)

        return max(self._estimates(mode, at_batch, _guess_speed))

    def gain(self, mode: Mode, start: int, batch: int) -> float:
        """The merit at `batch` over that at `start`."""
        evidence = self._evidence
        modes = [mode, evidence.leader.setting.mode, *(probe.setting.mode for probe in evidence.fitting())]
        probes = next((found for found in map(evidence.fitting, modes) if len(found) > 1), None)
        if probes is None:
            return math.sqrt(batch / start)
        high = next((probe for probe in probes[1:] if probe.setting.batch >= start), probes[-1])
        # Two batches that lie close together would mostly show their noise.
        low = next((p for p in reversed(probes) if 2 * p.setting.batch <= high.setting.batch), probes[0])
        per_pass = max(0, (1 / low.merit - 1 / high.merit) / (1 / low.setting.batch - 1 / high.setting.batch))
        per_sample = max(0, 1 / high.merit - per_pass / high.setting.batch)
        return (per_sample + per_pass / start) / (per_sample + per_pass / batch)

    def _estimates(
        self, mode: Mode, measure: Callable[[Probe], float], guess: Callable[[str, str], float]
    ) -> list[float]:
        """`measure` at the mode's largest batch or, if it is untried, an estimate from each nearest mode."""
        modes = dict.fromkeys(probe.setting.mode for probe in self._evidence.fitting())
        known = {each: measure(self._evidence.fitting(each)[-1]) for each in modes}

        def measured(axis: int, base: Mode) -> float | None:
            ratios = (
                known[ours] / known[theirs]
                for ours, theirs in product(known, known)
                if (ours[axis], theirs[axis], ours[1 - axis]) == (mode[axis], base[axis], theirs[1 - axis])
            )
            return next(ratios, None)

        by_distance: dict[tuple[int, int], list[float]] = defaultdict(list)
        for base, value in known.items():
            ratios = {axis: measured(axis, base) for axis in (0, 1) if mode[axis] != base[axis]}
            factors = (ratio or guess(mode[axis], base[axis]) for axis, ratio in ratios.items())
            guesses = sum(ratio is None for ratio in ratios.values())
            by_distance[guesses, len(ratios)].append(value * math.prod(factors))
        return by_distance[min(by_distance)]

    def _bytes_per_sample(self, probe: Probe) -> float:
        return max(probe.memory - self._fixed_bytes(probe), 1) / probe.setting.batch

    def _fixed_bytes(self, probe: Probe) -> float:
        """Weights, gradients and the optimizer's state, which are much the same in every mode."""
        if (measured := self._measured_fixed_bytes(probe.setting.mode)) is not None:
            return measured
        others = (self._measured_fixed_bytes(other.setting.mode) for other in self._evidence.fitting())
        return min(max(filter(None, others), default=0), 0.9 * probe.memory)

    def _measured_fixed_bytes(self, mode: Mode) -> float | None:
        """None until the mode has run at two batch sizes."""
        probes = self._evidence.fitting(mode)
        if not probes or probes[-1].memory <= probes[0].memory:
            return None
        low, high = probes[0], probes[-1]
        per_sample = (high.memory - low.memory) / (high.setting.batch - low.setting.batch)
        return max(0, high.memory - per_sample * high.setting.batch)
