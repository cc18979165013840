"""One optimizer step: the only code that trains. It reads nothing back from the device."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.backends.torch.activations import Activations
from runner.data.loaders.loaders import Loader
from runner.data.loaders.sampler import Sizes
from runner.devices import Device
from runner.devices.base import Batch, MicroBatches
from runner.errors import RequestError
from runner.optim.optimizers import check_fusable, held_parameters
from runner.tasks import Task

Forward = Callable[[Any, Any], Tensor]


class _SplitBatch(NamedTuple):
    """Stands in for a batch that the task has split already."""

    rows: Tensor
    inputs: Any
    targets: Any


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
        self.loss_sum = torch.zeros((), dtype=self.loader.float_type, device=self.device.torch)
        self.first_gradient_norm: Tensor | None = None
        # While this is set, each step leaves its norm in `gradient_norm`. Clipping does so in any case.
        self.measures_norm = False
        self.gradient_norm = torch.zeros_like(self.loss_sum)
        self.after_backward: Callable[[], None] | None = None
        # Where this is set, it turns each micro-batch into several that are quicker to compute.
        self.subdivide: Callable[[Batch], list[Batch]] | None = None
        self._has_updated = False
        # A norm's last bits depend on the order of its terms, so they are in the model's order.
        self._parameter_order = {
            id(p): n for n, p in enumerate((*self.model.parameters(), *self.task.parameters()))
        }

    def take(self, batches: Iterator[Batch], sizes: Sizes) -> MicroBatches:
        """This process's micro-batches of the next step."""
        return list(islice(batches, len(sizes)))

    def __call__(self, micro_batches: MicroBatches) -> None:
        if self.subdivide:
            micro_batches = [part for batch in micro_batches for part in self.subdivide(batch)]
        with self.activations.passes(self.optimizer):
            self.accumulate(micro_batches)
        with self.phase("optimizer"):
            self._update()

    def accumulate(self, micro_batches: MicroBatches) -> None:
        """Add up the gradient that one large batch would have."""
        samples = self._samples(micro_batches)
        if self.task.is_weighted:
            micro_batches = self._split_once(micro_batches)
        for batch, share in zip(micro_batches, self._shares(micro_batches, samples), strict=True):
            inputs, targets = self._load(batch)
            with self.phase("forward"), self.activations.saving():
                loss = self._forward_for(len(batch[0]))(inputs, targets)
                self.device.sample_peak()
            with self.phase("backward"):
                if isinstance(share, Tensor):
                    part = loss.where(share > 0, 0) * share  # A mean over no targets is NaN.
                else:
                    part = loss if share == 1 else loss * share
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
        """Also shows them to the hooks, and notes their norm."""
        needs_norm = self.clip is not None or self.measures_norm or self.first_gradient_norm is None
        if needs_norm or self.after_backward:
            self.scaler.unscale_(self.optimizer)
        if self.after_backward:
            self.after_backward()
        if not needs_norm:
            return
        # The gradients of other weights are neither unscaled nor cleared.
        parameters = sorted(
            held_parameters(self.optimizer), key=lambda p: self._parameter_order.get(id(p), 0)
        )
        gradients = [p.grad for p in parameters if p.grad is not None]
        norm = nn.utils.get_total_norm([g.coalesce().values() if g.is_sparse else g for g in gradients])
        self.gradient_norm.copy_(norm)  # In place, so that a CUDA graph repeats it.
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

    def _load(self, batch: Batch) -> tuple[Any, Any]:
        if type(batch) is _SplitBatch:
            return batch.inputs, batch.targets
        with self.phase("copy"):
            received = self.device.receive_batch(batch)
        with self.phase("data"):
            return self.prepare(received)

    def _split_once(self, micro_batches: MicroBatches) -> MicroBatches:
        """A task's own `split` must see a batch only once, since it may draw at random or work in place."""
        if type(self.task).split is Task.split:
            return micro_batches  # Preparing them again takes less memory than keeping them.
        return [_SplitBatch(batch[0], *self._load(batch)) for batch in micro_batches]

    def _samples(self, micro_batches: MicroBatches) -> int:
        return sum(len(batch[0]) for batch in micro_batches)

    def _forward_for(self, samples: int) -> Forward:
        return self.compiled if self.compiled and samples == self.loader.sampler.batch else self.forward

    def _shares(self, micro_batches: MicroBatches, samples: int) -> Iterable[Tensor | float]:
        """Each micro-batch's weight in the step's loss."""
        if len(micro_batches) == 1 or not self.task.is_weighted:
            return [len(batch[0]) / samples for batch in micro_batches]
        weights = self._weights(micro_batches)
        return (weights / weights.sum().clamp_min(1e-30)).unbind()

    def _weights(self, micro_batches: MicroBatches) -> Tensor:
        weights = (self.task.loss_denominator(self._load(batch)[1]) for batch in micro_batches)
        return torch.stack(
            [torch.as_tensor(w, dtype=self.loss_sum.dtype, device=self.device.torch) for w in weights]
        )
