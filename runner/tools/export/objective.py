"""One forward and backward pass as a function of its tensors, for tracing and as the check's reference."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from runner.devices.torch_private import buffer_table, parameter_table
from runner.errors import RequestError
from runner.tasks import Task

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Pass:
    loss: Tensor
    predictions: Tensor
    # Every buffer as the pass left it.
    buffers: Tensors
    # Only weights that the loss depends on have an entry.
    gradients: Tensors


class Objective(nn.Module):
    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        # Only what the task trains becomes part of the program's state, under this name.
        trained = [task] if list(task.parameters(recurse=False)) else task.children()
        self.model, self.loss_function = model, nn.ModuleList(trained)
        self._task = (task,)  # In a tuple, so that torch does not register it as a submodule.

    def forward(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        (task,) = self._task
        outputs = task.run_model(self.model, inputs)
        loss = task.loss(outputs, targets)
        return loss * len(targets) if task.sums_gradients else loss, task.predict(outputs).detach()

    def state(self) -> Tensors:
        """All parameters and buffers. A tensor that several layers share appears once."""
        return dict([*self.named_parameters(), *self.named_buffers()])

    def run(self, state: Tensors, inputs: Tensor, targets: Tensor) -> Pass:
        """Compute the loss and the gradients with the tensors of `state`, without changing them."""
        with self._using(state | {name: state[name].clone() for name, _ in self.named_buffers()}):
            loss, predictions = self(inputs.clone(), targets)
            buffers = {name: buffer.detach() for name, buffer in self.named_buffers() if name in state}
        if not loss.requires_grad:
            raise RequestError("The loss depends on no weight that trains. Freeze fewer layers.")
        trained = {name: weight for name, weight in state.items() if weight.requires_grad}
        found = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
        gradients = {name: each for name, each in zip(trained, found, strict=True) if each is not None}
        return Pass(loss.detach(), predictions, buffers, gradients)

    @contextmanager
    def _using(self, state: Tensors) -> Iterator[None]:
        # torch.func.functional_call does not put back the tensors of a module that has two names.
        replacements = {id(own): state[name] for name, own in self.state().items()}
        tables = [table(module) for module in self.modules() for table in (parameter_table, buffer_table)]
        with ExitStack() as restore:
            for table in tables:
                restore.callback(table.update, dict(table))
                table.update({key: replacements[id(own)] for key, own in table.items() if own is not None})
            yield


def stored_name(name: str) -> str:
    """A tensor's name in the model's state_dict and in the program, given its name in the objective."""
    return name.removeprefix("model.")
