"""Watching a trial's main memory from outside, where a trial stuck in one operator can still be stopped."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from runner.common.text import format_bytes
from runner.records.outputs import TrialFolder, read_record
from runner.records.result import Result
from runner.spec import Spec
from runner.spec.advice import less_memory, no_room_to_set_up

# The next look comes before a trial that fills memory this fast could use up its room.
_FASTEST_BYTES_PER_SECOND = 10e9
_SHORTEST_SECONDS = 0.025
# What is kept free for the rest of the machine.
_RESERVE_SHARE, _LEAST_RESERVE_BYTES, _MAX_RESERVE_BYTES = 0.05, 500e6, 4e9
# macOS swaps long before it reports little memory as available. This share of RAM counts as running low.
_LOW_SHARE = 0.25
_SWAPPED_BYTES = 1e9

Wait = Callable[[float], int | None]


class MemoryGuard:
    def __init__(self, spec: Spec, pid: int, folder: TrialFolder) -> None:
        # Why the trial must be stopped, once it must.
        self.breach: str | None = None
        self._spec, self._folder, self._pid = spec, folder, pid
        self._process: psutil.Process | None = None
        self._awaits_limit = spec.memory_limit is not None
        self._rss_limit: int | None = None
        # A resumed trial holds its saved state twice while it loads. The trial's own check is exact.
        self._allowance = 2 * folder.resume_file.stat().st_size if folder.resume_file.exists() else 0
        self._quota = group_quota()
        machine = psutil.virtual_memory()
        self._total = min(machine.total, self._quota or machine.total)
        self._free_at_start, self._swap_at_start = self._free(0), psutil.swap_memory().used
        reserve = min(max(_RESERVE_SHARE * self._total, _LEAST_RESERVE_BYTES), _MAX_RESERVE_BYTES)
        self._reserve = min(reserve, self._free_at_start / 2)
        with suppress(OSError):  # Should Linux run out between two looks, it ends the trial and nothing else.
            Path(f"/proc/{pid}/oom_score_adj").write_text("1000")

    def watch(self, wait: Wait, seconds: float) -> int | None:
        """The child's exit code; None after `seconds`, or as soon as there is a `breach`."""
        deadline = time.monotonic() + seconds
        while True:
            room = self._look()
            if self.breach:
                return None
            left = max(0.0, deadline - time.monotonic())
            pause = max(_SHORTEST_SECONDS, room / _FASTEST_BYTES_PER_SECOND)
            code = wait(min(pause, left))
            if code is not None or pause >= left:
                return code

    def _look(self) -> float:
        """The bytes that the trial may still take."""
        try:
            process = self._process = self._process or psutil.Process(self._pid)
            rss = process.memory_info().rss
            return min(self._room_in_limit(rss), self._room_in_machine(process, rss))
        except psutil.Error:
            return 0  # It has just ended.

    def _room_in_limit(self, rss: int) -> float:
        # The child says what its RSS may reach, once it knows its device. A GPU's allocator has its own cap.
        if self._awaits_limit and (draft := read_record(self._folder.draft_file, Result)):
            self._awaits_limit, self._rss_limit = False, draft.applied.rss_limit_bytes
        if self._rss_limit is None:
            return self._spec.memory_limit_bytes or 0 if self._awaits_limit else self._total
        room = self._rss_limit + self._allowance - rss
        if room < 0 and not self._folder.read_events()[0]:
            self.breach = self.breach or no_room_to_set_up(self._spec)
        elif room < 0:
            self._stop(f"Out of memory: the trial passed memory_limit={self._spec.memory_limit}.")
        return room

    def _room_in_machine(self, process: psutil.Process, rss: int) -> float:
        free, low = self._free(rss), _LOW_SHARE * self._total
        swapped = psutil.swap_memory().used - self._swap_at_start if free < low else 0
        if free < self._reserve or (swapped > _SWAPPED_BYTES and rss > low):
            held = rss + _rss_of_descendants(process)
            if held >= (self._free_at_start - free) / 2:  # Otherwise another program is the cause.
                state = f"was down to {format_bytes(max(free, 0))} free"
                self._stop(
                    f"Out of main memory: the trial was stopped at {format_bytes(held)}, when the machine "
                    f"{state if free < self._reserve else f'had swapped {format_bytes(swapped)}'}."
                )
        return free - self._reserve

    def _free(self, rss: int) -> int:
        available = psutil.virtual_memory().available
        if self._quota is None:
            return available
        return min(available, self._quota - rss - psutil.Process().memory_info().rss)

    def _stop(self, cause: str) -> None:
        self.breach = self.breach or f"{cause} {less_memory(self._spec)}"


def _rss_of_descendants(process: psutil.Process) -> int:
    total = 0
    for descendant in process.children(recursive=True):
        with suppress(psutil.Error):
            total += descendant.memory_info().rss
    return total


def group_quota(root: Path = Path("/")) -> int | None:
    """The memory of this container or cluster job, where Linux's control groups make it less than RAM."""
    limits = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers not in ("", "memory"):
                continue
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            own = Path(group.lstrip("/"))
            for level in (own, *own.parents):
                with suppress(OSError, ValueError):  # "max" is no limit
                    limits.append(int((root / "sys/fs/cgroup" / controllers / level / name).read_text()))
    return min((limit for limit in limits if limit < psutil.virtual_memory().total), default=None)
