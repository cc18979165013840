"""The training loss. It is summed on the device and read only when the device is idle anyway."""

from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import Tensor

from runner.backends.torch.process_group import SINGLE_PROCESS, ProcessGroup

_POINTS = 200
_MAX_STEPS_PER_POINT = 100


@dataclass(frozen=True)
class Point:
    step: int
    lr: float
    samples: int
    loss: float  # the mean over the samples since the point before


class LossCurve:
    def __init__(
        self,
        loss_sum: Tensor,
        total_steps: int,
        every: int | None,
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self.first: Point | None = None
        self.last: Point | None = None
        self._loss_sum, self._process_group = loss_sum, process_group
        self._every = every or min(_MAX_STEPS_PER_POINT, max(1, total_steps // _POINTS))
        self._samples = 0
        self._marks: list[tuple[int, float, int]] = []
        self._sums: list[Tensor] = []
        self.start_epoch()

    def state_dict(self) -> dict[str, Any]:
        """Call it straight after `read`."""
        ends = [point and astuple(point) for point in (self.first, self.last)]
        sums = (self._samples, self._epoch_sum, self._epoch_samples)
        return {"ends": ends, "sums": sums, "loss_sum": self._loss_sum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.first, self.last = (point and Point(*point) for point in state["ends"])
        self._samples, self._epoch_sum, self._epoch_samples = state["sums"]
        self._loss_sum.copy_(state["loss_sum"])

    def start_epoch(self) -> None:
        self._epoch_sum, self._epoch_samples = 0.0, 0

    @property
    def epoch_mean(self) -> float | None:
        return self._epoch_sum / self._epoch_samples if self._epoch_samples else None

    def add(self, step: int, lr: float, samples: int, ends_stretch: bool) -> None:
        self._samples += samples
        if step == 1 or step % self._every == 0 or ends_stretch:
            self._marks.append((step, lr, self._samples))
            self._sums.append(self._loss_sum.clone())
            self._loss_sum.zero_()
            self._samples = 0

    def read(self) -> list[Point]:
        """The points since the last call. Waits for the device."""
        if not self._marks:
            return []
        sums = self._process_group.add_up(torch.stack(self._sums)).tolist()
        points = [
            Point(step, lr, samples, total / samples)
            for (step, lr, samples), total in zip(self._marks, sums, strict=True)
        ]
        self._marks, self._sums = [], []
        self._epoch_sum += sum(sums)
        self._epoch_samples += sum(point.samples for point in points)
        self.first, self.last = self.first or points[0], points[-1]
        return points
