"""Choosing the next setting to run, so that few trials find what a whole grid would.

A mode is a precision and a way to hold activations. Within a mode, memory grows with the batch, and speed
rises to one peak. So the search climbs the batches of the best mode, and gives another mode a trial only
where that could win.
"""

import math
from collections.abc import Callable, Iterator
from itertools import product

from runner.spec.advice import FASTEST_DISK_BYTES_PER_SECOND
from runner.sweep.tuning.evidence import Evidence, Probe
from runner.tuning import Mode, Setting, Space

# Runs a setting, briefly or as a confirmation.
Run = Callable[[Setting, bool], Probe]

_LEAP = 4
# A smaller gain is not worth a trial.
_WORTHWHILE = 1.02
# The least that recomputing or writing activations adds to the time of a step.
_THRIFT_COST = 1.15
# activations=disk writes up to ten times the memory that it fills. Above this, that is too much for a probe.
_MOST_MEMORY_FOR_DISK = 1e9
_MOST_CONFIRMED = 2


class Search:
    def __init__(self, space: Space, evidence: Evidence, run: Run) -> None:
        self._space, self._evidence, self._run = space, evidence, run

    def run(self, first_batch: int) -> None:
        if not self._find_foothold(first_batch):
            return
        first = self._evidence.leader.setting
        for precision in self._space.precisions:
            self._try(first.batch, first.mode._replace(precision=precision))
        self._climb(self._evidence.leader.setting.mode)
        self._retry_precisions(first)
        self._try_activations()
        self._try_accumulation()
        self._find_largest()
        self._confirm()

    # The stages

    def _find_foothold(self, first_batch: int) -> bool:
        for batch, mode in self._ever_smaller(first_batch):
            twin = self._evidence.probes.get(self._space.setting(batch, mode._replace(precision="bf16")))
            if mode.precision == "fp16" and twin and twin.status == "oom":
                continue
            probe = self._try(batch, mode)
            # What goes wrong in the plainest mode for another reason than its size does so in all.
            is_broken = mode == ("fp32", "keep") and probe.status in ("error", "unsupported", "diverged")
            if probe.fits or is_broken:
                return probe.fits
        return False

    def _ever_smaller(self, first_batch: int) -> Iterator[tuple[int, Mode]]:
        space = self._space
        modes = [Mode(*pair[::-1]) for pair in product(space.activations, space.precisions)]
        # A batch of 1 is the last resort, since BatchNorm may refuse it.
        least = next((batch for batch in space.batches if batch > 1), 1)
        batch = self._at_most(first_batch)
        while batch > least:
            yield batch, modes[0]
            batch = self._at_most(batch / _LEAP)
        for batch in dict.fromkeys([least, space.batches[0]]):
            yield from ((batch, mode) for mode in modes)

    def _retry_precisions(self, first: Setting) -> None:
        """Half precision gains most where the batch is large, so it may have lost only for its casts."""
        for precision in self._space.precisions:
            leader, mode = self._evidence.leader.setting, first.mode._replace(precision=precision)
            near = 0.6 if leader.precision == "fp32" else 0.9
            ours, theirs = (self._speed(first.batch, each) for each in (mode, leader.mode))
            if mode != leader.mode and ours > near * theirs:
                self._challenge(leader.batch, mode)

    def _try_activations(self) -> None:
        evidence = self._evidence
        for activations in self._space.activations:
            leader = evidence.leader.setting
            mode = leader.mode._replace(activations=activations)
            recomputed = evidence.fitting(mode._replace(activations="recompute"))
            if (
                mode == leader.mode
                or (activations == "disk" and self._outruns_disks(evidence.leader))
                or (activations == "both" and recomputed and leader.activations == "keep")
            ):
                continue
            if leader.activations != "keep":
                self._challenge(leader.batch, mode)
            elif self._gain_with_more_memory(leader.mode, leader.batch) > _THRIFT_COST:
                self._challenge(max(2 * leader.batch, self._above(leader.batch)[0]), mode)

    def _try_accumulation(self) -> None:
        """More passes share one update of the weights, which matters only while the batch does."""
        leader = self._evidence.leader.setting
        for accumulation in [] if self._space.effective_batch else self._space.accumulations[:0:-1]:
            samples = leader.batch * accumulation
            is_promising = self._evidence.gain(leader.mode, leader.batch, samples) > _THRIFT_COST
            if is_promising and samples <= self._evidence.leader.train_samples:
                self._probe(leader._replace(accumulation=accumulation))

    def _find_largest(self) -> None:
        evidence, leader = self._evidence, self._evidence.leader.setting
        mode = leader.mode if evidence.reach(leader.mode) >= self._batches[-1] else self._thriftiest()
        while evidence.largest and (above := self._above(top := evidence.largest.setting.batch)):
            if above[0] >= evidence.ceiling(mode):
                return
            batch = self._larger(mode, math.inf) if evidence.fitting(mode) else self._at_most(2 * top)
            if not evidence.fitting(mode) and evidence.failures(mode):
                batch = None
            self._try(max(batch or 0, above[0]), mode)

    def _confirm(self) -> None:
        """The fastest of many short runs was probably lucky, so the next may get a longer run too."""
        evidence = self._evidence
        while fitting := evidence.fitting():
            leader, winner = evidence.leader, evidence.winner
            if winner and (
                leader.speed < _WORTHWHILE * winner.speed
                or sum(probe.is_confirmation for probe in fitting) >= _MOST_CONFIRMED
            ):
                return
            probe = self._run(leader.setting, True)
            if probe.status == "skipped":
                return
            evidence.probes[leader.setting] = probe

    # Within a mode

    def _challenge(self, batch: int, mode: Mode) -> None:
        """One trial, and more only if it wins clearly, or could with the larger batches that fit it."""
        evidence = self._evidence
        leader, ceiling = evidence.leader, evidence.ceiling(mode)
        if self._batches[0] >= ceiling:
            return
        probe = self._try(self._at_most(min(batch, ceiling - 1)), mode)
        if not probe.fits:
            return
        batch = probe.setting.batch
        is_thriftier = probe.memory / batch < 0.85 * leader.memory / leader.setting.batch
        promise = self._gain_with_more_memory(leader.setting.mode, batch) if is_thriftier else 1
        if probe.speed * promise > 1.05 * leader.speed:
            self._climb(mode)

    def _climb(self, mode: Mode) -> None:
        while batch := self._next_batch(mode):
            self._try(batch, mode)

    def _next_batch(self, mode: Mode) -> int | None:
        speeds = {probe.setting.batch: probe.speed for probe in self._evidence.fitting(mode)}
        best = max(speeds, key=speeds.__getitem__)
        below = max((batch for batch in speeds if batch < best), default=None)
        above = min((batch for batch in speeds if batch > best), default=None)
        if above is None:
            larger = self._larger(mode, _LEAP * best)
            if larger and self._evidence.gain(mode, best, larger) > _WORTHWHILE:
                return larger
        elif above > 2 * best and (between := self._between(best, above, mode)):
            return between
        if below is None:
            smaller = self._at_most(best / 2)
            return None if self._space.setting(smaller, mode) in self._evidence.probes else smaller
        # After a steep rise, the peak does not hide in the gap.
        has_gap = best > 2 * below and speeds[below] > 0.7 * speeds[best]
        return self._between(below, best, mode) if has_gap else None

    def _larger(self, mode: Mode, most: float) -> int | None:
        """A batch above all that fitted, and likely to fit too."""
        evidence = self._evidence
        reach, ceiling = evidence.reach(mode), evidence.ceiling(mode)
        untried = [
            batch for batch in self._above(evidence.fitting(mode)[-1].setting.batch) if batch < ceiling
        ]
        if likely := [batch for batch in untried if batch <= min(reach, most)]:
            # Where the estimate has proved wrong, bisect.
            return likely[len(likely) // 2] if reach >= ceiling else likely[-1]
        is_rough = evidence.fixed_memory(mode) is None
        return untried[0] if untried and (is_rough or untried[0] <= 1.1 * reach) else None

    def _between(self, low: int, high: int, mode: Mode) -> int | None:
        inside = (batch for batch in self._batches if low < batch < high)
        middle = min(inside, key=lambda batch: abs(math.log(batch**2 / (low * high))), default=None)
        return None if middle and self._space.setting(middle, mode) in self._evidence.probes else middle

    # Estimates

    def _gain_with_more_memory(self, mode: Mode, batch: int) -> float:
        return self._evidence.gain(mode, batch, self._batches[-1]) if self._above(batch) else 1

    def _outruns_disks(self, probe: Probe) -> bool:
        bytes_per_second = probe.memory / probe.setting.batch * probe.speed
        return probe.setting.activations == "keep" and bytes_per_second > 2 * FASTEST_DISK_BYTES_PER_SECOND

    def _thriftiest(self) -> Mode:
        evidence, leader = self._evidence, self._evidence.leader
        # Half precision halves the activations, but some processors only emulate it.
        halves = (
            p for p in evidence.fitting() if p.setting.precision != "fp32" and 4 * p.speed > leader.speed
        )
        precision = max(halves, key=lambda probe: probe.speed, default=leader).setting.precision
        is_small = leader.room <= _MOST_MEMORY_FOR_DISK and not self._outruns_disks(leader)
        for activations in ("disk" if is_small else "both", "both", "recompute", "disk"):
            mode = Mode(precision, activations)
            is_refused = any(probe.status in ("unsupported", "error") for probe in evidence.failures(mode))
            if activations in self._space.activations and not is_refused:
                return mode
        return Mode(precision, leader.setting.activations)

    # The batches

    @property
    def _batches(self) -> list[int]:
        """A batch cannot be larger than the training set, whose size the first probe tells."""
        samples = max((probe.train_samples for probe in self._evidence.fitting()), default=math.inf)
        return [batch for batch in self._space.batches if batch <= samples] or self._space.batches[:1]

    def _at_most(self, most: float) -> int:
        return max((batch for batch in self._batches if batch <= most), default=self._batches[0])

    def _above(self, least: int) -> list[int]:
        return [batch for batch in self._batches if batch > least]

    def _speed(self, batch: int, mode: Mode) -> float:
        probe = self._evidence.probes.get(self._space.setting(batch, mode))
        return probe.speed if probe else 0

    def _try(self, batch: int, mode: Mode) -> Probe:
        return self._probe(self._space.setting(batch, mode))

    def _probe(self, setting: Setting) -> Probe:
        if setting not in self._evidence.probes:
            self._evidence.probes[setting] = self._run(setting, False)
        return self._evidence.probes[setting]
