"""Watches a trial's main memory from the parent, which can stop a trial that is stuck in one operator."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from runner.common import machine
from runner.common.text import format_bytes
from runner.records.files import read_record
from runner.records.outputs import TrialFolder
from runner.records.result import Result
from runner.spec import Spec
from runner.spec.advice import less_memory, no_room_to_set_up

# The guard checks again before a trial that fills memory at this rate could use up its room.
_FASTEST_BYTES_PER_SECOND = 10e9
_MIN_PAUSE_SECONDS = 0.025
# What is kept free for the rest of the machine.
_RESERVE_SHARE, _MIN_RESERVE_BYTES, _MAX_RESERVE_BYTES = 0.05, 500e6, 4e9
# macOS swaps long before it reports little memory as available. This share of RAM counts as running low.
_LOW_SHARE = 0.25
_MAX_SWAPPED_BYTES = 1e9

Wait = Callable[[float], int | None]


class MemoryGuard:
    """Each check is skipped where the system refuses the reading that it needs."""

    def __init__(self, spec: Spec, pid: int, folder: TrialFolder) -> None:
        # The reason to stop the trial, once there is one.
        self.breach: str | None = None
        self._spec, self._folder, self._pid = spec, folder, pid
        self._awaits_limit = spec.memory_limit is not None
        self._rss_limit: int | None = None
        # A resumed trial holds its saved state twice while it loads. The trial's own check is exact.
        self._allowance = 2 * folder.resume_file.stat().st_size if folder.resume_file.exists() else 0
        self._total = machine.total_memory()
        self._free_at_start, self._swap_at_start = machine.available_memory(), machine.swap_used()
        with suppress(OSError):  # If Linux runs out between two checks, it kills the trial and nothing else.
            Path(f"/proc/{pid}/oom_score_adj").write_text("1000")

    def watch(self, wait: Wait, seconds: float) -> int | None:
        """The child's exit code; None after `seconds`, or as soon as there is a `breach`."""
        deadline = time.monotonic() + seconds
        while True:
            held = machine.process_memory(self._pid)
            room = math.inf if held is None else min(self._room_in_limit(held), self._room_in_machine(held))
            if self.breach:
                return None
            left = max(0.0, deadline - time.monotonic())
            pause = max(_MIN_PAUSE_SECONDS, room / _FASTEST_BYTES_PER_SECOND)
            code = wait(min(pause, left))
            if code is not None or pause >= left:
                return code

    def _room_in_limit(self, held: int) -> float:
        # The child reports its RSS limit once it knows its device. A GPU's allocator has its own cap.
        if self._awaits_limit and (draft := read_record(self._folder.draft_file, Result)):
            self._awaits_limit, self._rss_limit = False, draft.applied.rss_limit_bytes
        if self._rss_limit is None:
            return self._spec.memory_limit_bytes or 0 if self._awaits_limit else math.inf
        room = self._rss_limit + self._allowance - held
        if room < 0 and not self._folder.read_events()[0]:
            self.breach = self.breach or no_room_to_set_up(self._spec)
        elif room < 0:
            self._stop(f"Out of memory: the trial passed memory_limit={self._spec.memory_limit}.")
        return room

    def _room_in_machine(self, held: int) -> float:
        free = machine.available_memory()
        if free is None or self._free_at_start is None or self._total is None:
            return math.inf
        reserve = min(max(_RESERVE_SHARE * self._total, _MIN_RESERVE_BYTES), _MAX_RESERVE_BYTES)
        reserve, low = min(reserve, self._free_at_start / 2), _LOW_SHARE * self._total
        swapped = self._swap_growth() if free < low else 0
        if free < reserve or (swapped > _MAX_SWAPPED_BYTES and held > low):
            held = machine.family_memory(self._pid) or held
            if held >= (self._free_at_start - free) / 2:  # Otherwise another program is the cause.
                whole = "the machine" if self._total == machine.installed_memory() else "the job's quota"
                state = (
                    f"{whole} was down to {format_bytes(free)} free"
                    if free < reserve
                    else f"the machine had swapped {format_bytes(swapped)}"
                )
                self._stop(
                    f"Out of main memory: the trial was stopped at {format_bytes(held)}, when {state}."
                )
        return free - reserve

    def _swap_growth(self) -> int:
        used = machine.swap_used()
        return 0 if used is None or self._swap_at_start is None else used - self._swap_at_start

    def _stop(self, cause: str) -> None:
        self.breach = self.breach or f"{cause} {less_memory(self._spec)}"
