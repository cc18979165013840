"""Which device each trial gets while several run at once, and whether it has that to itself."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from runner.spec import Spec

# The CPU, and MPS, which is on the same chip and in the same memory.
_HOST = "host"


@dataclass(eq=False)
class Slot:
    devices: list[str] = field(default_factory=list)
    # The GPUs that were chosen for the trial, as CUDA_VISIBLE_DEVICES names them.
    gpus: list[str] | None = None
    is_shared: bool = False

    @property
    def environment(self) -> dict[str, str]:
        return {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)} if self.gpus else {}


class Slots:
    def __init__(self, gpus: list[str]) -> None:
        self._gpus = gpus
        self._taken: list[Slot] = []
        self._lock = threading.Lock()

    @contextmanager
    def take(self, spec: Spec) -> Iterator[Slot]:
        with self._lock:
            slot = self._choose(spec)
            for other in self._taken:
                if set(other.devices) & set(slot.devices):
                    other.is_shared = slot.is_shared = True
            self._taken.append(slot)
        try:
            yield slot
        finally:
            with self._lock:
                self._taken.remove(slot)

    def _choose(self, spec: Spec) -> Slot:
        kind, _, index = spec.device.partition(":")
        if index:
            return Slot(self._gpus[int(index) : int(index) + 1])
        if kind in ("cpu", "mps") or not self._gpus:
            return Slot([] if kind == "cuda" else [_HOST])
        idlest = sorted(self._gpus, key=lambda gpu: sum(gpu in slot.devices for slot in self._taken))
        return Slot(idlest[: spec.processes], gpus=idlest[: spec.processes])
