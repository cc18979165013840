"""Who else computes on a Mac's GPU. Its driver adds up each process's time, which anyone may read."""

import re
import subprocess
import time
from collections import Counter
from collections.abc import Collection


class MetalClients:
    def __init__(self) -> None:
        self._last: tuple[float, Counter[int]] | None = None

    def share_of_others(self, own: Collection[int]) -> float | None:
        """Since the last call. None at the first, and where the driver keeps no such times."""
        last, self._last = self._last, None
        used, now = _nanoseconds_by_process(), time.monotonic()
        self._last = (now, used) if used else None
        if not (last and used):
            return None
        then, before = last
        return sum(more for pid, more in (used - before).items() if pid not in own) / 1e9 / (now - then)


def _nanoseconds_by_process() -> Counter[int]:
    command = ["ioreg", "-r", "-l", "-w0", "-c", "AGXDeviceUserClient"]
    listing = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=2).stdout
    used = Counter[int]()
    for client in listing.split("+-o "):
        if creator := re.search(r'"IOUserClientCreator" = "pid (\d+)', client):
            used[int(creator[1])] += sum(map(int, re.findall(r'"accumulatedGPUTime"=(\d+)', client)))
    return +used
