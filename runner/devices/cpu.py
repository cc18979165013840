"""The CPU."""

import platform
import sys

import torch

from runner.common import machine
from runner.devices import process_memory
from runner.devices.base import Device, Peak
from runner.devices.energy import AppleMeter, EnergyMeter, RaplMeter
from runner.devices.environment import cpu_name
from runner.errors import SetUpMemoryError, warn
from runner.records.result import Environment, Status
from runner.spec.device import DeviceSpec


class _OverLimitError(MemoryError):
    pass


def _held() -> int:
    """Where RSS cannot be read, the peak so far is the closest figure, and is never too low."""
    return process_memory.rss() or process_memory.recent_peak_rss()


class Cpu(Device):
    kind = "cpu"

    def __init__(self, spec: DeviceSpec, index: int) -> None:
        super().__init__(spec, index)
        self._has_glibc = platform.libc_ver()[0] == "glibc"
        self.releases_memory = spec.releases_memory if self._has_glibc else None
        if spec.memory_limit_bytes:
            # As on a GPU, the limit is for the data and the training, not for Python and torch themselves.
            process_memory.release_free_memory()
            process_memory.reset_peak_rss()
            self.rss_limit = _held() + spec.memory_limit_bytes
        self._peak_before_loading: int | None = process_memory.recent_peak_rss()

    @classmethod
    def why_missing(cls, index: int) -> str | None:
        return None

    def chip(self) -> str:
        return cpu_name()

    def total_memory(self) -> int:
        return machine.total_memory() or sys.maxsize  # An unknown size limits nothing.

    def describe(self, environment: Environment) -> None:
        super().describe(environment)
        environment.device_memory_bytes = machine.total_memory()

    def diagnose(self, error: BaseException) -> tuple[Status, str] | None:
        return self._passed_limit() if isinstance(error, _OverLimitError) else None

    def synchronize(self) -> None:
        pass

    def fast_defaults(self) -> set[str]:
        defaults = super().fast_defaults() | {"keep_freed_memory", "flush_denormals", "split_by_length"}
        # channels_last was measured to be faster with oneDNN on x86, and nowhere else.
        with_onednn = platform.machine() == "x86_64" and torch.backends.mkldnn.is_available()
        return defaults | {"channels_last"} if with_onednn else defaults

    def refused_speedups(self) -> dict[str, str]:
        refused = super().refused_speedups()
        if not self._has_glibc:
            refused["keep_freed_memory"] = "it needs glibc's allocator"
        elif self.releases_memory:
            refused["keep_freed_memory"] = "freed memory goes back to the system (offload.release_memory)"
        if not torch.set_flush_denormal(False):
            refused["flush_denormals"] = "this processor cannot"
        return refused

    def apply_speedups(self, on: dict[str, bool]) -> None:
        # Adam's averages decay into numbers below 1e-38, on which x86 is many times slower.
        torch.set_flush_denormal(on["flush_denormals"])
        if on["keep_freed_memory"]:
            process_memory.keep_freed_memory()
        elif self.releases_memory:
            process_memory.return_freed_memory()

    def has_room_for(self, data_bytes: int) -> bool:
        return True  # It is in memory already.

    def start_peak(self) -> None:
        # Only the first call checks loading's peak: a resumed trial may pass the limit to load its state.
        before, self._peak_before_loading = self._peak_before_loading, None
        loading = process_memory.recent_peak_rss()
        self._loading_peak = loading if before is not None and loading > before else 0
        process_memory.release_free_memory()
        self._stale_peak = None if process_memory.reset_peak_rss() else process_memory.recent_peak_rss()
        self._baseline = self._sampled = _held()

    def sample_peak(self) -> None:
        if self._stale_peak is not None:
            self._sampled = max(self._sampled, process_memory.rss() or 0)

    def check_limit(self) -> None:
        # The supervisor only samples, so it can miss a brief peak.
        if self.rss_limit and self._loading_peak > self.rss_limit:
            raise SetUpMemoryError
        if self.rss_limit and self._baseline + self.peak().bytes > self.rss_limit:
            raise _OverLimitError

    def energy_meter(self) -> EnergyMeter:
        return AppleMeter(self.chip(), with_gpu=False) if sys.platform == "darwin" else RaplMeter()

    def after_compiling(self) -> None:
        warn("The peak memory includes the compiler's own, which stays in the process.")

    def release(self) -> bool:
        return True

    def peak(self) -> Peak:
        if self.known_peak:
            return self.known_peak
        peak = process_memory.recent_peak_rss()
        if self._stale_peak is None or peak > self._stale_peak:
            method = "the process's peak RSS above its RSS before the model"
            return Peak(peak - self._baseline, method, is_lower_bound=process_memory.rss() is None)
        # The system's peak cannot be reset, and dates from loading the data.
        method = "RSS after each forward pass, above the RSS before the model"
        return Peak(self._sampled - self._baseline, method, is_lower_bound=True)
