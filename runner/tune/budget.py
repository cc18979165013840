"""How long each of `tune`'s trials may take."""

import time
from collections.abc import Callable
from typing import NamedTuple

from runner.records.tuning import Setting
from runner.spec.objective import MIN_ENERGY_SECONDS
from runner.tune.evidence import Evidence

_PROBE_SHARE, _SHORTEST_PROBE_SECONDS, _LONGEST_PROBE_SECONDS = 1 / 90, 0.25, 4
_ENERGY_PROBE_SECONDS = 1.25 * MIN_ENERGY_SECONDS
# A confirmation is timed for this many times as long as a probe.
_CONFIRMATION_FACTOR = 4
# A trial that takes this much longer than expected cannot win, as when a processor emulates fp16.
_TIMEOUT_FACTOR, _GRACE_SECONDS = 2, 5


class Allowance(NamedTuple):
    timed_seconds: float
    timeout: float


class Budget:
    def __init__(
        self,
        seconds: float,
        started: float,
        evidence: Evidence,
        clock: Callable[[], float] = time.monotonic,
        for_energy: bool = False,
    ) -> None:
        """`started` is when the command began. A long download uses at most a quarter of the budget."""
        self._seconds, self._evidence, self._clock = seconds, evidence, clock
        self._deadline = max(started + seconds, clock() + 0.75 * seconds)
        self._length = min(max(_PROBE_SHARE * seconds, _SHORTEST_PROBE_SECONDS), _LONGEST_PROBE_SECONDS)
        if for_energy:
            self._length = _ENERGY_PROBE_SECONDS

    def allow(self, setting: Setting, is_confirmation: bool, compiles: bool = False) -> Allowance | None:
        """None if there is no time for it. Enough is always kept to confirm the leader."""
        evidence, left = self._evidence, self._deadline - self._clock()
        if not evidence.fitting():
            # Half of the time is kept for a smaller batch, in case this one is too slow.
            return Allowance(self._length, left / 2) if left > 4 * self._length else None
        expected = self._expected(setting, is_confirmation)
        timeout = _TIMEOUT_FACTOR * expected + _GRACE_SECONDS
        if is_confirmation:
            is_due = expected <= left or (evidence.winner is None and left > -expected)
            # Nothing can be recommended unconfirmed, so a late confirmation is shortened or runs over.
            length = self._confirmation_length(setting) - max(0, expected - left)
            return Allowance(max(length, 2 * self._length), max(left, timeout)) if is_due else None
        spare = min(left - self._expected(evidence.leader.setting, True), self._seconds / 3)
        if expected > spare:
            return None
        return Allowance(self._length, spare if compiles else min(spare, timeout))

    def _confirmation_length(self, setting: Setting) -> float:
        step = self._evidence.step_seconds(setting)
        return max(_CONFIRMATION_FACTOR * self._length, min(10 * step, self._seconds / 10), 2 * step)

    def _expected(self, setting: Setting, is_confirmation: bool) -> float:
        step = self._evidence.step_seconds(setting)
        timed = 1.5 * self._confirmation_length(setting) if is_confirmation else max(self._length, step)
        # Two steps are untimed: one warms up, and in one the trial notices that its time is over.
        return self._evidence.leader.overhead_seconds + timed + 2 * step
