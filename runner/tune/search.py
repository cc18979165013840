"""Choosing the next setting to run, so that few trials find what a whole grid would.

A mode is a precision and a way to hold activations. Within a mode, memory grows with the batch, and speed
rises to one peak. So the search climbs the batches of the best mode, and gives another mode a trial only
where that could win. A probe's merit is its speed, unless the objective is energy or power.
"""

import math
from collections.abc import Callable, Iterator
from itertools import product

from runner.records.tuning import Mode, Setting, Space
from runner.spec.advice import FASTEST_DISK_BYTES_PER_SECOND, FASTEST_PCIE_BYTES_PER_SECOND
from runner.tune.evidence import Evidence, Probe
from runner.tune.forecast import Forecast

# Runs a setting, briefly or as a confirmation.
Run = Callable[[Setting, bool], Probe]

_FIRST_BATCH, _BATCH_STRIDE = 64, 4
# Two short runs whose merits have at least this ratio may differ only by noise.
_WITHIN_NOISE = 0.9
# A smaller gain is not worth a trial.
_MIN_GAIN = 1.02
# Accumulating changes what is learned, so it must promise more.
_MIN_ACCUMULATION_GAIN = 1.05
# A precision that is this many times slower is emulated, and not worth the room that it saves.
_EMULATED_SLOWDOWN = 4
# Offloading moves up to ten times the memory that it fills. Above this, that is too much for a probe.
_MAX_MEMORY_FOR_OFFLOAD = 1e9
# A step that makes more bytes of activations a second than this would mostly wait for them to be moved.
_MAX_OFFLOAD_RATES = {"disk": 2 * FASTEST_DISK_BYTES_PER_SECOND, "host": FASTEST_PCIE_BYTES_PER_SECOND}
_MAX_CONFIRMED = 3


def _may_rise(merits: dict[int, float]) -> bool:
    """Short runs are noisy, so only a clear fall or a long plateau says that a larger batch is no faster."""
    top = max(merits)
    is_flat = any(8 * batch <= top and _MIN_GAIN * merit > merits[top] for batch, merit in merits.items())
    return merits[top] > _WITHIN_NOISE * max(merits.values()) and not is_flat


