"""A stand-in for zeus-apple-silicon 1.1.0, which has wheels only for Macs. Its parts draw constant power.

On macOS 27 only the GPU's counter moves, and the others read zero.
"""

import os
import time
from types import SimpleNamespace

# None is a counter that the chip lacks.
WATTS = {"cpu_total_mj": 6, "gpu_mj": 12, "gpu_sram_mj": None, "dram_mj": 2, "ane_mj": 0}


class AppleEnergyMonitor:
    clock = staticmethod(time.monotonic)

    def __init__(self):
        self._begun = {}

    def millijoules(self, counter, seconds):
        """What a counter reads at that time."""
        is_stalled = os.environ.get("MPS_SIM_MACOS") == "27" and counter != "gpu_mj"
        return WATTS[counter] and (0 if is_stalled else int(1000 * WATTS[counter] * seconds))

    def begin_window(self, key, restart=False):
        if key in self._begun and not restart:
            raise RuntimeError("This window is open already.")
        self._begun[key] = self.clock()

    def end_window(self, key):
        if key not in self._begun:
            raise RuntimeError("This window was never opened.")
        times = self._begun.pop(key), self.clock()
        readings = {counter: [self.millijoules(counter, time) for time in times] for counter in WATTS}
        return SimpleNamespace(**{name: None if b is None else b - a for name, (a, b) in readings.items()})
