"""One optimizer step: the only code that trains. It reads nothing back from the device."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.training.data.feeds import Feed
from runner.training.devices import Device
from runner.training.devices.base import Group

Forward = Callable[[Tensor, Tensor], Tensor]


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean over images, or over tokens. Call it outside autocast, where MPS would round it."""
    return functional.cross_entropy(logits.float().flatten(0, -2), targets.flatten())


class Step:
    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        feed: Feed,
        device: Device,
        clip: float | None,
    ) -> None:
        self.model, self.optimizer, self.feed, self.device, self.clip = model, optimizer, feed, device, clip
        self.scaler = device.scaler()
        self.layout = torch.contiguous_format
        # A faster `forward` for full batches. A short batch is not worth compiling again.
        self.compiled: Forward | None = None
        # Wraps each phase: copy, data, forward, backward, optimizer.
        self.phase: Callable[[str], AbstractContextManager[object]] = nullcontext
        # Wraps each forward pass, and decides where what it saves for the backward pass goes.
        self.saving: Callable[[], AbstractContextManager[object]] = nullcontext
        # Wraps all the passes of a step, during which the optimizer is idle.
        self.passes: Callable[[torch.optim.Optimizer], AbstractContextManager[object]] = nullcontext
        # The loss of every sample since it was last zeroed.
        self.loss_sum = torch.zeros((), device=device.torch)
        self.first_gradient_norm: Tensor | None = None

    def __call__(self, group: Group) -> None:
        with self.passes(self.optimizer):
            self._accumulate(group)
        with self.phase("optimizer"):
            self._update()

    def _accumulate(self, group: Group) -> None:
        total = sum(len(batch[0]) for batch in group)
        for batch in group:
            count = len(batch[0])
            with self.phase("copy"):
                received = tuple(map(self.device.receive, batch))
            with self.phase("data"):
                inputs, targets = self.feed.prepare(received, self.layout)
            with self.phase("forward"), self.saving():
                forward = self.compiled if self.compiled and count == self.feed.order.batch else self.forward
                loss = forward(inputs, targets)
                self.device.sample_peak()
            with self.phase("backward"):
                # Weighted by its samples, so that a short pass counts for no more than it holds.
                self.scaler.scale(loss if count == total else loss * (count / total)).backward()
                self.loss_sum.add_(loss.detach(), alpha=count)

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        with self.device.autocast():
            logits = self.model(inputs)
        return cross_entropy(logits, targets)

    def _update(self) -> None:
        if self.clip is not None or self.first_gradient_norm is None:
            self.scaler.unscale_(self.optimizer)
            parameters = list(self.model.parameters())
            norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
            if self.clip is not None:
                nn.utils.clip_grads_with_norm_(parameters, self.clip, norm)
            if self.first_gradient_norm is None:
                self.first_gradient_norm = norm
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