class Search:
    def __init__(self, space: Space, evidence: Evidence, run: Run) -> None:
        self._space, self._evidence, self._run = space, evidence, run
        self._forecast = Forecast(evidence)

    def run(self) -> None:
        if not self._find_first_fit():
            return
        first = self._evidence.leader.setting
        for precision in self._space.precisions:
            self._try(first.batch, first.mode._replace(precision=precision))
        self._climb(self._evidence.leader.setting.mode)
        self._retry_half_precision(first)
        while challenger := self._challenger():
            self._try(*challenger)
        self._try_accumulation()
        self._find_largest()
        self._confirm()

    # Stages

    def _find_first_fit(self) -> bool:
        for batch, mode in self._shrinking_settings():
            # fp16 needs as much memory as bf16.
            twin = self._evidence.probes.get(self._space.setting(batch, mode._replace(precision="bf16")))
            if mode.precision == "fp16" and twin and twin.status == "oom":
                continue
            probe = self._try(batch, mode)
            # If the plainest mode fails for any reason but memory, every other mode will fail too.
            is_plainest = mode == self._modes[0] and (
                mode.precision == "fp32" or len(self._space.precisions) == 1
            )
            is_broken = is_plainest and probe.status in ("error", "unsupported", "diverged", "unmeasured")
            if probe.fits or is_broken:
                return probe.fits
        return False

    def _shrinking_settings(self) -> Iterator[tuple[int, Mode]]:
        space, modes = self._space, self._modes
        # A batch of 1 is the last resort, since BatchNorm may refuse it.
        smallest = next((batch for batch in space.batches if batch > 1), 1)
        batch = self._at_most(_FIRST_BATCH)
        while batch > smallest:
            yield batch, modes[0]
            batch = self._at_most(batch / _BATCH_STRIDE)
        for batch in dict.fromkeys([smallest, space.batches[0]]):
            yield from ((batch, mode) for mode in modes)

    def _retry_half_precision(self, first: Setting) -> None:
        """Half precision gains most at large batches. At a small one, its casts may have made it lose."""
        for precision in self._space.precisions:
            leader, mode = self._evidence.leader.setting, first.mode._replace(precision=precision)
            near = 0.7 if leader.precision == "fp32" else _WITHIN_NOISE
            ours, theirs = (self._merit(first.batch, each) for each in (mode, leader.mode))
            if precision != "fp32" and leader.batch >= _BATCH_STRIDE * first.batch and ours > near * theirs:
                self._try(leader.batch, mode)

    def _challenger(self) -> tuple[int, Mode] | None:
        """The most promising batch of any mode, if it could beat the leader."""
        leader = self._evidence.leader
        forecasts = {
            (batch, mode): self._forecast.merit(mode, batch)
            for mode in self._modes
            if self._is_viable(mode) and (batch := self._larger(mode, _BATCH_STRIDE * leader.setting.batch))
        }
        best = max(forecasts, key=forecasts.__getitem__, default=None)
        return best if best and forecasts[best] > _MIN_GAIN * leader.merit else None

    def _try_accumulation(self) -> None:
        """Accumulation spreads the optimizer's cost, so it helps only where a larger batch would."""
        leader = self._evidence.leader
        for accumulation in [] if self._space.effective_batch else self._space.accumulations[:0:-1]:
            batch = leader.setting.batch
            gain = self._forecast.gain(leader.setting.mode, batch, batch * accumulation)
            if gain > _MIN_ACCUMULATION_GAIN and batch * accumulation <= leader.train_samples:
                self._probe(leader.setting._replace(accumulation=accumulation))

    def _find_largest(self) -> None:
        evidence = self._evidence
        while evidence.largest and (above := self._above(top := evidence.largest.setting.batch)):
            mode = self._leanest_mode()
            if above[0] >= evidence.ceiling(mode):
                return
            # The next batch is tried even if it is expected to fail, since that failure is the proof.
            self._try(max(self._larger(mode, 4 * _BATCH_STRIDE * top) or 0, above[0]), mode)

    def _confirm(self) -> None:
        """Run the leader for longer. The more that changes its merit, the more runners-up are run too."""
        evidence, noise = self._evidence, 0.0
        for probe in sorted(evidence.fitting(), key=lambda probe: -probe.merit):
            confirmed = [each.merit for each in evidence.fitting() if each.is_confirmation]
            could_win = probe.merit * (1 + noise) >= _MIN_GAIN * max(confirmed, default=0)
            if len(confirmed) >= _MAX_CONFIRMED or not could_win:
                return
            longer = self._run(probe.setting, True)
            if longer.status != "skipped":
                evidence.probes[probe.setting] = longer
            if longer.fits:
                noise = max(noise, abs(longer.merit / probe.merit - 1))

    # Within a mode

    def _climb(self, mode: Mode) -> None:
        while batch := self._next_batch(mode):
            self._try(batch, mode)

    def _next_batch(self, mode: Mode) -> int | None:
        merits = {probe.setting.batch: probe.merit for probe in self._evidence.fitting(mode)}
        best = max(merits, key=merits.__getitem__)
        below = max((batch for batch in merits if batch < best), default=None)
        above = min((batch for batch in merits if batch > best), default=None)
        if _may_rise(merits) and (larger := self._larger(mode, _BATCH_STRIDE * max(merits))):
            return larger
        if above and above > 2 * best and (between := self._between(best, above, mode)):
            return between
        if below is None:
            smaller = self._at_most(best / 2)
            return None if self._space.setting(smaller, mode) in self._evidence.probes else smaller
        # After a steep rise, the peak does not hide in the gap.
        has_gap = best > 2 * below and merits[below] > 0.7 * merits[best]
        return self._between(below, best, mode) if has_gap else None

    def _larger(self, mode: Mode, limit: float) -> int | None:
        """A batch above all that fitted in this mode, and likely to fit too."""
        fitting, ceiling = self._evidence.fitting(mode), self._evidence.ceiling(mode)
        max_batch, top = self._forecast.max_batch(mode), fitting[-1].setting.batch if fitting else 0
        untried = [batch for batch in self._above(top) if batch < ceiling]
        if max_batch >= ceiling:  # The forecast has proved wrong.
            max_batch = math.sqrt(top * ceiling) if top else ceiling / 2
        if likely := [batch for batch in untried if batch <= min(max_batch, limit)]:
            return likely[-1]
        return untried[0] if untried and (self._forecast.is_rough or untried[0] <= 1.05 * max_batch) else None

    def _between(self, low: int, high: int, mode: Mode) -> int | None:
        inside = (batch for batch in self._batches if low < batch < high)
        middle = min(inside, key=lambda batch: abs(math.log(batch**2 / (low * high))), default=None)
        return None if middle and self._space.setting(middle, mode) in self._evidence.probes else middle

    # Modes

    @property
    def _modes(self) -> list[Mode]:
        return [Mode(*pair[::-1]) for pair in product(self._space.activations, self._space.precisions)]

    def _is_viable(self, mode: Mode) -> bool:
        """False if its precision or `activations` only ever failed, not for memory, or cannot keep up."""
        probes = self._evidence.probes.values()
        for axis in (0, 1):
            statuses = {probe.status for probe in probes if probe.setting.mode[axis] == mode[axis]}
            if statuses - {"skipped"} and not statuses & {"ok", "oom"}:
                return False
        kept = (probe for probe in self._evidence.fitting() if probe.setting.activations == "keep")
        fastest = max(kept, key=lambda probe: probe.merit, default=None)
        rate = fastest.speed * fastest.memory / fastest.setting.batch if fastest else 0
        return rate < _MAX_OFFLOAD_RATES.get(mode.activations, math.inf)

    def _leanest_mode(self) -> Mode:
        """The leader's mode if every batch fits in it. Otherwise the smallest that is not far slower."""
        leader, forecast = self._evidence.leader, self._forecast
        leading = leader.setting.mode
        if min(forecast.max_batch(leading), self._evidence.ceiling(leading) - 1) >= self._batches[-1]:
            return leading
        merits = {
            mode: forecast.merit(mode, leader.setting.batch) for mode in self._modes if self._is_viable(mode)
        }
        usable = [mode for mode, merit in merits.items() if _EMULATED_SLOWDOWN * merit > leader.merit] or [
            leading
        ]
        # fp16 takes the same room as bf16, so the faster of the two stands for both.
        half = max(
            (mode for mode in usable if mode.precision != "fp32"), key=merits.__getitem__, default=leading
        )
        first = ("disk", "host") if leader.room <= _MAX_MEMORY_FOR_OFFLOAD else ()
        order = (*first, "both", "recompute", "disk", "host", "keep")
        return next((mode for way in order if (mode := Mode(half.precision, way)) in merits), leading)

    # Batch sizes

    @property
    def _batches(self) -> list[int]:
        """A batch cannot be larger than the training set, whose size the first probe tells."""
        samples = max((probe.train_samples for probe in self._evidence.fitting()), default=math.inf)
        return [batch for batch in self._space.batches if batch <= samples] or self._space.batches[:1]

    def _at_most(self, limit: float) -> int:
        return max((batch for batch in self._batches if batch <= limit), default=self._batches[0])

    def _above(self, limit: int) -> list[int]:
        return [batch for batch in self._batches if batch > limit]

    def _merit(self, batch: int, mode: Mode) -> float:
        probe = self._evidence.probes.get(self._space.setting(batch, mode))
        return probe.merit if probe else 0

    def _try(self, batch: int, mode: Mode) -> Probe:
        return self._probe(self._space.setting(batch, mode))

    def _probe(self, setting: Setting) -> Probe:
        if setting not in self._evidence.probes:
            self._evidence.probes[setting] = self._run(setting, False)
        return self._evidence.probes[setting]
