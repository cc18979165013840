"""A model as MLX functions of its weights. This one is translated from torch."""

import random
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from runner.backends.mlx.arrays import Weights
from runner.backends.mlx.autograd_mode import HAS_HOOK, lost
from runner.backends.mlx.exporting import autocast, contiguous, export, tensors_in
from runner.backends.mlx.program import Program
from runner.backends.torch.activations.blocks import find_blocks, named_blocks
from runner.backends.torch.model_state import Snapshot
from runner.data.loaders.samples import keeping_generators
from runner.devices.base import shapes_of
from runner.devices.torch_private import has_gradient_hooks
from runner.errors import UnsupportedError
from runner.tasks import Task

# From the weights and the arrays of a batch, to the outputs and the buffers that have changed.
Function = Callable[[Weights, Sequence[mx.array]], tuple[list[Any], Weights]]

_MAX_SHAPES = 40
DRAWS_ON_HOST = "draws from Python's or NumPy's generator"


class Network:
    def __init__(self, model: nn.Module, task: Task, dtype: torch.dtype) -> None:
        self.model, self.task, self.dtype = model, task, dtype
        self._blocks: dict[str, str] = {}
        self._objectives: dict[Hashable, Function] = {}

    def recompute(self, patterns: Sequence[str] | None) -> list[str]:
        """Recompute the blocks that a PyTorch trial would. Returns their names."""
        blocks = named_blocks(self.model, patterns) if patterns else find_blocks(self.model)
        paths = {layer: path for path, layer in self.model.named_modules()}
        for block in blocks:
            layers = [list(block.module.children())[n] for n in block.span] if block.span else [block.module]
            self._blocks |= {paths[layer]: block.name for layer in layers}
        return [block.name for block in blocks]

    def objective(self, inputs: Any, targets: Any) -> Function:
        """The loss of a batch of these shapes. Its arrays are the tensors in `inputs` and `targets`."""
        shapes = shapes_of([(inputs, targets)])
        if shapes not in self._objectives:
            if self.translations >= _MAX_SHAPES:
                raise UnsupportedError(
                    f"The batches have more than {_MAX_SHAPES} shapes, and each needs its own translation to "
                    "MLX. Pad the samples to one length, or use framework=torch."
                )
            self._objectives[shapes] = self._translate_objective(inputs, targets)
        return self._objectives[shapes]

    @property
    def translations(self) -> int:
        return len(self._objectives)

    def predictor(self, inputs: Any) -> tuple[Function, Any]:
        """The predictions for a batch of these shapes, and the structure of their nest."""
        with autocast(self.dtype):
            program = Program(export(self.model, self._predict, [inputs]), self.model)
        return program, program.output_structure

    def rehearse(self, inputs: Any, targets: Any) -> set[str]:
        """Run it in torch, to find what a graph would lose. Returns the weights that get a gradient."""
        model, before = self.model, Snapshot(self.model)
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}

        def run() -> tuple[list[Tensor], bool]:
            with keeping_generators(), autocast(self.dtype):
                generators = host_generators()
                outputs = tensors_in(self.traced(*contiguous((inputs, targets))))
                return outputs, generators != host_generators()

        (outputs, draws), reassigned = run(), before.reassigned()
        # With its buffers as they were, only state that is kept elsewhere can change the outputs.
        _set_buffers(model, buffers)
        repeats = all(map(partial(torch.allclose, equal_nan=True), outputs, run()[0]))
        before.restore()
        steps = _backward_steps(outputs)
        own = next((type(step).__name__ for step in steps if isinstance(step, BackwardCFunction)), None)
        losses = {
            DRAWS_ON_HOST: draws,
            f"assigns to {reassigned} as it runs": reassigned and reassigned not in buffers,
            "keeps state outside its buffers, or in one that grows": not repeats,
            f"has a backward pass of its own, {own}": own,
            HAS_HOOK: has_gradient_hooks(model),
        }
        if what := next((what for what, is_so in losses.items() if is_so), None):
            raise lost(what)
        reached = {getattr(step, "variable", None) for step in steps} | set(outputs)
        return {name for name, parameter in model.named_parameters() if parameter in reached}

    def traced(self, inputs: Any, targets: Any) -> Any:
        """What the graph of a training step computes."""
        return self.loss_in_torch(inputs, targets)

    def loss_in_torch(self, inputs: Any, targets: Any) -> Tensor:
        outputs = self.task.run_model(self.model, inputs)
        with autocast(torch.float32):
            return self.task.loss(outputs, targets)

    def _translate_objective(self, inputs: Any, targets: Any) -> Function:
        with autocast(self.dtype):
            return Program(export(self.model, self.traced, [inputs, targets]), self.model, self._blocks)

    def _predict(self, inputs: Any) -> Any:
        return self.task.predictions_in(self.task.run_model(self.model, inputs))


@torch.no_grad()
def _set_buffers(model: nn.Module, values: dict[str, Tensor]) -> None:
    for name, buffer in model.named_buffers():
        if (value := values.get(name, buffer)).shape == buffer.shape and not value.equal(buffer):
            buffer.copy_(value)


def host_generators() -> tuple[object, ...]:
    return random.getstate(), *(np.asarray(part).tobytes() for part in np.random.get_state())


def _backward_steps(outputs: list[Tensor]) -> set[Any]:
    steps, waiting = set(), [output.grad_fn for output in outputs]
    while waiting:
        if (step := waiting.pop()) is not None and step not in steps:
            steps.add(step)
            waiting += [following for following, _ in step.next_functions]
    return steps
