"""Profiles a range of steps, either as a hook in runner's trial or in the loop of the bare step."""

import json
import time
from pathlib import Path

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.tables import WHOLE_STEP


class Recorder:
    """Writes the microseconds per step of each kernel (on the CPU, each operator) and their total."""

    def __init__(self, device: str, file: str, skip: int, steps: int) -> None:
        self._device, self._file, self._skip, self._steps = device, Path(file), skip, steps
        self._done = 0
        activity = ProfilerActivity.CUDA if device == "cuda" else ProfilerActivity.CPU
        self._profiler = profile(activities=[activity], acc_events=True)

    def step(self, _trial: object = None) -> None:
        self._done += 1
        if self._done == 1:
            # This is slow, so do it in warm-up. Later, runner would see a slow step and synchronise more.
            self._profiler.prepare_trace()
        if self._done == self._skip:
            self._now()  # Synchronise, or kernels of the skipped steps would be counted.
            self._profiler.start_trace()
            self._started = self._now()
        elif self._done == self._skip + self._steps:
            whole = 1e6 * (self._now() - self._started)
            self._profiler.stop_trace()
            totals = self._totals() | {WHOLE_STEP: whole}
            self._file.write_text(json.dumps({name: total / self._steps for name, total in totals.items()}))

    def _totals(self) -> dict[str, float]:
        rows = self._profiler.key_averages()
        if self._device == "cuda":
            return {row.key: row.self_device_time_total for row in rows if row.device_type == DeviceType.CUDA}
        return {row.key: row.self_cpu_time_total for row in rows}

    def _now(self) -> float:
        getattr(torch, self._device).synchronize()
        return time.perf_counter()
