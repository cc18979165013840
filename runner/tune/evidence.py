"""The results of `tune`'s short trials, called probes, and what follows from them."""

import math
from dataclasses import dataclass

from runner.records.tuning import Mode, Setting


@dataclass(frozen=True)
class Probe:
    setting: Setting
    # A trial's status, `skipped` where there was no time to run it, or `unmeasured` if it lacks its cost.
    status: str
    number: int | None = None
    is_confirmation: bool = False
    # The fields below are known only if the setting fits.
    speed: float = 0
    memory: float = 0
    # The most that `memory` could have been. The data and the libraries count against the limit too.
    room: float = 0
    train_samples: int = 0
    # The time that it took besides its timed steps.
    overhead_seconds: float = 0
    # Joules per sample or watts, if that is the objective.
    cost: float | None = None
    # Whether other programs slowed it down.
    is_busy: bool = False

    @property
    def merit(self) -> float:
        """What the search raises. Like time, energy has a part for each pass and a part for each sample."""
        return 1 / self.cost if self.cost else self.speed

    @property
    def fits(self) -> bool:
        return self.status == "ok"


class Evidence:
    def __init__(self) -> None:
        # A confirmation takes the place of its probe.
        self.probes: dict[Setting, Probe] = {}

    def fitting(self, mode: Mode | None = None) -> list[Probe]:
        """The probes that fitted, by batch. Given a mode, each batch's probe with the least accumulation."""
        found = sorted((probe for probe in self.probes.values() if probe.fits), key=lambda p: p.setting)
        if mode is None:
            return found
        by_batch = {probe.setting.batch: probe for probe in reversed(found) if probe.setting.mode == mode}
        return list(by_batch.values())[::-1]

    def failures(self, mode: Mode) -> list[Probe]:
        return [probe for probe in self.probes.values() if probe.setting.mode == mode and not probe.fits]

    @property
    def leader(self) -> Probe:
        return max(self.fitting(), key=lambda probe: probe.merit)

    @property
    def winner(self) -> Probe | None:
        confirmed = (probe for probe in self.fitting() if probe.is_confirmation)
        return max(confirmed, key=lambda probe: probe.merit, default=None)

    @property
    def largest(self) -> Probe | None:
        return max(self.fitting(), key=lambda probe: (probe.setting.batch, probe.speed), default=None)

    def too_large(self, batches: list[int]) -> Probe | None:
        """The probe that shows the next larger batch not to fit. None if time ran out before that."""
        top = self.largest.setting.batch if self.largest else math.inf
        following = next((batch for batch in batches if batch > top), None)
        tried = [probe for probe in self.probes.values() if probe.setting.batch == following]
        return tried[-1] if tried and all(probe.status == "oom" for probe in tried) else None

    def front(self) -> list[Probe]:
        """The Pareto front of speed and memory, smallest first."""
        front: list[Probe] = []
        for probe in sorted(self.fitting(), key=lambda probe: (probe.memory, -probe.speed)):
            if not front or probe.speed > front[-1].speed:
                front.append(probe)
        return front

    def ceiling(self, mode: Mode) -> float:
        """The smallest batch that failed and is larger than all that fitted."""
        top = max((probe.setting.batch for probe in self.fitting(mode)), default=0)
        failed = (probe.setting.batch for probe in self.failures(mode))
        return min((batch for batch in failed if batch > top), default=math.inf)

    def step_seconds(self, setting: Setting) -> float:
        """An estimate, from the nearest batch of its mode or else from the leader."""
        nearest = min(
            self.fitting(setting.mode) or [self.leader],
            key=lambda probe: abs(math.log(probe.setting.batch / setting.batch)),
        )
        samples = min(setting.batch * setting.accumulation, nearest.train_samples)
        # A smaller batch takes longer per sample, though rarely in full proportion.
        return samples * math.sqrt(max(1, nearest.setting.batch / setting.batch)) / nearest.speed
