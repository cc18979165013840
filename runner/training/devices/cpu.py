"""The CPU."""

import psutil

from runner.training import process
from runner.training.devices.base import Device, Peak
from runner.training.environment import cpu_name


class Cpu(Device):
    kind = "cpu"

    @classmethod
    def why_missing(cls, index: int) -> str | None:
        return None

    def chip(self) -> str:
        return cpu_name()

    def total_memory(self) -> int:
        return psutil.virtual_memory().total

    def synchronize(self) -> None:
        pass

    def has_room_for(self, data_bytes: int) -> bool:
        return True  # It is in memory already.

    def start_peak(self) -> None:
        process.release_free_memory()
        self._stale_peak = None if process.reset_peak_rss() else process.recent_peak_rss()
        self._baseline = self._sampled = process.rss()

    def sample_peak(self) -> None:
        if self._stale_peak is not None:
            self._sampled = max(self._sampled, process.rss())

    def peak(self) -> Peak:
        peak = process.recent_peak_rss()
        if self._stale_peak is None or peak > self._stale_peak:
            return Peak(peak - self._baseline, "the process's peak RSS above its RSS before the model")
        # The system's peak cannot be reset, and dates from loading the data.
        method = "RSS after each forward pass, above the RSS before the model"
        return Peak(self._sampled - self._baseline, method, is_lower_bound=True)
