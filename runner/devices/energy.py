"""The energy counters of Apple's chips and of Linux's processors. NVIDIA's are in nvml.py."""

import importlib.metadata
from pathlib import Path
from typing import Protocol

from runner.common import machine
from runner.common.text import first_line
from runner.errors import UnsupportedError

_POWERCAP = Path("/sys/class/powercap")
_LABEL = "timed steps"

# What each part, such as "CPU", has used. It is None for a part whose counter is missing.
Joules = dict[str, float | None]


class EnergyMeter(Protocol):
    """Constructing one raises `UnsupportedError` where the machine has no such counters."""

    name: str

    def begin(self) -> None: ...

    def end(self) -> Joules: ...


class AppleMeter:
    """An idle part reads zero, as a stalled one does. So only those that the trial uses are read."""

    name = "IOReport"

    def __init__(self, chip: str, with_gpu: bool) -> None:
        try:
            from zeus_apple_silicon import AppleEnergyMonitor

            self._monitor = AppleEnergyMonitor()
        except ImportError:
            raise UnsupportedError(
                "A Mac's energy counters need Apple silicon, Python 3.13 or earlier, and a package: "
                "pip install zeus-apple-silicon"
            ) from None
        except RuntimeError as error:
            raise UnsupportedError(
                f"macOS offers no energy counters here, as in a virtual machine: {first_line(error)}"
            ) from None
        self._with_gpu = with_gpu
        # This release reports the CPU of only one of an Ultra's two dies.
        self._misses_a_die = "Ultra" in chip and importlib.metadata.version("zeus-apple-silicon") == "1.1.0"

    def begin(self) -> None:
        self._monitor.begin_window(_LABEL)

    def end(self) -> Joules:
        used = self._monitor.end_window(_LABEL)
        # Some chips count the GPU's own memory apart. That must not hide a stall of its main counter.
        gpu = used.gpu_mj and used.gpu_mj + (used.gpu_sram_mj or 0)
        parts = {
            "CPU": None if self._misses_a_die else used.cpu_total_mj,
            **({"GPU": gpu} if self._with_gpu else {}),
            "memory": used.dram_mj,
        }
        return {part: None if mj is None else mj / 1000 for part, mj in parts.items()}


class RaplMeter:
    """Every socket's package and DRAM. The other zones lie inside a package or, like psys, around it."""

    name = "RAPL"

    def __init__(self) -> None:
        zones = {zone: _zone_name(zone) or "" for zone in _POWERCAP.glob("intel-rapl:*")}
        self._parts = {
            part: [zone for zone, name in zones.items() if name.startswith(prefix)]
            for part, prefix in (("CPU", "package"), ("memory", "dram"))
        }
        if not self._parts["CPU"]:
            raise UnsupportedError("Linux shows no RAPL counters here, as in most containers and VMs.")
        self.begin()
        if None in (self._before[zone] for zone in self._parts["CPU"]):
            raise UnsupportedError(
                f"Only root may read the RAPL counters. To allow it: sudo chmod a+r {_POWERCAP}/*/energy_uj"
            )

    def begin(self) -> None:
        self._before = {zone: _number(zone / "energy_uj") for zones in self._parts.values() for zone in zones}

    def end(self) -> Joules:
        used = {part: [self._used_by(zone) for zone in zones] for part, zones in self._parts.items()}
        # One socket's counter that moves must not hide another's that stands still.
        return {
            part: sum(filter(None, each)) / 1e6 * all(each) if each and None not in each else None
            for part, each in used.items()
        }

    def _used_by(self, zone: Path) -> int | None:
        before, now = self._before[zone], _number(zone / "energy_uj")
        if before is None or now is None:
            return None
        if now >= before:
            return now - before
        # The counter wraps round every few minutes under load.
        limit = _number(zone / "max_energy_range_uj")
        return now + limit - before if limit else None


@machine.reading
def _zone_name(zone: Path) -> str:
    return (zone / "name").read_text()


@machine.reading
def _number(file: Path) -> int:
    return int(file.read_text())
