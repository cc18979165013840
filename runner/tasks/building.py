"""From the settings to a Task, and to the data as that task needs it."""

import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from runner.data.loaded import Data
from runner.data.loaders.sampler import WHOLE, Shard
from runner.data.loading import load_data
from runner.devices import Device
from runner.devices.speedups import SpeedupFlags
from runner.errors import RequestError, UnsupportedError
from runner.spec import Component, Spec, factories
from runner.tasks import auto
from runner.tasks.base import Task
from runner.tasks.losses import build_loss_function, choose_loss


@dataclass(frozen=True)
class TaskChoice:
    """A task's class, which is known before the task can be built on the data."""

    name: str
    kind: type[Task]
    arguments: dict[str, Any]
    # Why `task=auto` chose it.
    reason: str | None = None


def named_task(spec: Spec) -> TaskChoice | None:
    """None for `task=auto`, which needs to see the data."""
    return None if factories.resolve(spec.task).func is auto.choose else _resolve(spec.task, spec)


def load_task_data(
    spec: Spec, device: Device, flags: SpeedupFlags, shard: Shard = WHOLE
) -> tuple[TaskChoice, Data]:
    if choice := named_task(spec):
        data = load_data(spec, device, flags, choice.kind.collate, shard, choice.kind.target_kind)
    else:
        data = load_data(spec, device, flags, Task.collate, shard, "auto")
        choice = _resolve(auto.choose(data.target_info), spec, getattr(data.target_info, "reason", None))
    needed, found = choice.kind.target_kind, data.target_info and data.target_info.kind
    if needed and found and needed != found:
        raise RequestError(
            f"task={choice.name} learns from {needed}, but dataset={spec.dataset.name} has {found}. "
            "Use task=auto."
        )
    if spec.balance == "sampling" and data.train.sampler.chances is None:
        raise RequestError("balance=sampling needs samples with classes or labels. Leave it out.")
    return choice, data


def build_task(spec: Spec, choice: TaskChoice, data: Data, device: torch.device) -> Task:
    factory = partial(choice.kind, **choice.arguments)
    offered = {
        **data.facts,
        "classes": data.classes or None,
        "label_counts": data.label_counts,
        "target_info": data.target_info,
    }
    offered = {name: value for name, value in offered.items() if value is not None}
    if loss := choose_loss(spec, choice.name, choice.kind, data):
        offered["loss_function"] = build_loss_function(loss, data.facts.get("num_classes", 0), device)
    built: Task = factories.call(spec.task, factory, **offered)
    if "training" not in vars(built):
        raise RequestError(
            f"'{spec.task.target}' is a torch module. Begin its __init__ with super().__init__()."
        )
    if spec.mixing and (reason := built.why_no_mixing()):
        raise RequestError(f"{spec.mixing[0]} cannot be used with task={choice.name}: {reason}.")
    built.loss_name = loss.name if loss else None
    return built.to(device)


def _resolve(task: Component, spec: Spec, reason: str | None = None) -> TaskChoice:
    factory, modality = factories.resolve(task), spec.dataset.task
    kind = factory.func
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise RequestError(f"'{task.target}' is not a task. Make it a subclass of runner.tasks.Task.")
    if kind.modality not in (None, modality):
        raise RequestError(
            f"task={task.name} is for {kind.modality}, but the dataset holds {modality}. Use task=auto."
        )
    if inspect.isabstract(kind):
        raise RequestError(f"'{task.target}' has no loss. Give it a method loss(self, outputs, targets).")
    if inspect.isfunction(inspect.getattr_static(kind, "collate")):
        raise RequestError(f"'{task.target}.collate' runs before the task is built. Make it a @staticmethod.")
    if spec.framework not in kind.frameworks:
        raise UnsupportedError(
            f"framework={spec.framework} cannot train task={task.name}, which "
            f"dataset={spec.dataset.name} is set up for. Use framework=torch."
        )
    return TaskChoice(task.name, kind, factory.keywords, reason)
