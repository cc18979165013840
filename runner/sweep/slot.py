"""Assigning devices to trials that run at the same time, and noting which of them share one."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

# The CPU and MPS count as one device, since they share a chip and its memory.
_HOST = "host"


@dataclass(eq=False)
class Slot:
    devices: list[str] = field(default_factory=list)
    # The GPUs that were chosen for the trial, as CUDA_VISIBLE_DEVICES names them.
    gpus: list[str] | None = None
    is_shared: bool = False
    # Trials of one kind can follow each other in a warm process. None is for one that needs its own.
    kind: str | None = None
    # The result of the first trial of the same shape, as JSON.
    twin: str | None = None

    @property
    def environment(self) -> dict[str, str]:
        return {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)} if self.gpus else {}


class Slots:
    def __init__(self, gpus: list[str]) -> None:
        self._gpus = gpus
        self._taken: list[Slot] = []
        self._lock = threading.Lock()

    @contextmanager
    def take(self, device: str, processes: int, preferred: Collection[str] = ()) -> Iterator[Slot]:
        """Among GPUs that are equally busy, those that are `preferred` come first."""
        with self._lock:
            slot = self._choose(device, processes, preferred)
            for other in self._taken:
                if set(other.devices) & set(slot.devices):
                    other.is_shared = slot.is_shared = True
            self._taken.append(slot)
        try:
            yield slot
        finally:
            with self._lock:
                self._taken.remove(slot)

    def _choose(self, device: str, processes: int, preferred: Collection[str]) -> Slot:
        kind, _, index = device.partition(":")
        if index:
            return Slot(self._gpus[int(index) : int(index) + 1])
        if kind in ("cpu", "mps") or not self._gpus:
            return Slot([] if kind == "cuda" else [_HOST])
        gpus = sorted(self._gpus, key=lambda gpu: gpu not in preferred)
        by_load = sorted(gpus, key=lambda gpu: sum(gpu in slot.devices for slot in self._taken))
        return Slot(by_load[:processes], gpus=by_load[:processes])
