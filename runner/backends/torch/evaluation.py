"""Scoring the model, a batch at a time, on the device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from runner.backends.torch.process_group import SINGLE_PROCESS, ProcessGroup
from runner.backends.torch.step import Step
from runner.data.loaders.loaders import Loader
from runner.devices.base import MicroBatches


@dataclass(frozen=True)
class Score:
    loss: float
    accuracy: float
    targets: int
    confusion: Tensor | None  # true class by predicted class


class Scorer:
    def __init__(
        self, step: Step, loader: Loader, classes: int | None, process_group: ProcessGroup = SINGLE_PROCESS
    ) -> None:
        """Without `classes` only wrong and right answers are counted: a vocabulary squared is too large."""
        self.loader = loader
        self.output_dtype: torch.dtype | None = None
        self._step, self._classes, self._process_group = step, classes, process_group
        self._loss_sum = torch.zeros((), device=step.device.torch)
        self._weight_sum = torch.zeros((), device=step.device.torch)
        self._counts = torch.zeros(classes**2 if classes else 2, dtype=torch.int32, device=step.device.torch)

    @torch.no_grad()
    def __call__(self, group: MicroBatches) -> None:
        device, loss, classes = self._step.device, self._step.loss, self._classes
        for batch in group:
            inputs, targets = self.loader.prepare(tuple(map(device.receive, batch)), self._step.layout)
            with device.autocast():
                logits = self._step.model(inputs)
            if loss.class_weights is None:
                self._loss_sum.add_(loss(logits, targets), alpha=targets.numel())
            else:
                weight = loss.weight_of(targets)
                self._loss_sum.add_(loss(logits, targets) * weight)
                self._weight_sum.add_(weight)
            self.output_dtype = logits.dtype
            # A model may have more outputs than there are classes.
            answers = logits[..., :classes].argmax(-1)
            cells = (targets * classes + answers if classes else (answers == targets).long()).flatten()
            self._counts.index_add_(0, cells, self._counts.new_ones(len(cells)))

    def take(self) -> Score:
        """The score of the batches since the last call."""
        counts = self._process_group.add_up(self._counts).cpu().long()
        loss_sum, weight_sum = (
            self._process_group.add_up(own).item() for own in (self._loss_sum, self._weight_sum)
        )
        confusion = counts.view(self._classes, self._classes) if self._classes else None
        right, total = int(counts[1] if confusion is None else confusion.trace()), int(counts.sum())
        score = Score(loss_sum / (weight_sum or total), right / total, total, confusion)
        self._loss_sum.zero_()
        self._weight_sum.zero_()
        self._counts.zero_()
        return score
