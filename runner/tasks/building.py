"""From the settings to a Task, and to the data as that task needs it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from runner.data.loaded import Data
from runner.data.loaders.collating_loader import NestLoader
from runner.data.loaders.sampler import WHOLE, Shard
from runner.data.loading import load_data
from runner.devices import Device
from runner.devices.speedups import SpeedupFlags
from runner.errors import RequestError, UnsupportedError
from runner.spec import Component, Spec, factories
from runner.tasks import auto
from runner.tasks.base import Task
from runner.tasks.calling import may_compute_loss, needs_targets
from runner.tasks.causal_lm import CausalLanguageModel
from runner.tasks.language_model import LanguageModel
from runner.tasks.losses import build_loss_function, choose_loss, is_untouched
from runner.tasks.model_loss import BY_MODEL, ModelLoss
from runner.tasks.own_loss import OwnLoss, task_of
from runner.tasks.supervised import Supervised

# The keys of `task` that are the runner's, and the tasks that have a use for each.
_SETTINGS = {"output": Supervised, "denominator": OwnLoss}


@dataclass
class TaskChoice:
    """A task's class, which is known before the task can be built on the data."""

    name: str
    kind: type[Task]
    arguments: dict[str, Any]
    # Whether `task=auto` made the choice, which the model may then still change.
    is_automatic: bool = False
    # Why it was chosen, and what else was chosen for the user.
    remarks: list[str] = field(default_factory=list)

    @property
    def reason(self) -> str | None:
        return "; ".join(self.remarks) or None

    def remark(self, remark: str) -> None:
        if remark not in self.remarks:
            self.remarks.append(remark)


def named_task(spec: Spec) -> TaskChoice | None:
    """None for `task=auto`, which needs to see the data."""
    return None if _factory(spec.task).func is auto.choose else _resolve(spec.task, spec)


def load_task_data(
    spec: Spec, device: Device, flags: SpeedupFlags, shard: Shard = WHOLE
) -> tuple[TaskChoice, Data]:
    if choice := named_task(spec):
        data = load_data(spec, device, flags, choice.kind.collate, shard, choice.kind.target_kind)
    else:
        data = load_data(spec, device, flags, Task.collate, shard, "auto")
        choice = replace(_resolve(auto.choose(data.target_info), spec), is_automatic=True)
        if data.target_info and data.target_info.reason:
            choice.remark(data.target_info.reason)
    if not spec.trains_torch_module and isinstance(data.train, NestLoader):
        raise UnsupportedError(
            f"framework={spec.framework} needs samples of one array and one label. Use framework=torch."
        )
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
    built.loss_name = loss.name if loss and not isinstance(built, OwnLoss) else None
    built.sample_format, built.remark = data.input_format.samples, choice.remark
    for key, value in _settings(spec.task).items():
        if not (isinstance(built, _SETTINGS[key]) or choice.is_automatic):
            raise RequestError(f"task={choice.name} has no use for task.{key}. Leave it out.")
        is_function = key == "denominator" and value not in (None, "samples")
        setattr(built, key, factories.named_function("task.denominator", value) if is_function else value)
    return built.to(device)


def let_model_decide(
    spec: Spec, choice: TaskChoice, data: Data, model: nn.Module, run: Callable[[Task], Any]
) -> bool:
    """If the model computes its own loss, change an automatic choice to suit. Returns whether it changed."""
    if not choice.is_automatic:
        return False
    # Running a model could disturb it, so that is done only where it may be of use.
    format = data.input_format.samples
    is_possible = may_compute_loss(model, format) if choice.kind in BY_MODEL else needs_targets(model, format)
    if not (
        choice.kind is ModelLoss or (is_possible and is_untouched(spec.loss) and spec.balance != "weights")
    ):
        return False

    def build(kind: type[Task]) -> Task:
        unmixed = spec.model_copy(update=dict.fromkeys(spec.mixing, 0))
        return build_task(unmixed, replace(choice, kind=kind, remarks=[]), data, torch.device("cpu"))

    kind, before = auto.reconsider(choice.name, choice.kind, model, build, run, spec.batch), choice.kind
    choice.kind = kind
    if kind is ModelLoss:
        choice.name, choice.remarks = "model_loss", []
    return kind is not before


def _settings(task: Component) -> dict[str, Any]:
    return factories.runners_arguments(task, tuple(_SETTINGS))


def _factory(task: Component) -> partial[Any]:
    return factories.resolve(task, without=tuple(_settings(task)))


def _resolve(task: Component, spec: Spec) -> TaskChoice:
    factory, modality = _factory(task), spec.dataset.task
    kind = task_of(factory.func) if inspect.isfunction(factory.func) else factory.func
    kind = CausalLanguageModel if kind is LanguageModel and spec.model.hf else kind
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise RequestError(
            f"'{task.target}' is not a task. Make it a function of the model and a batch, "
            "or a subclass of runner.tasks.Task."
        )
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
    return TaskChoice(task.name, kind, factory.keywords)
