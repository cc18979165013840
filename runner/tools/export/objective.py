"""One forward and backward pass as a function of its tensors. It is traced, and also run as the reference."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from runner.backends.torch.losses import Loss
from runner.errors import RequestError

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Pass:
    loss: Tensor
    predictions: Tensor
    # Every buffer as the pass left it.
    buffers: Tensors
    # Of the weights that the loss depends on.
    gradients: Tensors


class Objective(nn.Module):
    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.model, self.loss_function, self._loss = model, loss.module, loss

    def forward(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model(inputs)
        loss = self._loss(logits, targets)
        return loss * len(targets) if self._loss.sums else loss, logits.argmax(-1)

    def state(self) -> Tensors:
        """A tensor that several layers share is here once."""
        return dict([*self.named_parameters(), *self.named_buffers()])

    def run(self, state: Tensors, inputs: Tensor, targets: Tensor) -> Pass:
        """Leaves `state` as it is."""
        with self._holding(state | {name: state[name].clone() for name, _ in self.named_buffers()}):
            loss, predictions = self(inputs.clone(), targets)
            buffers = {name: buffer.detach() for name, buffer in self.named_buffers() if name in state}
        if not loss.requires_grad:
            raise RequestError("The loss depends on no weight that trains. Freeze fewer layers.")
        trained = {name: weight for name, weight in state.items() if weight.requires_grad}
        found = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
        gradients = {name: each for name, each in zip(trained, found, strict=True) if each is not None}
        return Pass(loss.detach(), predictions, buffers, gradients)

    @contextmanager
    def _holding(self, state: Tensors) -> Iterator[None]:
        # torch.func.functional_call does not put back the tensors of a module that has two names.
        instead = {id(own): state[name] for name, own in self.state().items()}
        tables: list[Any] = [table for part in self.modules() for table in (part._parameters, part._buffers)]
        with ExitStack() as restore:
            for table in tables:
                restore.callback(table.update, dict(table))
                table.update({key: instead[id(own)] for key, own in table.items() if own is not None})
            yield


def stored_name(name: str) -> str:
    """What the model's own state_dict, and so the program, calls a tensor of the objective."""
    return name.removeprefix("model.")
