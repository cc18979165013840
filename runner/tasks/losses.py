"""From the settings `loss` and `balance` to the function that a task is given."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from runner.data.loaded import Data
from runner.errors import RequestError
from runner.spec import Component, Spec, factories
from runner.spec.trial import DEFAULT_LOSS
from runner.tasks.base import Task

_PER_CLASS_ARGUMENTS = ("weight", "pos_weight")
_DEFAULTS = {"mse": "torch.nn.MSELoss", "bce": "torch.nn.BCEWithLogitsLoss"}


def is_untouched(loss: Component) -> bool:
    return loss.target == DEFAULT_LOSS["_target_"] and not any(loss.arguments.values())


def choose_loss(spec: Spec, task_name: str, task: type[Task], data: Data) -> Component | None:
    """None if the task computes its own."""
    loss = spec.loss
    if not factories.takes(task, "loss_function"):
        if not is_untouched(loss) or spec.balance == "weights":
            setting = "balance=weights" if is_untouched(loss) else f"the settings of loss={loss.name}"
            raise RequestError(
                f"task={task_name} computes its own loss, so {setting} would do nothing. "
                "Leave that out, or give the task an argument loss_function."
            )
        return None
    if task.default_loss in _DEFAULTS and loss.target == DEFAULT_LOSS["_target_"]:
        if not is_untouched(loss):
            raise RequestError(
                f"Cross-entropy and its settings are for classes, not for task={task_name}. "
                f"Leave them out, or use loss={task.default_loss}."
            )
        loss = Component.model_validate({"name": task.default_loss, "_target_": _DEFAULTS[task.default_loss]})
    return _balanced(loss, data) if spec.balance == "weights" else loss


def build_loss_function(loss: Component, classes: int, device: torch.device) -> Callable[..., Any]:
    factory = factories.resolve(loss)
    for key in _PER_CLASS_ARGUMENTS:
        if loss.is_torchs_own and isinstance(values := factory.keywords.get(key), list):
            # One pos_weight serves a single logit for two classes.
            if classes and len(values) != classes and (key, len(values)) != ("pos_weight", 1):
                raise RequestError(f"loss.{key} has {len(values)} values. Give one per class: {classes}.")
            factory.keywords[key] = torch.tensor(values, dtype=torch.float32, device=device)
    function = factories.offer(factory, num_classes=classes)
    # A function that still lacks its outputs and targets is the loss itself. Anything else builds it.
    if inspect.isclass(factory.func) or len(factories.lacking(function)) != 2:
        function = factories.call(loss, factory, num_classes=classes)
    if not callable(function):
        raise factories.wrong_kind(loss, function, "something to call with scores and labels")
    return function


def mean_loss(
    function: Callable[..., Any], outputs: torch.Tensor, targets: torch.Tensor, sums: bool
) -> torch.Tensor:
    """The mean over the samples, however the function reduces."""
    loss = function(outputs, targets)
    if not isinstance(loss, torch.Tensor):
        raise RequestError(f"The loss returned {type(loss).__name__}. Have it return one tensor.")
    return loss / len(targets) if sums else loss.mean() if loss.ndim else loss


def _balanced(loss: Component, data: Data) -> Component:
    """Weights under which every class counts the same in all, or each label's positives as its negatives."""
    shares = data.train_shares
    if shares is None or data.target_info is None:
        raise RequestError("balance=weights needs samples with classes or labels. Leave it out.")
    factory = factories.resolve(loss)
    is_binary = factories.takes(factory, "pos_weight") or data.target_info.kind == "labels"
    key = "pos_weight" if is_binary else "weight"
    if not factories.takes(factory, key) or loss.arguments.get(key) is not None:
        raise RequestError(
            f"balance=weights sets loss.{key}, which loss={loss.name} lacks or has already. "
            "Use balance=sampling."
        )
    weights = (1 - shares) / shares if is_binary else 1 / (shares * shares.count_nonzero())
    return loss.model_copy(update={key: weights.where(shares > 0, 1).tolist()})
