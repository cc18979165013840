"""Scoring: MLX computes the predictions, and the task scores them in torch as it does any others."""

from collections.abc import Callable, Hashable
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import mlx.core as mx
import torch
from torch import Tensor, nn

from runner.backends.base import Heartbeat
from runner.backends.mlx.arrays import Weights, to_mlx, to_torch
from runner.backends.mlx.exporting import tensors_in
from runner.backends.mlx.network import Function
from runner.backends.mlx.next_tokens import NextTokenNetwork, head_of
from runner.backends.mlx.randomness import drawing_from
from runner.backends.mlx.step import Step
from runner.backends.torch import untrained
from runner.data.loaders.loaders import Loader
from runner.devices.base import Device, shapes_of
from runner.devices.torch_private import tree_unflatten
from runner.tasks import Task
from runner.tasks.base import Observed, Untrained
from runner.tasks.chunked_loss import NextTokens


class Scored:
    """What an `Evaluator` takes in place of a PyTorch step."""

    def __init__(self, step: Step, host: Device, layout: torch.memory_format) -> None:
        self.model, self.device, self.layout = step.network.model, host, layout
        kind = _NextTokensOnMlx if isinstance(step.network, NextTokenNetwork) else _TaskOnMlx
        self.task, self._step = cast(Task, kind(step)), step

    def untrained(self, loader: Loader, loss: float, heartbeat: Heartbeat) -> Untrained:
        """The torch module must still have the first weights, as it does until some are saved."""
        step, model = self._step, self.model
        averages, others = step.averages, dict(step.others)
        try:
            trained = untrained.losses(self, loader, model, self.task, heartbeat)
            step.others = dict(others)
            step.averages = averages | {n: to_mlx(model.get_parameter(n)) for n in step.learned["weights"]}
            return untrained.compare(self, loader, loss, trained, model, self.task, heartbeat)
        finally:
            step.averages, step.others = averages, others


class _TaskOnMlx(nn.Module):
    """The task itself, but for `run_model`."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self._step = step
        self._predictors: dict[Hashable, tuple[Callable[..., Any], Any]] = {}
        self._calls = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_step"].network.task, name)

    def run_model(self, model: nn.Module, inputs: Any) -> Any:
        outputs, structure = self._predict(inputs)
        return tree_unflatten(list(map(_in_torch, outputs)), structure)

    def _predict(self, inputs: Any) -> tuple[list[Any], Any]:
        key = shapes_of([(inputs,)])
        if key not in self._predictors:
            predict, structure = self._step.network.predictor(inputs)
            self._predictors[key] = self._step.compiled(partial(_with_key, predict)), structure
        compiled, structure = self._predictors[key]
        self._calls += 1
        arrays = list(map(to_mlx, tensors_in(inputs)))
        outputs, changed = compiled(self._step.scored_weights, arrays, mx.random.key(self._calls))
        mx.eval(outputs, changed)
        # Such as a recurrent state, which goes on to the next batch.
        self._step.others |= {name: x for name, x in changed.items() if name not in self._step.averages}
        return outputs, structure


class _NextTokensOnMlx(_TaskOnMlx):
    """The head is much of a language model's work, so MLX does that too, for the last batch that it ran."""

    def run_model(self, model: nn.Module, inputs: Any) -> NextTokens:
        self._network = cast(NextTokenNetwork, self._step.network)
        outputs, _ = self._predict(inputs)
        self._head = head_of(outputs)
        states, weight, bias = map(_in_torch, outputs)
        return NextTokens(states, weight, bias, self._network.cap)

    def loss(self, outputs: NextTokens, targets: Tensor) -> Tensor:
        total = to_torch(self._network.summed_loss(self._head, to_mlx(targets)))
        return total / self._network.task.loss_denominator(targets).clamp_min(1)

    def observe_batch(self, outputs: NextTokens, targets: Tensor, samples: int) -> Observed:
        likeliest = to_torch(self._network.likeliest(self._head).astype(mx.int64))
        return self._network.task.observe(SimpleNamespace(likeliest=lambda: likeliest), targets)


def _in_torch(output: Any) -> Any:
    return to_torch(output).contiguous() if isinstance(output, mx.array) else output


def _with_key(
    predict: Function, weights: Weights, arrays: list[mx.array], key: mx.array
) -> tuple[list[Any], Weights]:
    """Some models draw random numbers even in evaluation."""
    with drawing_from(key):
        return predict(weights, arrays)
