"""What a trial in a warm process takes from the first trial of its shape, which differed only in values."""

from dataclasses import dataclass

from runner.data.loaded import Data
from runner.devices.base import Peak
from runner.records.result import Result
from runner.spec import Spec
from runner.spec.objective import MIN_ENERGY_SECONDS

# A trial is not expected to be this many times slower than its twin.
_MAX_SLOWDOWN = 10


@dataclass(frozen=True)
class Twin:
    result: Result | None

    def peak(self) -> Peak | None:
        """For a device on which only a fresh process can measure it."""
        if self.result is None or self.result.metrics.peak_memory_bytes is None:
            return None
        method = f"{self.result.memory_method}, in the first trial of the same shape"
        return Peak(self.result.metrics.peak_memory_bytes, method, self.result.memory_is_lower_bound)

    def flops_per_sample(self, data: Data) -> float | None:
        return self.result.metrics.flops_per_sample if self.result and data.train.has_fixed_shapes else None

    def may_show_energy(self, spec: Spec) -> bool:
        """False for a trial far too short for that, whose steps take less than reading a GPU's counter."""
        if self.result is None or spec.patience:
            return True
        return _MAX_SLOWDOWN * (self.result.metrics.timed_seconds or 0) >= MIN_ENERGY_SECONDS


NO_TWIN = Twin(None)
