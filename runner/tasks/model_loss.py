"""Training on the loss that the model itself returns."""

import math
from abc import ABC
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.common.text import some_of
from runner.errors import RequestError
from runner.records.sample_format import SampleFormat
from runner.tasks.calling import call_model, call_with_targets
from runner.tasks.classification import Classification
from runner.tasks.language_model import LanguageModel
from runner.tasks.multilabel import Multilabel
from runner.tasks.outputs import Taken, WithLoss, describe_outputs, find_losses
from runner.tasks.own_loss import OwnLoss, ScoredByBatch, WithTargets
from runner.tasks.regression import Regression
from runner.tasks.supervised import Supervised


class NoLossError(RequestError):
    def __init__(self, outputs: Any, took_targets: Taken) -> None:
        self.returned, self.took_targets = describe_outputs(outputs), took_targets
        super().__init__(
            f"The model returned {self.returned}, which holds no loss. Have forward take the targets and "
            "return the loss, or write a task of your own."
        )


class _FromModel(OwnLoss, ABC):
    def run_model(self, model: nn.Module, inputs: Any) -> Any:
        if not isinstance(inputs, WithTargets):
            return call_model(model, inputs, self.sample_format)
        outputs, took_targets = call_with_targets(model, *inputs, self.sample_format)
        losses, scores = find_losses(outputs)
        if not losses and not self.training:
            with _as_in_training(model):
                losses, scores = find_losses(call_with_targets(model, *inputs, self.sample_format)[0])
        if not losses:
            raise NoLossError(outputs, took_targets)
        if len(losses) == 1:
            self._say(f"the loss is the model's own{'' if 'loss' in losses else f': {min(losses)}'}")
            return WithLoss(losses[min(losses)], scores, outputs, took_targets)
        if self.training and (
            fixed := [n for n, x in losses.items() if not (x.requires_grad or "loss" in n)]
        ):
            raise RequestError(
                f"The model returns {some_of(list(losses))}, of which {some_of(fixed)} has no gradient, so "
                "they may not all be losses. Add the one to train on to the dict, as 'loss'."
            )
        self._say(f"the loss is the sum of the model's {some_of(list(losses))}")
        first, *others = losses.values()
        return WithLoss(sum(others, first), losses | scores, outputs, took_targets)

    def _say(self, remark: str) -> None:
        if not torch.compiler.is_compiling():
            self.remark(remark)


class ModelLoss(_FromModel, ScoredByBatch):
    """The parts of the loss, and any other single numbers that the model returns, are the scores."""

    def split(self, batch: Any) -> tuple[WithTargets, Any]:
        format = self.sample_format
        if format and not format.is_split:
            inputs, targets = format.split_batch(batch)
        else:
            inputs, targets = (batch, None) if isinstance(batch, Tensor) else batch
            targets = _as_given(targets, format)
        return WithTargets(inputs, targets), batch if targets is None else targets


class _ScoredAsBuiltIn(_FromModel, Supervised, ABC):
    """Only the loss is the model's. Its predictions get the scores of the built-in task."""

    def split(self, batch: Any) -> tuple[Any, Any]:
        inputs, targets = super().split(batch)
        return WithTargets(inputs, _as_given(targets, self.sample_format)), targets

    def run_model(self, model: nn.Module, inputs: Any) -> Any:
        result = super().run_model(model, inputs)
        if self.training or not isinstance(result, WithLoss) or self.has_predictions(result.outputs):
            return result
        if result.took_targets == "optional":
            # Many models return their predictions only when they are given no targets.
            return result._replace(outputs=super().run_model(model, inputs.inputs))
        return result


class ClassificationByModel(_ScoredAsBuiltIn, Classification):
    pass


class RegressionByModel(_ScoredAsBuiltIn, Regression):
    pass


class MultilabelByModel(_ScoredAsBuiltIn, Multilabel):
    pass


class LanguageModelByModel(_ScoredAsBuiltIn, LanguageModel):
    def __init__(self, loss_function: Any, classes: list[str], label_counts: Tensor, context: int) -> None:
        super().__init__(loss_function, classes, label_counts, context)
        self._has_perplexity = False  # The model's loss need not be in nats per token.

    def split(self, batch: Any) -> tuple[Any, Any]:
        (inputs, _), targets = super().split(batch)
        return WithTargets(inputs.contiguous(), targets.contiguous()), targets  # Models call view() on them.


BY_MODEL: dict[type, type[Supervised]] = {
    Classification: ClassificationByModel,
    Regression: RegressionByModel,
    Multilabel: MultilabelByModel,
    LanguageModel: LanguageModelByModel,
}


def _as_given(targets: Any, format: SampleFormat | None) -> Any:
    """In the shape and type that the Dataset gave them, which the model's own loss was written for."""
    if format is None or format.target_shape is None or format.target_dtype is None:
        return targets
    if targets.ndim == 1 and (width := math.prod(format.target_shape)) > 1:
        targets = functional.one_hot(targets, width)
    return targets.reshape(-1, *format.target_shape).to(getattr(torch, format.target_dtype))


@contextmanager
def _as_in_training(model: nn.Module) -> Iterator[None]:
    """Detectors return their losses only in training mode.

    Only the modules that direct others get that mode, so BatchNorm learns nothing and dropout stays off.
    """

    def directs_others(module: nn.Module) -> bool:
        has_state = next(module.buffers(recurse=False), None) is not None
        is_torchs = type(module).__module__.startswith("torch.nn.")
        return module is model or (next(module.children(), None) is not None and not (has_state or is_torchs))

    switched = [module for module in model.modules() if not module.training and directs_others(module)]
    for module in switched:
        module.training = True
    try:
        yield
    finally:
        for module in switched:
            module.training = False
