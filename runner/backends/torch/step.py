"""One optimizer step: the only code that trains. It reads nothing back from the device."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from runner.backends.torch.losses import Loss
from runner.data.loaders.loaders import Loader
from runner.devices import Device
from runner.devices.base import MicroBatches

Forward = Callable[[Tensor, Tensor], Tensor]


class Step:
    def __init__(
        self,
        model: nn.Module,
        loss: Loss,
        optimizer: torch.optim.Optimizer,
        loader: Loader,
        device: Device,
        clip: float | None,
    ) -> None:
        self.model, self.optimizer, self.loader, self.device, self.clip = (
            model,
            optimizer,
            loader,
            device,
            clip,
        )
        self.loss = loss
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

    def __call__(self, group: MicroBatches) -> None:
        with self.passes(self.optimizer):
            self.accumulate(group)
        with self.phase("optimizer"):
            self._update()

    def accumulate(self, group: MicroBatches) -> None:
        total = self._total(group)
        for batch, share in zip(group, self._shares(group, total), strict=True):
            with self.phase("copy"):
                received = tuple(map(self.device.receive, batch))
            with self.phase("data"):
                inputs, targets = self.loader.prepare(received, self.layout)
            with self.phase("forward"), self.saving():
                loss = self._forward_for(len(batch[0]))(inputs, targets)
                self.device.sample_peak()
            with self.phase("backward"):
                part = loss if isinstance(share, float) and share == 1 else loss * share
                self.scaler.scale(part * total if self.loss.sums else part).backward()
                self.loss_sum.add_(part.detach(), alpha=total)

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        with self.device.autocast():
            logits = self.model(inputs)
        return self.loss(logits, targets)

    def clip_gradients(self) -> None:
        if self.clip is not None or self.first_gradient_norm is None:
            self.scaler.unscale_(self.optimizer)
            parameters = [*self.model.parameters(), *self.loss.module.parameters()]
            norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
            if self.clip is not None:
                nn.utils.clip_grads_with_norm_(parameters, self.clip, norm)
            if self.first_gradient_norm is None:
                self.first_gradient_norm = norm

    def _update(self) -> None:
        self.clip_gradients()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def _total(self, group: MicroBatches) -> int:
        return sum(len(batch[0]) for batch in group)

    def _forward_for(self, count: int) -> Forward:
        return self.compiled if self.compiled and count == self.loader.sampler.batch else self.forward

    def _shares(self, group: MicroBatches, total: int) -> Iterable[Tensor | float]:
        """Of the step's loss: a pass counts for no more than the samples, or class weights, that it holds."""
        if self.loss.class_weights is None or len(group) == 1:
            return [len(batch[0]) / total for batch in group]
        weights = self._class_weights(group)
        return (weights / weights.sum()).unbind()

    def _class_weights(self, group: MicroBatches) -> Tensor:
        prepared = (
            self.loader.prepare(tuple(map(self.device.receive, batch)), self.layout) for batch in group
        )
        return torch.stack([self.loss.weight_of(targets) for _, targets in prepared])
