"""The step of an optimizer that works out the loss again as often as it likes, as L-BFGS does."""

import torch
from torch import Tensor

from runner.backends.torch.step import Step
from runner.devices.base import MicroBatches
from runner.errors import UnsupportedError
from runner.spec import factories


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    return "closure" in factories.lacking(type(optimizer).step)


class ClosureStep(Step):
    def __call__(self, group: MicroBatches) -> None:
        if self.scaler.is_enabled():
            raise UnsupportedError(
                f"{type(self.optimizer).__name__} cannot work with fp16's loss scaling. Use precision=bf16."
            )
        total, before = sum(len(batch[0]) for batch in group), self.loss_sum.clone()
        sums: list[Tensor] = []

        @torch.enable_grad()
        def closure() -> Tensor:
            self.optimizer.zero_grad()
            self.loss_sum.zero_()
            with self.passes(self.optimizer):
                self.accumulate(group)
            self.clip_gradients()
            sums.append(self.loss_sum.clone())
            return sums[-1] if self.loss.sums else sums[-1] / total

        self.optimizer.step(closure)  # type: ignore[arg-type]
        with self.phase("optimizer"):
            # As with any optimizer, the curve shows the loss from before the update.
            self.loss_sum.copy_(before + sums[0])
            self.optimizer.zero_grad()
