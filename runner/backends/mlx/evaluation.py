"""Scoring: MLX computes the predictions, and the task scores them in torch as it does any others."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, cast

import mlx.core as mx
import torch
from torch import nn

from runner.backends.mlx.arrays import Weights, to_mlx, to_torch
from runner.backends.mlx.exporting import tensors_in
from runner.backends.mlx.network import Function
from runner.backends.mlx.randomness import drawing_from
from runner.backends.mlx.step import Step
from runner.devices.base import Device, shapes_of
from runner.devices.torch_private import tree_unflatten
from runner.tasks import Task


class Scored:
    """What an `Evaluator` takes in place of a PyTorch step."""

    def __init__(self, step: Step, host: Device, layout: torch.memory_format) -> None:
        self.model, self.device, self.layout = step.network.model, host, layout
        self.task = cast(Task, _TaskOnMlx(step))


class _TaskOnMlx:
    """The task itself, but for `run_model`."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._predictors: dict[Hashable, tuple[Callable[..., Any], Any]] = {}
        self._calls = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._step.network.task, name)

    def run_model(self, model: nn.Module, inputs: Any) -> Any:
        key = shapes_of([(inputs,)])
        if key not in self._predictors:
            predict, structure = self._step.network.predictor(inputs)
            self._predictors[key] = self._step.compiled(partial(_with_key, predict)), structure
        compiled, structure = self._predictors[key]
        self._calls += 1
        outputs = compiled(
            self._step.weights, list(map(to_mlx, tensors_in(inputs))), mx.random.key(self._calls)
        )
        mx.eval(outputs)
        return tree_unflatten(
            [to_torch(x).contiguous() if isinstance(x, mx.array) else x for x in outputs], structure
        )


def _with_key(predict: Function, weights: Weights, arrays: list[mx.array], key: mx.array) -> list[Any]:
    """Some models draw random numbers even in evaluation."""
    with drawing_from(key):
        return predict(weights, arrays)[0]
