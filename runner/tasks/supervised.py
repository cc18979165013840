"""What the tasks share that compare one tensor of predictions with the targets."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from runner.common.text import some_of
from runner.errors import RequestError, warn
from runner.records.sample_format import Key
from runner.tasks.base import Task
from runner.tasks.outputs import WithLoss, describe_outputs, find_losses, parts_of


class Supervised(Task, ABC):
    # The key or position of the predictions, as `task.output` gives it.
    output: Key | None = None
    _has_explained = False

    @abstractmethod
    def fits(self, tensor: Tensor) -> bool:
        """Whether it has the shape of the predictions."""

    def has_predictions(self, outputs: Any) -> bool:
        tensors = [outputs, *parts_of(outputs).values()]
        return any(isinstance(each, Tensor) and each.ndim and self.fits(each) for each in tensors)

    def predictions_in(self, outputs: Any) -> Tensor:
        """Of several outputs, `logits`, or else the only one whose shape fits."""
        has_own_loss = isinstance(outputs, WithLoss)
        outputs = outputs.outputs if has_own_loss else outputs
        if isinstance(outputs, Tensor):
            if not outputs.ndim and outputs.requires_grad:
                raise RequestError(
                    "The model returned a single number, and not a prediction for each sample. "
                    "If that is its loss, use task=model_loss."
                )
            return outputs
        tensors = {key: x for key, x in parts_of(outputs).items() if isinstance(x, Tensor) and x.ndim}
        key = self._choose(tensors, outputs)
        if not self._has_explained and not torch.compiler.is_compiling():
            self._has_explained = True
            self.remark(f"the predictions are the model's output {key!r}")
            if not has_own_loss:
                self._warn_of_unused(outputs, {name: x for name, x in tensors.items() if name != key})
        return tensors[key]

    def _choose(self, tensors: dict[Key, Tensor], outputs: Any) -> Key:
        fitting = [key for key, tensor in tensors.items() if len(tensors) == 1 or self.fits(tensor)]
        if self.output is not None:
            fitting = [self.output] * (self.output in tensors)
        elif "logits" in tensors:
            return "logits"
        if len(fitting) == 1:
            return fitting[0]
        if self.output is not None:
            fix = f"task.output={self.output} names none of its tensors"
        elif fitting:
            fix = f"Say which holds the predictions, as in +task.output={fitting[0]}, or write a task"
        else:
            fix = "No tensor has the predictions' shape: size the last layer by num_classes, or write a task"
        raise RequestError(f"The model returned {describe_outputs(outputs)}. {fix}.")

    def _warn_of_unused(self, outputs: Any, others: dict[Key, Tensor]) -> None:
        unused = [repr(key) for key, tensor in others.items() if self.fits(tensor)]
        unused += [repr(key) for key, x in parts_of(outputs).items() if find_losses(x)[0]]
        if unused and self.output is None:
            warn(
                f"The model also returns {some_of(unused)}, which the loss leaves out. To train on it, "
                "write a task. If that is meant, say so with +task.output=."
            )
