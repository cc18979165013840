"""From the settings `task` and `loss` to a Task."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from runner.data.loading import Data
from runner.errors import RequestError
from runner.spec import Component, factories
from runner.spec.trial import DEFAULT_LOSS
from runner.tasks import auto
from runner.tasks.base import Task

_PER_CLASS_ARGUMENTS = ("weight", "pos_weight")


@dataclass(frozen=True)
class TaskChoice:
    """A task's class, which the data needs to know of before the task can be built on that data."""

    name: str
    kind: type[Task]
    arguments: dict[str, Any]

    @property
    def collate(self) -> Callable[[list[Any]], Any] | None:
        return None if self.kind.needs_classes else self.kind.collate


def choose_task(task: Component, modality: str) -> TaskChoice:
    factory = factories.resolve(task)
    name, kind = auto.choose(modality) if factory.func is auto.choose else (task.name, factory.func)
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise RequestError(f"'{task.target}' is not a task. Make it a subclass of runner.tasks.Task.")
    if kind.modality not in (None, modality):
        raise RequestError(
            f"task={name} is for {kind.modality}, but the dataset holds {modality}. Use task=auto."
        )
    if inspect.isabstract(kind):
        raise RequestError(f"'{task.target}' has no loss. Give it a method loss(self, outputs, targets).")
    if inspect.isfunction(inspect.getattr_static(kind, "collate")):
        raise RequestError(f"'{task.target}.collate' runs before the task is built. Make it a @staticmethod.")
    return TaskChoice(name, kind, factory.keywords)


def build_task(
    task: Component, choice: TaskChoice, loss: Component, data: Data, device: torch.device
) -> Task:
    factory = partial(choice.kind, **choice.arguments)
    offered = {**data.facts, "classes": data.classes or None, "label_counts": data.label_counts}
    offered = {name: value for name, value in offered.items() if value is not None}
    if factories.takes(factory, "loss_function"):
        offered["loss_function"] = build_loss_function(loss, len(data.classes), device)
    elif loss.name != DEFAULT_LOSS["name"] or any(loss.arguments.values()):
        raise RequestError(
            f"task={choice.name} computes its own loss, so the settings of loss={loss.name} would do "
            "nothing. Leave them out, or give the task an argument loss_function."
        )
    built: Task = factories.call(task, factory, **offered)
    if "training" not in vars(built):
        raise RequestError(f"'{task.target}' is a torch module. Begin its __init__ with super().__init__().")
    return built.to(device)


def build_loss_function(loss: Component, classes: int, device: torch.device) -> Callable[..., Any]:
    factory = factories.resolve(loss)
    for key in _PER_CLASS_ARGUMENTS:
        if loss.is_torchs_own and isinstance(values := factory.keywords.get(key), list):
            if classes and len(values) != classes:
                raise RequestError(f"loss.{key} has {len(values)} values. Give one per class: {classes}.")
            factory.keywords[key] = torch.tensor(values, dtype=torch.float32, device=device)
    function = factories.offer(factory, num_classes=classes)
    # A function that still lacks its outputs and targets is the loss itself. Anything else builds it.
    if inspect.isclass(factory.func) or len(factories.lacking(function)) != 2:
        function = factories.call(loss, factory, num_classes=classes)
    if not callable(function):
        raise factories.wrong_kind(loss, function, "something to call with scores and labels")
    return function
