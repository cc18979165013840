"""The step of an optimizer that computes the loss again as often as it likes, as L-BFGS does."""

import torch
from torch import Tensor

from runner.backends.torch.step import Step
from runner.devices.base import MicroBatches
from runner.errors import UnsupportedError
from runner.spec import factories


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    return "closure" in factories.lacking(type(optimizer).step)


class ClosureStep(Step):
    def __call__(self, micro_batches: MicroBatches) -> None:
        if self.scaler.is_enabled():
            raise UnsupportedError(
                f"{type(self.optimizer).__name__} cannot work with fp16's loss scaling. Use precision=bf16."
            )
        samples, before = self._samples(micro_batches), self.loss_sum.clone()
        micro_batches = self._split_once(micro_batches)
        sums: list[Tensor] = []
        norms: list[Tensor] = []

        @torch.enable_grad()
        def closure() -> Tensor:
            self.optimizer.zero_grad()
            self.loss_sum.zero_()
            with self.activations.passes(self.optimizer):
                self.accumulate(micro_batches)
            self.clip_gradients()
            sums.append(self.loss_sum.clone())
            norms.append(self.gradient_norm.clone())
            return sums[-1] if self.task.sums_gradients else sums[-1] / samples

        self.optimizer.step(closure)  # type: ignore[arg-type]
        with self.phase("optimizer"):
            # As with any optimizer, the curves show the loss and the norm from before the update.
            self.loss_sum.copy_(before + sums[0])
            self.gradient_norm.copy_(norms[0])
            self.optimizer.zero_grad()
