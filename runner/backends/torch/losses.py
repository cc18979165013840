"""The loss, in a form that lets passes of any size add up to the loss of their whole step."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.devices import Device
from runner.devices.speedups import SpeedupFlags
from runner.errors import RequestError
from runner.spec import Component, factories

# These hold each score against a target of its own, so they are given the labels one-hot.
_ELEMENTWISE = (
    nn.BCELoss,
    nn.BCEWithLogitsLoss,
    nn.HuberLoss,
    nn.KLDivLoss,
    nn.L1Loss,
    nn.MSELoss,
    nn.MultiLabelSoftMarginLoss,
    nn.SmoothL1Loss,
)
_PER_CLASS = ("weight", "pos_weight")


class Loss:
    def __init__(self, function: Callable[[Tensor, Tensor], Any], classes: int, device: Device) -> None:
        self.function, self._classes = function, classes
        # What the function holds for torch: weights to train, buffers, and a mode.
        self.module = nn.ModuleList([function] if isinstance(function, nn.Module) else [])
        device.place(self.module)
        options = function.keywords if isinstance(function, partial) else getattr(function, "__dict__", {})
        self.sums = options.get("reduction") == "sum"
        # What each class adds to the divisor of the mean; None where each adds 1.
        self.class_weights: Tensor | None = None
        if type(function) in (nn.CrossEntropyLoss, nn.NLLLoss) and options["reduction"] == "mean":
            self._divide_by_weights(function, device)
        self.is_plain_cross_entropy = type(function) is nn.CrossEntropyLoss and (
            function.label_smoothing,
            function.weight,
            self.sums,
        ) == (0, None, False)

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The mean over samples, or over tokens. Call it outside autocast, where MPS would round it."""
        self._check(logits, targets)
        scores, labels = logits.float().flatten(0, -2), targets.flatten()
        if isinstance(self.function, _ELEMENTWISE):
            labels = torch.zeros_like(scores).scatter_(1, labels[:, None], 1.0)
        loss = self.function(scores, labels)
        if not isinstance(loss, Tensor):
            raise RequestError(f"The loss returned {type(loss).__name__}. Have it return one tensor.")
        if self.class_weights is not None:
            return loss / self.weight_of(targets)
        if self.sums:
            return loss / len(targets)
        return loss.mean() if loss.ndim else loss

    def weight_of(self, targets: Tensor) -> Tensor:
        """Never 0, so that it cancels even for a pass whose labels all weigh nothing."""
        assert self.class_weights is not None
        return self.class_weights[targets].sum().clamp_min(1e-12)

    def state_dict(self) -> dict[str, Any]:
        return dict(self.function.state_dict()) if hasattr(self.function, "state_dict") else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if hasattr(self.function, "load_state_dict"):
            self.function.load_state_dict(state)

    def _divide_by_weights(self, function: Any, device: Device) -> None:
        ignores = 0 <= function.ignore_index < self._classes
        if function.weight is None and not ignores:
            return
        weights = (
            torch.ones(self._classes) if function.weight is None else function.weight.to("cpu", copy=True)
        )
        if ignores:
            weights[function.ignore_index] = 0
        self.class_weights = weights.to(device.torch)
        self.function = copy.copy(function)
        self.function.reduction = "sum"

    def _check(self, logits: object, targets: Tensor) -> None:
        if not isinstance(logits, Tensor):
            raise RequestError(
                f"The model returned {type(logits).__name__}, not one tensor of scores. "
                "Have forward() return the logits alone, or wrap the model in one that does."
            )
        if logits.shape[:-1] != targets.shape or logits.shape[-1] < self._classes:
            raise RequestError(
                f"The model returned shape {tuple(logits.shape)}, but a score for each of {self._classes} "
                f"classes needs {(*targets.shape, self._classes)}. Size its last layer by num_classes."
            )


def build_loss(component: Component, classes: int, device: Device, flags: SpeedupFlags) -> Loss:
    factory = factories.resolve(component)
    for key in _PER_CLASS:
        if component.target.startswith("torch.") and isinstance(values := factory.keywords.get(key), list):
            if len(values) != classes:
                raise RequestError(f"loss.{key} has {len(values)} values. Give one per class: {classes}.")
            factory.keywords[key] = torch.tensor(values, dtype=torch.float32, device=device.torch)
    function = factories.offer(factory, num_classes=classes)
    # A function that still lacks its scores and labels is the loss itself. Anything else builds it.
    if inspect.isclass(factory.func) or len(factories.lacking(function)) != 2:
        function = factories.call(component, factory, num_classes=classes)
    if not callable(function):
        raise factories.wrong_kind(component, function, "something to call with scores and labels")
    if not component.target.startswith("torch.") and not flags.asked["cuda_graph"]:
        flags.leave_out("cuda_graph", "a graph would freeze any Python state of your loss")
    return Loss(function, classes, device)
