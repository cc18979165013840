"""What a metric is, and how one is made from a `_target_`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from runner.errors import RequestError
from runner.spec import Component, factories


class Metric(Protocol):
    """torchmetrics' interface. A metric sees all of an evaluation's batches, in order and on the CPU."""

    def reset(self) -> None: ...

    def update(self, predictions: Any, targets: Any, /) -> None: ...

    def compute(self) -> Any: ...


class OnAllRows:
    """Calls a function once, with the predictions and the targets of the whole evaluation."""

    def __init__(self, function: Callable[[Tensor, Tensor], Any]) -> None:
        self._function = function
        self._batches: list[tuple[Tensor, Tensor]] = []

    def reset(self) -> None:
        self._batches.clear()

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        if not (isinstance(predictions, Tensor) and isinstance(targets, Tensor)):
            raise RequestError(
                f"The metrics need two tensors, but the task gives {type(predictions).__name__} and "
                f"{type(targets).__name__}. Give it a method metric_inputs(self, outputs, targets)."
            )
        # A model that ends in squeeze() gives a last batch of one sample no dimension.
        self._batches.append((torch.atleast_1d(predictions), torch.atleast_1d(targets)))

    def compute(self) -> Any:
        return self._function(*map(_joined, zip(*self._batches, strict=True)))


def _joined(batches: tuple[Tensor, ...]) -> Tensor:
    """Sequences are padded to each batch's own length, so those of different batches are laid end to end."""
    is_ragged = len({batch.shape[1:] for batch in batches}) > 1
    return torch.cat([batch.flatten(0, 1) if is_ragged else batch for batch in batches])


def build_own_metric(component: Component, arguments: Mapping[str, Any]) -> Metric:
    """`arguments` are the task's `metric_arguments`."""
    factory = factories.offer(factories.resolve(component), **arguments)
    needed = factories.lacking(factory)
    if not inspect.isclass(factory.func) and len(needed) == 2:
        if needed[0] == "y_true":  # scikit-learn's order.
            return OnAllRows(lambda predictions, targets: factory(targets.numpy(), predictions.numpy()))
        return OnAllRows(factory)
    if needed:
        raise RequestError(
            f"'{component.target}' needs a value for {', '.join(needed)}. Add it to its entry in metrics."
        )
    try:
        metric: Metric = factory()
    except ValueError as error:
        raise RequestError(f"'{component.target}' refuses its arguments: {error}") from error
    if not all(callable(getattr(metric, method, None)) for method in ("reset", "update", "compute")):
        raise factories.wrong_kind(component, metric, "a metric with reset, update and compute")
    keep_local(metric)
    if "num_outputs" in arguments and hasattr(metric, "set_dtype"):
        metric.set_dtype(torch.float64)  # In the targets' own units, float32 would lose the errors.
    return metric


def keep_local(metric: object) -> None:
    """Each process's metric has seen every batch, so torchmetrics must not add the processes up."""
    for part in metric.modules() if isinstance(metric, nn.Module) else ():
        if hasattr(part, "distributed_available_fn"):
            vars(part)["distributed_available_fn"] = lambda: False
