"""Scoring the model on the validation set, a batch at a time, on the device."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from runner.training.data.feeds import Feed
from runner.training.devices.base import Group
from runner.training.step import Step


@dataclass(frozen=True)
class Score:
    loss: float
    accuracy: float
    confusion: Tensor  # true class by predicted class


class Scorer:
    def __init__(self, step: Step, feed: Feed, classes: int) -> None:
        self.feed = feed
        self.output_dtype: torch.dtype | None = None
        self._step, self._classes = step, classes
        self._loss_sum = torch.zeros((), device=step.device.torch)
        self._counts = torch.zeros(classes * classes, device=step.device.torch)

    @torch.no_grad()
    def __call__(self, group: Group) -> None:
        device = self._step.device
        for batch in group:
            inputs, targets = self.feed.prepare(tuple(map(device.receive, batch)), self._step.layout)
            with device.autocast():
                logits = self._step.model(inputs)
            self.output_dtype = logits.dtype
            self._loss_sum += functional.cross_entropy(logits.float(), targets, reduction="sum")
            # A model may have more outputs than there are classes.
            cells = targets * self._classes + logits[:, : self._classes].argmax(1)
            self._counts.index_add_(0, cells, self._counts.new_ones(len(cells)))

    def take(self) -> Score:
        """The score of the batches since the last call."""
        confusion = self._counts.cpu().long().view(self._classes, self._classes)
        samples = int(confusion.sum())
        score = Score(self._loss_sum.item() / samples, int(confusion.trace()) / samples, confusion)
        self._loss_sum.zero_()
        self._counts.zero_()
        return score
