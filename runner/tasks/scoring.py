"""The scores that the settings add to a task's own, and the one that ranks trials."""

import importlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from runner.common.text import did_you_mean
from runner.devices.torch_private import tree_map
from runner.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from runner.errors import RequestError
from runner.records.result import Monitor
from runner.spec import Spec, factories
from runner.spec.objective import OBJECTIVES
from runner.spec.scores import KNOWN_SCORES, ScoreName, unsuitable
from runner.spec.task_traits import TargetKind
from runner.tasks.base import Score, Task
from runner.tasks.metric import Metric, build_own_metric


def import_metrics(spec: Spec, task: type[Task]) -> None:
    """Call it before the memory's baseline is taken, or the libraries would count as the model's."""
    for component in spec.own_metrics:
        factories.resolve(component)
    if _names_to_add(spec, task):
        importlib.import_module("runner.tasks.named_metrics")


class Scoring:
    """An evaluation calls `reset`, then `update` for each of this process's batches, then `complete`."""

    def __init__(self, spec: Spec, task: Task, process_group: ProcessGroup = SINGLE_PROCESS) -> None:
        self._task, self._process_group = task, process_group
        self._wanted = _wanted(spec)
        self._metrics: dict[str, Metric] = {}
        self._arguments = task.metric_arguments()
        for name in _names_to_add(spec, type(task)):
            self._add_named(name, is_listed=name in spec.named_metrics)
        self._own = [component.name for component in spec.own_metrics]
        for component in spec.own_metrics:
            self._metrics[component.name] = build_own_metric(component, self._arguments)
        self.monitor = self._choose_monitor(spec.monitor)

    @property
    def has_metrics(self) -> bool:
        """If so, `update` reads each batch back from the device."""
        return bool(self._metrics)

    def reset(self) -> None:
        for metric in self._metrics.values():
            metric.reset()

    def update(self, outputs: Any, targets: Any) -> None:
        if not self._metrics:
            return
        predictions, targets = self._task.metric_inputs(outputs, targets)
        if all(getattr(metric, "needs_only_answers", False) for metric in self._metrics.values()):
            # A probability for every class of every pixel or token would be slow to move.
            predictions = predictions.argmax(1) if predictions.ndim > targets.ndim else predictions
        self._share(tree_map(_on_cpu, (predictions, targets)))

    def finish_batches(self) -> None:
        """Take the batches that other processes still have. Call it before any other exchange with them."""
        while self._metrics and self._share(None):
            pass

    def complete(self, score: Score) -> Score:
        """The task's score with the metrics added."""
        values = dict(score.values)
        for name, metric in self._metrics.items():
            if name in self._own and name in values:
                raise RequestError(f"The task has a score called '{name}'. Give the metric another name.")
            if name not in values:
                values |= self._numbers(name, metric.compute())
        self.reset()
        for name, setting in self._wanted.items():
            if name not in values:
                hint = did_you_mean(name, values) or f" Choose from {', '.join(values)}."
                raise RequestError(f"{setting} is not among the task's scores.{hint}")
        leading = {name: values[name] for name in ("loss", self.monitor.name)}
        return replace(score, values=leading | values)

    def _share(self, batch: tuple[Any, Any] | None) -> bool:
        """Update the metrics with a batch from each process that has one. Returns whether any had."""
        batches = [each for each in self._process_group.all_gather(batch) if each is not None]
        for predictions, targets in batches:
            for metric in self._metrics.values():
                metric.update(predictions, targets)
        return bool(batches)

    def _add_named(self, name: str, is_listed: bool) -> None:
        """A name that `metrics` does not list may be among the task's own scores, still unknown."""
        from runner.tasks.named_metrics import build_named_metric

        task, kind = self._task, self._kind()
        has_arguments = kind == "numbers" or "task" in self._arguments
        if kind in KNOWN_SCORES[name].added_for and has_arguments:
            if is_listed or self._arguments:
                self._metrics[name] = build_named_metric(name, self._arguments)
        elif _is_built_in(type(task)) or (is_listed and self._arguments and KNOWN_SCORES[name].added_for):
            raise RequestError(unsuitable(name, kind))
        elif is_listed and KNOWN_SCORES[name].added_for:
            raise RequestError(
                f"{name} needs to know the classes. Give {type(task).__name__} a method metric_arguments() "
                'that returns, for example, {"task": "multiclass", "num_classes": 10}.'
            )
        elif is_listed:
            self._wanted[name] = name

    def _kind(self) -> TargetKind:
        by_arguments: dict[object, TargetKind] = {
            "binary": "classes",
            "multiclass": "classes",
            "multilabel": "labels",
        }
        return self._task.target_kind or by_arguments.get(self._arguments.get("task"), "numbers")

    def _choose_monitor(self, setting: str | None) -> Monitor:
        task = self._task
        score = ScoreName.parse(setting or task.monitor)
        directions = (
            score.stated_direction,
            task.higher_is_better if score.name == task.monitor else None,
            getattr(self._metrics.get(score.name), "higher_is_better", None),
            score.higher_is_better,
        )
        for higher_is_better in directions:
            if higher_is_better is not None:
                return Monitor(name=score.name, higher_is_better=higher_is_better)
        raise RequestError(
            f"It is not known whether a higher {score.name} is better. Check the name, and write "
            f"monitor=max:{score.name} or monitor=min:{score.name}."
        )

    def _numbers(self, name: str, value: Any) -> Iterator[tuple[str, float]]:
        if isinstance(value, Mapping):  # Such as mean average precision, which lists the classes too.
            for key, each in value.items():
                if torch.as_tensor(each).numel() == 1:
                    yield (key if f"{key}_".startswith(f"{name}_") else f"{name}_{key}"), float(each)
            return
        numbers = torch.as_tensor(value, dtype=torch.float64)
        if numbers.numel() not in (1, self._arguments.get("num_outputs")):
            raise RequestError(
                f"The metric {name} gave {numbers.numel()} numbers. Have it give one, as average=macro does."
            )
        yield name, float(numbers.mean())


def _wanted(spec: Spec) -> dict[str, str]:
    """The scores that other settings rely on, each with that setting."""
    settings = {
        "monitor": spec.monitor,
        "objective": None if spec.objective in OBJECTIVES else spec.objective,
    }
    return {ScoreName.parse(given).name: f"{key}={given}" for key, given in settings.items() if given}


def _names_to_add(spec: Spec, task: type[Task]) -> list[str]:
    own = [component.name for component in spec.own_metrics]
    return [
        name
        for name in dict.fromkeys([*spec.named_metrics, *_wanted(spec)])
        if name in KNOWN_SCORES
        and name not in ("loss", task.monitor, *own)
        and not (_is_built_in(task) and task.target_kind in KNOWN_SCORES[name].built_into)
    ]


def _is_built_in(task: type[Task]) -> bool:
    return task.__module__.startswith("runner.")


def _on_cpu(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    is_half = leaf.dtype in (torch.float16, torch.bfloat16)
    # A copy even on the CPU, since a model may write its next outputs to the same tensor.
    return leaf.detach().to("cpu", torch.float32 if is_half else leaf.dtype, copy=True)
