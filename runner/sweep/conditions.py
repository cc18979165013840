"""The state of the machine during a trial: what could make its figures untypical."""

import os
import re
import shutil
import subprocess
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from runner.common.locks import HeldError, holding, is_held
from runner.common.text import format_bytes
from runner.sweep.slot import Slot

_PROBE_EVERY_SECONDS = 30
_SLEEP_SECONDS = 5
_NOTABLE_SWAP_BYTES = 100e6
_ON_BATTERY = "The machine ran on battery, which can slow it. Plug it in to compare speeds."
_SHARED = "Its timings shared the machine with another sweep. Run one at a time to compare speeds."
_SHARED_DEVICE = (
    "It shared its device with another trial, which slows both. Lower parallel to compare speeds."
)

# A Mac's own commands, the output that is a bad sign, and what to tell the user.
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
    def __init__(self, sweep: Path, slot: Slot | None = None) -> None:
        self.slot = slot or Slot()
        self.swap_growth = 0
        self._own = _notice(sweep)
        self._found: dict[str, None] = {}
        self._swap_at_start = psutil.swap_memory().used
        # The monotonic clock stands still while the machine sleeps; the calendar does not.
        self._clock_gap = time.time() - time.monotonic()
        self._probe()
        self.sample()

    def sample(self) -> None:
        if any(notice != self._own and is_held(notice) for notice in self._own.parent.glob("*")):
            self._found[_SHARED] = None
        self.swap_growth = max(self.swap_growth, psutil.swap_memory().used - self._swap_at_start)
        if time.monotonic() - self._probed > _PROBE_EVERY_SECONDS:
            self._probe()

    def warnings(self) -> list[str]:
        self._probe()
        self.sample()
        found = [*self._found, *[_SHARED_DEVICE] * self.slot.is_shared]
        if (slept := time.time() - time.monotonic() - self._clock_gap) > _SLEEP_SECONDS:
            found.append(f"The machine slept for {slept:,.0f} s, so timings may be off. Keep the lid open.")
        if self.swap_growth > _NOTABLE_SWAP_BYTES:
            found.append(
                f"The machine swapped {format_bytes(self.swap_growth)}, which slows training. "
                "Lower batch, or close other programs."
            )
        return found

    def _probe(self) -> None:
        self._probed = time.monotonic()
        for command, bad_sign, sentence in _PROBES:
            if re.search(bad_sign, _output(command)):
                self._found[sentence] = None
        if _on_battery():
            self._found[_ON_BATTERY] = None


@contextmanager
def announcing(sweep: Path) -> Iterator[None]:
    """Let this user's other sweeps see this one, whichever folder they run in."""
    notice = _notice(sweep)
    with ExitStack() as stack:
        with suppress(OSError):
            notice.parent.mkdir(mode=0o700, exist_ok=True)
            for stale in notice.parent.glob("*"):
                with suppress(HeldError), holding(stale, wait_seconds=0):
                    pass
            stack.enter_context(holding(notice))
        yield


def _notice(sweep: Path) -> Path:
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


def _on_battery() -> bool:
    try:
        battery = psutil.sensors_battery()
    except OSError:
        return False
    return battery is not None and battery.power_plugged is False


def _output(command: tuple[str, ...]) -> str:
    if not shutil.which(command[0]):
        return ""
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=2).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
