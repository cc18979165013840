"""All that differs between MPS, CUDA and CPU, behind `Device`."""

import importlib

from runner.devices.base import Device
from runner.devices.cpu import Cpu
from runner.devices.cuda import Cuda
from runner.devices.mps import Mps
from runner.errors import UnsupportedError, warn
from runner.spec.device import DeviceSpec

__all__ = ["Device", "select", "why_missing"]

# In the order that `auto` tries them.
KINDS: dict[str, type[Device]] = {"cuda": Cuda, "mps": Mps, "cpu": Cpu}


def why_missing(name: str) -> str | None:
    """Why the device of this name cannot be used here; None if it can."""
    kind, _, index = name.partition(":")
    if kind == "gpu" and _best() == "cpu":
        return Cuda.why_unusable(0) or "This machine has neither CUDA nor MPS."
    if kind in ("auto", "gpu"):
        return None
    found = _class_of(kind)
    return found.why_missing(int(index or 0)) if found else f"There is no device called {kind}."


def select(spec: DeviceSpec) -> Device:
    if reason := why_missing(spec.device):
        raise UnsupportedError(reason)
    kind, _, index = spec.device.partition(":")
    if kind == "auto" and (reason := Cuda.why_unusable(0)):
        warn(f"The GPU was not used. {reason}")
    found = _class_of(_best() if kind in ("auto", "gpu") else kind)
    assert found
    if spec.precision == "auto":
        spec = spec.model_copy(update={"precision": "bf16" if found.has_bf16(int(index or 0)) else "fp32"})
    return found(spec, int(index or 0))


def _class_of(kind: str) -> type[Device] | None:
    """A device that `auto` does not try is found by the name of its module."""
    if kind in KINDS:
        return KINDS[kind]
    members = vars(importlib.import_module(f"{__name__}.{kind}")).values()
    return next((each for each in members if getattr(each, "kind", None) == kind), None)


def _best() -> str:
    return next(name for name, kind in KINDS.items() if kind.why_missing(0) is None)
