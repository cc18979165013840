"""Training several trials side by side in one process, each on a stream of its own.

The trials take turns on one thread, and the GPU overlaps the steps that they have queued. Whatever belongs to
the whole process, such as the random generators, is handed over with the turn. So no trial can tell.
"""

import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import IO

from runner.common import suspension
from runner.common.redaction import HidingStream
from runner.devices.host_random import HostRandomness
from runner.errors import STOP_SIGNAL
from runner.trial.stop_request import StopRequest
from runner.trial.trial import Trial

# Long enough that handing over costs little, short enough that no other stream runs dry.
_TURN_SECONDS = 0.005
_POLL_SECONDS = 0.0001


def train_side_by_side(trials: Sequence[Trial]) -> None:
    stop, return_to_caller = StopRequest(), _set_process_aside()
    with stop.listening([STOP_SIGNAL]), suspension.watching(), ExitStack() as cleanup:
        cleanup.callback(return_to_caller)
        queue = deque(
            _Turns(trial, stop, cleanup.enter_context(trial.folder.log_file.open("ab")), return_to_caller)
            for trial in trials
        )
        while queue:
            for _ in range(len(queue)):
                turns = queue.popleft()
                if turns.is_waiting() or turns.take():
                    queue.append(turns)
            if all(turns.is_waiting() for turns in queue):
                time.sleep(_POLL_SECONDS)


class _Turns:
    def __init__(self, trial: Trial, stop: StopRequest, log: IO[bytes], first: Callable[[], None]) -> None:
        trial.share_process(stop)
        self._trial, self._steps = trial, trial.steps()
        self._output = HidingStream(log.fileno())
        self._take_back = [first]
        self._needs_device = False

    def is_waiting(self) -> bool:
        """Whether the trial would only hold up the others, until its stream has caught up."""
        return bool(self._needs_device and self._trial.device and not self._trial.device.is_idle())

    def take(self) -> bool:
        """Train for one turn. False once the trial has ended."""
        for take_back in self._take_back:
            take_back()
        sys.stdout = sys.stderr = self._output
        deadline = time.perf_counter() + _TURN_SECONDS
        for needs_device in self._steps:
            if needs_device or time.perf_counter() > deadline:
                assert self._trial.device
                self._needs_device = needs_device
                self._take_back = [_set_process_aside(), self._trial.device.set_aside()]
                return True
        self._trial.loop = None  # The others can use its memory.
        return False


def _set_process_aside() -> Callable[[], None]:
    """Returns the function that puts the generators, the output and the warnings back as they are now."""
    randomness = HostRandomness()
    reporting = sys.stdout, sys.stderr, warnings.filters, warnings.showwarning

    def take_back() -> None:
        randomness.restore()
        sys.stdout, sys.stderr, warnings.filters, warnings.showwarning = reporting

    return take_back
