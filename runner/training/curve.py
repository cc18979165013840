"""The training loss. It is summed on the device and read only when the device is idle anyway."""

from dataclasses import dataclass

import torch
from torch import Tensor

_POINTS = 200
_MOST_STEPS_PER_POINT = 100


@dataclass(frozen=True)
class Point:
    step: int
    lr: float
    samples: int
    loss: float  # the mean over the samples since the point before


class LossCurve:
    def __init__(self, loss_sum: Tensor, total_steps: int, every: int | None) -> None:
        self.first: Point | None = None
        self.last: Point | None = None
        self._loss_sum = loss_sum
        self._every = every or min(_MOST_STEPS_PER_POINT, max(1, total_steps // _POINTS))
        self._samples = 0
        self._marks: list[tuple[int, float, int]] = []
        self._sums: list[Tensor] = []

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
        sums = torch.stack(self._sums).tolist()
        points = [
            Point(step, lr, samples, total / samples)
            for (step, lr, samples), total in zip(self._marks, sums, strict=True)
        ]
        self._marks, self._sums = [], []
        self.first, self.last = self.first or points[0], points[-1]
        return points
