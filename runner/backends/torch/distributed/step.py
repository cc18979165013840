"""A step whose passes are dealt out among the processes."""

import inspect
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from runner.backends.torch.step import Forward, Step
from runner.data.loaders.sampler import Sizes
from runner.devices.base import MicroBatches

# Buffers are shared before an evaluation, not in every step. torch has renamed the option.
_IS_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
_OWN_BUFFERS: dict[str, Any] = {"forward_sync_buffers" if _IS_RENAMED else "broadcast_buffers": False}


class _Trained(nn.Module):
    """All that has weights to train, as the one module that DistributedDataParallel wants."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self.model, self.loss = step.model, step.loss.module

    def forward(self, forward: Forward, inputs: Tensor, targets: Tensor) -> Tensor:
        return forward(inputs, targets)


class SharedStep(Step):
    def __init__(self, own: Step, group: Any) -> None:
        """Takes the place of `own`. `group` connects the processes' devices."""
        vars(self).update(vars(own))
        # Set before each step: the passes of all processes, and whether none of them fell to this one.
        self.sizes: Sizes = ()
        self.is_idle = False
        self._group, self._passes_left = group, 0
        self._connect()

    def _connect(self) -> None:
        self._connected_layout = self.layout
        # A model need not use every weight in every step.
        self._parallel = DistributedDataParallel(
            _Trained(self), process_group=self._group, find_unused_parameters=True, **_OWN_BUFFERS
        )

    def accumulate(self, group: MicroBatches) -> None:
        if self.layout != self._connected_layout:
            self._connect()  # channels_last was given up, and gradients must not travel in that layout.
        self._passes_left = len(group)
        super().accumulate(group)

    def _total(self, group: MicroBatches) -> int:
        return sum(self.sizes)

    def _forward_for(self, count: int) -> Forward:
        own = super()._forward_for(count)
        self._passes_left -= 1

        def forward(inputs: Tensor, targets: Tensor) -> Tensor:
            # Gradients are exchanged once, during the last backward pass.
            with self._parallel.no_sync() if self._passes_left else nullcontext():
                loss: Tensor = self._parallel(own, inputs, targets)
            # The exchange takes the mean, but each pass is already weighted as a part of the whole step.
            loss.register_hook(lambda gradient: gradient * self._group.size())
            return loss

        return forward

    def _shares(self, group: MicroBatches, total: int) -> Iterable[Tensor | float]:
        """An idle process must still join the exchange, so it runs a pass that counts for nothing."""
        counts = 0.0 if self.is_idle else 1.0
        if self.loss.class_weights is None:
            return [counts * len(batch[0]) / total for batch in group]
        weights = counts * self._class_weights(group)
        whole = weights.sum()
        distributed.all_reduce(whole, group=self._group)
        return (weights / whole).unbind()
