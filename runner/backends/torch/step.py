"""One optimizer step: the only code that trains. It reads nothing back from the device."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from runner.backends.torch.activations import Activations
from runner.data.loaders.loaders import Batch, Loader
from runner.data.loaders.sampler import Sizes
from runner.devices import Device
from runner.devices.base import MicroBatches
from runner.errors import RequestError
from runner.optim.optimizers import check_fusable
from runner.tasks import Task

Forward = Callable[[Any, Any], Tensor]


@dataclass(eq=False)
class Step:
    model: nn.Module
    task: Task
    optimizer: torch.optim.Optimizer
    loader: Loader
    device: Device
    activations: Activations
    layout: torch.memory_format
    clip: float | None

    def __post_init__(self) -> None:
        self.scaler = self.device.scaler()
        # The engine puts a compiled `forward` here. Short batches are not worth compiling again.
        self.compiled: Forward | None = None
        # The profiler and the doctor wrap the phases: copy, data, forward, backward, optimizer.
        self.phase: Callable[[str], AbstractContextManager[object]] = nullcontext
        # The loss of every sample since this was last zeroed.
        self.loss_sum = torch.zeros((), device=self.device.torch)
        self.first_gradient_norm: Tensor | None = None
        self._has_updated = False

    def take(self, batches: Iterator[Batch], sizes: Sizes) -> MicroBatches:
        """This process's micro-batches of the next step."""
        return list(islice(batches, len(sizes)))

    def __call__(self, micro_batches: MicroBatches) -> None:
        with self.activations.passes(self.optimizer):
            self.accumulate(micro_batches)
        with self.phase("optimizer"):
            self._update()

    def accumulate(self, micro_batches: MicroBatches) -> None:
        """Add up the gradient that one large batch would have."""
        samples = self._samples(micro_batches)
        for batch, share in zip(micro_batches, self._shares(micro_batches, samples), strict=True):
            with self.phase("copy"):
                received = self.device.receive_batch(batch)
            with self.phase("data"):
                inputs, targets = self.prepare(received)
            with self.phase("forward"), self.activations.saving():
                loss = self._forward_for(len(batch[0]))(inputs, targets)
                self.device.sample_peak()
            with self.phase("backward"):
                part = loss if isinstance(share, float) and share == 1 else loss * share
                self.scaler.scale(part * samples if self.task.sums_gradients else part).backward()
                self.loss_sum.add_(part.detach(), alpha=samples)

    def prepare(self, received: Batch) -> tuple[Any, Any]:
        """The inputs and targets of a batch that is on the device."""
        return self.task.split(self.loader.prepare(received, self.layout))

    def forward(self, inputs: Any, targets: Any) -> Tensor:
        with self.device.autocast():
            outputs = self.task.run_model(self.model, inputs)
        loss = self.task.loss(outputs, targets)  # Outside autocast, where MPS would round it.
        if not isinstance(loss, Tensor) or loss.ndim:
            raise RequestError(
                f"{type(self.task).__name__}.loss must return one number, as a tensor: the mean."
            )
        return loss

    def clip_gradients(self) -> None:
        """Also notes the first step's gradient norm."""
        if self.clip is not None or self.first_gradient_norm is None:
            self.scaler.unscale_(self.optimizer)
            parameters = [*self.model.parameters(), *self.task.parameters()]
            gradients = [p.grad for p in parameters if p.grad is not None]
            norm = nn.utils.get_total_norm([g.coalesce().values() if g.is_sparse else g for g in gradients])
            if self.clip is not None:
                nn.utils.clip_grads_with_norm_(parameters, self.clip, norm)
            if self.first_gradient_norm is None:
                self.first_gradient_norm = norm

    def _update(self) -> None:
        if not self._has_updated:
            check_fusable(self.optimizer)
        self.clip_gradients()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self._has_updated = True

    def _samples(self, micro_batches: MicroBatches) -> int:
        return sum(len(batch[0]) for batch in micro_batches)

    def _forward_for(self, samples: int) -> Forward:
        return self.compiled if self.compiled and samples == self.loader.sampler.batch else self.forward

    def _shares(self, micro_batches: MicroBatches, samples: int) -> Iterable[Tensor | float]:
        """Each micro-batch's weight in the step's loss."""
        if len(micro_batches) == 1 or not self.task.is_weighted:
            return [len(batch[0]) / samples for batch in micro_batches]
        weights = self._weights(micro_batches)
        return (weights / weights.sum()).unbind()

    def _weights(self, micro_batches: MicroBatches) -> Tensor:
        targets = (self.prepare(self.device.receive_batch(batch))[1] for batch in micro_batches)
        weights = (self.task.weight(each) for each in targets)
        return torch.stack(
            [torch.as_tensor(w, dtype=torch.float32, device=self.device.torch) for w in weights]
        )
