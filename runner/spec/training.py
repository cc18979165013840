"""The settings of the optimizer and of the training loop."""

from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from runner.spec.components import Component
from runner.spec.scores import ScoreSpec
from runner.spec.values import BelowOne, Count, NonNegative, Positive, Share


class OptimSpec(ScoreSpec):
    optimizer: Component
    scheduler: Component
    lr: NonNegative
    decay: Literal["all", "matrices"]
    clip: Positive | None
    ema: BelowOne | None = None

    @field_validator("optimizer", mode="before")
    @classmethod
    def _drop_optimizers_lr(cls, optimizer: Any) -> Any:
        """An optimizer's `lr` is only the default of the top-level one, which is the rate used."""
        if isinstance(optimizer, dict):
            return {key: value for key, value in optimizer.items() if key != "lr"}
        return optimizer


class LoopSpec(ScoreSpec):
    epochs: Count
    steps: Count | None
    stop_after: Positive | None = None
    eval_every: Count | None
    log_every: Count | None
    target_accuracy: Share | None
    stop_at_target: bool
    untimed_steps: Count

    def total_steps(self, epoch_steps: int) -> int:
        return self.steps or self.epochs * epoch_steps

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        if self.stop_at_target and self.target_accuracy is None:
            raise ValueError("stop_at_target=true needs a target. Add target_accuracy=0.99, for example.")
        return self
