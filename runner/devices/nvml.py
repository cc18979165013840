"""What NVIDIA's management library says of a GPU: its energy, and who else computes on it."""

import time
from collections import defaultdict
from collections.abc import Collection
from statistics import fmean

from runner.common.text import first_line
from runner.devices.energy import Joules
from runner.errors import UnsupportedError


class Card:
    name = "NVML"

    def __init__(self, uuid: object) -> None:
        try:
            import pynvml

            pynvml.nvmlInit()
            # NVML numbers the cards without regard to CUDA_VISIBLE_DEVICES, so the UUID identifies this one.
            self._nvml, self._handle = pynvml, pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        except Exception as error:
            raise UnsupportedError(f"NVML could not be used: {first_line(error)}") from None
        self._millijoules = 0
        self._asked_at = time.time()

    def begin(self) -> None:
        self._millijoules = self._nvml.nvmlDeviceGetTotalEnergyConsumption(self._handle)

    def end(self) -> Joules:
        return {
            "GPU": (self._nvml.nvmlDeviceGetTotalEnergyConsumption(self._handle) - self._millijoules) / 1000
        }

    def share_of_others(self, own: Collection[int]) -> float:
        """Since the last call. It raises if the driver has no sample from that time."""
        since, self._asked_at = self._asked_at, time.time()
        samples: dict[int, list[float]] = defaultdict(list)
        for sample in self._nvml.nvmlDeviceGetProcessUtilization(self._handle, int(since * 1e6)):
            samples[sample.pid].append(sample.smUtil / 100)
        others = sorted(fmean(shares) for pid, shares in samples.items() if pid not in own)
        # In a container NVML gives the host's process ids, so the busiest process is taken for the trial.
        return sum(others[:-1] if samples.keys().isdisjoint(own) else others)
