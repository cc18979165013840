"""All that differs between MPS, CUDA and CPU, behind `Device`."""

from runner.spec import Spec
from runner.training.devices.base import Device
from runner.training.devices.cpu import Cpu
from runner.training.devices.cuda import Cuda
from runner.training.devices.mps import Mps

__all__ = ["Device", "select", "why_missing"]

# In the order that `auto` tries them.
KINDS: dict[str, type[Device]] = {"cuda": Cuda, "mps": Mps, "cpu": Cpu}


def why_missing(name: str) -> str | None:
    """Why the device of this name cannot be used here; None if it can."""
    kind, _, index = name.partition(":")
    return None if kind == "auto" else KINDS[kind].why_missing(int(index or 0))


def select(spec: Spec) -> Device:
    kind, _, index = spec.device.partition(":")
    if kind == "auto":
        kind = next(name for name in KINDS if why_missing(name) is None)
    return KINDS[kind](spec, int(index or 0))
