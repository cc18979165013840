"""Tasks whose loss the user's code computes, in a function or in the model."""

import inspect
from abc import ABC
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from runner.errors import RequestError
from runner.tasks.base import Observed, Task
from runner.tasks.calling import call_model
from runner.tasks.outputs import WithLoss, describe_outputs


class WithTargets(NamedTuple):
    """Inputs of which a loss is wanted. Given bare inputs, `run_model` only predicts."""

    inputs: Any
    targets: Any


class OwnLoss(Task, ABC):
    """`run_model` returns a `WithLoss`."""

    takes_bare_inputs = True
    # What the loss is a mean over, as `task.denominator` gives it. None if that is not known.
    denominator: Callable[[Any], Any] | Literal["samples"] | None = None

    def loss(self, outputs: WithLoss, targets: Any) -> Tensor:
        return outputs.loss.float() if outputs.loss.dtype.itemsize < 4 else outputs.loss

    def loss_denominator(self, targets: Any) -> Tensor:
        assert callable(self.denominator)
        return torch.as_tensor(self.denominator(targets))

    def why_no_mixing(self) -> str | None:
        return "a loss of your own may not take mixed targets"

    @property
    def is_weighted(self) -> bool:
        return callable(self.denominator)

    @property
    def guesses_denominator(self) -> bool:
        return self.denominator is None


class ScoredByBatch(OwnLoss, ABC):
    """The scores come with the loss, and are averaged as it is."""

    def predict(self, outputs: Any) -> Any:
        return outputs.outputs if isinstance(outputs, WithLoss) else outputs

    def observe_batch(self, outputs: WithLoss, targets: Any, samples: int) -> Observed:
        place = partial(torch.as_tensor, dtype=torch.float32, device=outputs.loss.device)
        weight = place(self.loss_denominator(targets) / samples if self.is_weighted else 1)
        observed = {}
        for name, value in outputs.scores.items():
            if not isinstance(value, Tensor | int | float) or place(value).shape not in ((), (samples,)):
                raise RequestError(
                    f"The score '{name}' must be the batch's mean, or have a value for each sample."
                )
            # A batch's mean counts by its denominator, and a sample's own value counts once.
            weights = (place(1) if place(value).ndim else weight).expand(samples)
            observed[name] = torch.stack([place(value).where(weights > 0, 0) * weights, weights], dim=1)
        return observed

    def scores(self, observed: Observed) -> dict[str, float]:
        sums = {name: rows.double().sum(0) for name, rows in observed.items()}
        return {name: float(total / weight) for name, (total, weight) in sums.items()}


class FunctionTask(ScoredByBatch):
    """A function of the model and a batch. `task_of` makes the subclass for one."""

    function: ClassVar[Callable[..., Any]]

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        # As attributes, modules among them are trained and follow the device.
        self.parts = nn.ModuleDict({name: x for name, x in arguments.items() if isinstance(x, nn.Module)})
        self._compute = partial(type(self).function, **arguments)

    def split(self, batch: Any) -> tuple[Any, Any]:
        return WithTargets(batch, None), batch

    def run_model(self, model: nn.Module, inputs: Any) -> Any:
        if not isinstance(inputs, WithTargets):
            return call_model(model, inputs, self.sample_format)
        given = returned = self._compute(model, inputs.inputs)
        if isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Mapping):
            returned = {**returned[1], "loss": returned[0]}
        scores = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
        loss = scores.pop("loss", None)
        if not isinstance(loss, Tensor) or loss.ndim:
            raise RequestError(
                f"{type(self).__name__} returned {describe_outputs(given)}. Have it return the batch's mean "
                "loss as a tensor, alone or with a dict of scores."
            )
        return WithLoss(loss, scores)

    def metric_inputs(self, outputs: Any, targets: Any) -> tuple[Any, Any]:
        raise RequestError(
            f"metrics needs the model's outputs, which stay inside {type(self).__name__}. "
            "Have it return the scores with its loss, or write the task as a class."
        )


def task_of(function: Callable[..., Any]) -> type[Task]:
    """The class bears the function's name, and takes its arguments after the first two."""
    parameters = list(inspect.signature(function).parameters.values())
    if len(parameters) < 2:
        raise RequestError(
            f"A task that is a function takes the model and a batch, but {function.__name__} does not."
        )
    members = {
        "function": staticmethod(function),
        "__module__": function.__module__,
        "__signature__": inspect.Signature(parameters[2:]),
    }
    return type(function.__qualname__, (FunctionTask,), members)
