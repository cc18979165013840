"""All that differs between MPS, CUDA and CPU, behind `Device`."""

from runner.devices.base import Device
from runner.devices.cpu import Cpu
from runner.devices.cuda import Cuda
from runner.devices.mps import Mps
from runner.errors import UnsupportedError, warn
from runner.spec import Spec

__all__ = ["Device", "select", "why_missing"]

# In the order that `auto` tries them.
KINDS: dict[str, type[Device]] = {"cuda": Cuda, "mps": Mps, "cpu": Cpu}


def why_missing(name: str) -> str | None:
    """Why the device of this name cannot be used here; None if it can."""
    kind, _, index = name.partition(":")
    if kind == "gpu" and _best() == "cpu":
        return Cuda.why_unusable(0) or "This machine has neither CUDA nor MPS."
    return None if kind in ("auto", "gpu") else KINDS[kind].why_missing(int(index or 0))


def select(spec: Spec) -> Device:
    if reason := why_missing(spec.device):
        raise UnsupportedError(reason)
    kind, _, index = spec.device.partition(":")
    if kind == "auto" and (reason := Cuda.why_unusable(0)):
        warn(f"The GPU was not used. {reason}")
    return KINDS[kind if kind in KINDS else _best()](spec, int(index or 0))


def _best() -> str:
    return next(name for name, kind in KINDS.items() if kind.why_missing(0) is None)
