"""Copies between the GPU and pinned host memory, on a stream beside the one that computes.

The two streams wait for each other through events, and the host waits for neither. So a CUDA graph can
record the copies with the rest of a step.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Each pair is a target and its source.
Pairs = Sequence[tuple[Tensor, Tensor]]


@dataclass
class Copy:
    """Its tensors stay allocated until the computing stream has waited for it, or they would be reused."""

    finished: torch.cuda.Event
    pairs: Pairs


class CopyStream:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device)
        self._running: deque[Copy] = deque()

    def pinned(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def start(self, pairs: Pairs) -> Copy:
        """The copy begins when all that is queued so far has been computed."""
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        self._running.append(Copy(self._stream.record_event(), pairs))
        return self._running[-1]

    def wait(self, copy: Copy) -> None:
        """What is computed from now on comes after this copy, and so after all earlier ones."""
        if copy.pairs:
            while copy.pairs:
                self._running.popleft().pairs = ()
            torch.cuda.current_stream(self.device).wait_event(copy.finished)

    def wait_for_all(self) -> None:
        if self._running:
            self.wait(self._running[-1])

    def mark(self) -> torch.cuda.Event:
        """The point that the computing stream's queue has reached."""
        reached: torch.cuda.Event = torch.cuda.current_stream(self.device).record_event()
        return reached

    def copy_after(self, mark: torch.cuda.Event, target: Tensor, source: Tensor) -> Tensor:
        """Blocks until `target` is filled, so it is for a thread of its own."""
        self._stream.wait_event(mark)
        with torch.cuda.stream(self._stream):
            return target.copy_(source)
