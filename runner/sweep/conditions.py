"""Watches for what distorts a trial's figures: swapping, heat, battery power, sleep and other sweeps."""

import os
import re
import shutil
import subprocess
import tempfile
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from runner.common import machine
from runner.common.locks import HeldError, holding, is_held
from runner.common.text import format_bytes
from runner.sweep.slot import Slot

T = TypeVar("T")

_PROBE_EVERY_SECONDS = 30
_SLEEP_SECONDS = 5
# A trial on a GPU keeps two cores busy: one for each pass.
_CORES_WITH_ONE_FREE = 4
_NOTABLE_SWAP_BYTES = 100e6
_ON_BATTERY = "The machine ran on battery, which can slow it. Plug it in to compare speeds."
_SHARED = "Its timings shared the machine with another sweep. Run one at a time to compare speeds."
_SHARED_DEVICE = (
    "It shared its device with another trial, which slows both. Lower parallel to compare speeds."
)

# Each of macOS's commands, a pattern for a bad sign in its output, and the warning for it.
_PROBES = (
    (
        ("notifyutil", "-g", "com.apple.system.thermalpressurelevel"),
        r"thermalpressurelevel [1-9]",
        "The Mac was under thermal pressure, so it may have been throttled. Let it cool and run again.",
    ),
    (
        ("pmset", "-g", "therm"),
        r"CPU_Speed_Limit\s*=\s*\d{1,2}\b",
        "macOS throttled the CPU to keep it cool. Let it cool and run again.",
    ),
    (("pmset", "-g", "batt"), r"drawing from 'Battery Power'", _ON_BATTERY),
    (
        ("pmset", "-g"),
        r"\b(low)?powermode\s+1\b",
        "Low Power Mode was on, which slows the Mac. Turn it off in System Settings, under Battery.",
    ),
)


class Conditions:
    """Sampled by the parent while a trial runs."""

    def __init__(self, sweep: Path, slot: Slot | None = None) -> None:
        self.slot = slot or Slot()
        self.swap_growth: int | None = None
        self._own_marker = _marker(sweep)
        # These dicts serve as ordered sets.
        self._found: dict[str, None] = {}
        self._unreadable: dict[str, None] = {}
        self._swap_at_start = self._read("swap", machine.swap_used())
        # The monotonic clock stands still while the machine sleeps; the wall clock does not.
        self._clock_gap = time.time() - time.monotonic()
        self._probe()
        self.sample()

    def sample(self) -> None:
        if _another_sweep_runs(self._own_marker):
            self._found[_SHARED] = None
        self._read("free memory", machine.available_memory())
        swap = self._read("swap", machine.swap_used())
        if swap is not None and self._swap_at_start is not None:
            self.swap_growth = max(self.swap_growth or 0, swap - self._swap_at_start)
        if time.monotonic() - self._probed > _PROBE_EVERY_SECONDS:
            self._probe()

    def warnings(self) -> list[str]:
        self._probe()
        self.sample()
        found = [*self._found, *[_SHARED_DEVICE] * self.slot.is_shared]
        if (slept := time.time() - time.monotonic() - self._clock_gap) > _SLEEP_SECONDS:
            found.append(f"The machine slept for {slept:,.0f} s, so timings may be off. Keep the lid open.")
        if self.swap_growth and self.swap_growth > _NOTABLE_SWAP_BYTES:
            found.append(
                f"The machine swapped {format_bytes(self.swap_growth)}, which slows training. "
                "Lower batch, or close other programs."
            )
        if self._unreadable:
            names = ", ".join(sorted(self._unreadable))
            found.append(
                f"The system would not report: {names}. Figures and checks that need this are left out."
            )
        return found

    def _probe(self) -> None:
        self._probed = time.monotonic()
        probes = [probe for probe in _PROBES if shutil.which(probe[0][0])]
        with ThreadPoolExecutor(len(_PROBES)) as threads:  # In turn, they would outlast a short trial.
            outputs = threads.map(_output, [command for command, _, _ in probes])
        for (command, bad_sign, sentence), output in zip(probes, outputs, strict=True):
            if re.search(bad_sign, self._read(command[0], output) or ""):
                self._found[sentence] = None
        if self._read("battery", machine.on_battery()):
            self._found[_ON_BATTERY] = None
        self._read("total memory", machine.installed_memory())
        self._read("core count", machine.installed_cores())
        self._read("process memory", machine.process_memory(os.getpid()))

    def _read(self, name: str, value: T | None) -> T | None:
        if value is None:
            self._unreadable[name] = None
        return value


def leaves_a_core_free(device: str) -> bool:
    """Whether this process can work beside a trial. A Mac's GPU shares power and memory with the CPU."""
    return device.startswith("cuda") and machine.usable_cores() >= _CORES_WITH_ONE_FREE


@machine.reading
def _another_sweep_runs(own_marker: Path) -> bool:
    return any(marker != own_marker and is_held(marker) for marker in own_marker.parent.glob("*"))


@contextmanager
def announcing(sweep: Path) -> Iterator[None]:
    """Hold a lock file that tells this user's other sweeps, in any folder, that this one is running."""
    marker = _marker(sweep)
    with ExitStack() as stack:
        with suppress(OSError):
            marker.parent.mkdir(mode=0o700, exist_ok=True)
            for stale in marker.parent.glob("*"):
                # Taking and releasing a marker removes one that a killed sweep left behind.
                with suppress(HeldError), holding(stale, wait_seconds=0):
                    pass
            stack.enter_context(holding(marker))
        yield


def _marker(sweep: Path) -> Path:
    return Path(tempfile.gettempdir(), f"runner-sweeps-{os.getuid()}", f"{zlib.crc32(bytes(sweep)):08x}")


@contextmanager
def staying_awake() -> Iterator[None]:
    """Keep a Mac from sleeping when idle. `-w` ends that with this process, however it dies."""
    if not shutil.which("caffeinate"):
        yield
        return
    with subprocess.Popen(["caffeinate", "-i", "-w", str(os.getpid())], stdin=subprocess.DEVNULL) as helper:
        try:
            yield
        finally:
            helper.terminate()


@machine.reading
def _output(command: tuple[str, ...]) -> str:
    return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=2).stdout
