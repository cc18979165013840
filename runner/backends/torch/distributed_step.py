"""A step whose micro-batches are dealt out among several processes, with DistributedDataParallel."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from runner.backends.torch.step import Forward, Step
from runner.data.loaders.sampler import Sizes
from runner.devices.base import Batch, MicroBatches

# Buffers are shared before an evaluation, not in every step. torch has renamed the option.
_IS_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
_OWN_BUFFERS: dict[str, Any] = {"forward_sync_buffers" if _IS_RENAMED else "broadcast_buffers": False}


class _Trained(nn.Module):
    """All that has weights to train, as the one module that DistributedDataParallel wants."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self.model, self.task = step.model, step.task

    def forward(self, forward: Forward, inputs: Any, targets: Any) -> Tensor:
        return forward(inputs, targets)


@dataclass(eq=False)
class DistributedStep(Step):
    # The torch process group that connects the devices.
    gradient_group: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        self._samples_of_all, self._is_idle, self._passes_left = 0, False, 0
        self._wrap()

    def take(self, batches: Iterator[Batch], sizes: Sizes) -> MicroBatches:
        """A process that gets none must still join the exchange, so it runs one that counts for nothing."""
        own = sizes[self.gradient_group.rank() :: self.gradient_group.size()]
        self._samples_of_all, self._is_idle = sum(sizes), not own
        return list(islice(batches, len(own) or 1))

    def accumulate(self, micro_batches: MicroBatches) -> None:
        if self._wrapped_for != (self.layout, len(self.optimizer.param_groups)):
            self._wrap()  # channels_last was given up, or a hook added weights to train.
        self._passes_left = len(micro_batches)
        super().accumulate(micro_batches)

    def _wrap(self) -> None:
        self._wrapped_for = self.layout, len(self.optimizer.param_groups)
        # A model need not use every weight in every step.
        self._parallel = DistributedDataParallel(
            _Trained(self), process_group=self.gradient_group, find_unused_parameters=True, **_OWN_BUFFERS
        )

    def _samples(self, micro_batches: MicroBatches) -> int:
        return self._samples_of_all

    def _forward_for(self, samples: int) -> Forward:
        own = super()._forward_for(samples)
        self._passes_left -= 1

        def forward(inputs: Any, targets: Any) -> Tensor:
            # Gradients are exchanged once, during the last backward pass.
            with self._parallel.no_sync() if self._passes_left else nullcontext():
                loss: Tensor = self._parallel(own, inputs, targets)
            # The exchange takes the mean, but each loss is already weighted as a part of the whole step.
            loss.register_hook(lambda gradient: gradient * self.gradient_group.size())
            return loss

        return forward

    def _shares(self, micro_batches: MicroBatches, samples: int) -> Iterable[Tensor | float]:
        counts = 0.0 if self._is_idle else 1.0
        if not self.task.is_weighted:
            return [counts * len(batch[0]) / samples for batch in micro_batches]
        weights = counts * self._weights(micro_batches)
        whole = weights.sum()
        distributed.all_reduce(whole, group=self.gradient_group)
        return (weights / whole.clamp_min(1e-30)).unbind()
