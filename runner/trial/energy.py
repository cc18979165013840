"""Adding up the energy of the timed steps, and telling a counter that has stalled from one that counts."""

from collections.abc import Callable
from dataclasses import dataclass, field

from runner.common import suspension
from runner.common.text import first_line
from runner.devices.energy import EnergyMeter, Joules
from runner.errors import warn
from runner.records.result import Result
from runner.spec.objective import MIN_ENERGY_SECONDS

# Counters move in steps, which on some Macs are two seconds apart. A longer pause than this share of the
# timed seconds could put the sum off by as much, so it counts as a stall.
_MAX_STILL_SHARE = 0.1


@dataclass
class PartEnergy:
    joules: float = 0.0
    seconds: float = 0.0
    # The time since the counter last moved, and the longest such time.
    still: float = 0.0
    longest_still: float = 0.0

    def add(self, joules: float | None, seconds: float) -> None:
        if joules is not None and joules >= 0:
            self.joules += joules
            self.seconds += seconds
        self.still = 0.0 if joules and joules > 0 else self.still + seconds
        self.longest_still = max(self.longest_still, self.still)

    @property
    def watts(self) -> float | None:
        is_sound = self.seconds > 0 and self.longest_still <= _MAX_STILL_SHARE * self.seconds
        return self.joules / self.seconds if is_sound else None


@dataclass
class Energy:
    meter: str | None = None
    seconds: float = 0.0
    parts: dict[str, PartEnergy] = field(default_factory=dict)

    def report(self, result: Result) -> None:
        """The result must have its speed already."""
        speed = result.metrics.samples_per_second
        if self.seconds < MIN_ENERGY_SECONDS or not speed:
            return
        known = {name: watts for name, part in self.parts.items() if (watts := part.watts)}
        result.energy_lacks = [name for name in self.parts if name not in known]
        result.energy_method = f"{self.meter}: {' + '.join(known)}" if known else None
        if known:
            result.metrics.mean_watts = sum(known.values())
            result.metrics.joules_per_sample = sum(known.values()) / speed


class EnergyGauge:
    def __init__(
        self, energy: Energy, meter: EnergyMeter, clock: Callable[[], float] = suspension.clock
    ) -> None:
        if energy.meter != meter.name:  # The trial is new, or was resumed on another kind of machine.
            energy.meter, energy.seconds, energy.parts = meter.name, 0.0, {}
        self._energy, self._meter, self._clock = energy, meter, clock
        self._started = 0.0
        self._has_failed = False

    def start(self) -> None:
        self._read(self._meter.begin)
        self._started = self._clock()

    def stop(self, counts: bool) -> None:
        used = self._read(self._meter.end) or dict.fromkeys(self._energy.parts)
        seconds = self._clock() - self._started
        if counts:
            self._energy.seconds += seconds
            for name, joules in used.items():
                self._energy.parts.setdefault(name, PartEnergy()).add(joules, seconds)

    def settle(self) -> None:
        pass

    def _read(self, reading: Callable[[], Joules | None]) -> Joules | None:
        """A failed reading must not end the trial. It warns once, and is None from then on."""
        try:
            return None if self._has_failed else reading()
        except Exception as error:
            self._has_failed = True
            warn(f"The energy use could not be read: {first_line(error).rstrip('.')}.")
            return None
