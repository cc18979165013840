"""`task=auto`. The data's targets decide first, and then the model, if it computes a loss of its own."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from runner.data.sample_formats import describe
from runner.errors import RequestError
from runner.records.targets import TargetInfo
from runner.spec import Component
from runner.tasks.base import Task
from runner.tasks.calling import needs_targets
from runner.tasks.model_loss import BY_MODEL, ModelLoss, NoLossError

_BY_KIND = {
    "classes": "classification.Classification",
    "numbers": "regression.Regression",
    "labels": "multilabel.Multilabel",
    "masks": "segmentation.Segmentation",
    "tokens": "language_model.LanguageModel",
}


def choose(target_info: TargetInfo | None) -> Component:
    """The task that learns such targets. Without any, only the model can know what to learn."""
    target = _BY_KIND[target_info.kind] if target_info else "model_loss.ModelLoss"
    return Component.model_validate({"name": target.partition(".")[0], "_target_": f"runner.tasks.{target}"})


def reconsider(
    name: str,
    kind: type[Task],
    model: nn.Module,
    build: Callable[[type[Task]], Any],
    run: Callable[[Task], Any],
    batch: int,
) -> type[Task]:
    """The task to use in place of `kind`. `run` gives a task's outputs for a few samples."""
    candidate = BY_MODEL.get(kind, ModelLoss)
    task = build(candidate)
    try:
        result = run(task)
    except NoLossError as error:
        if kind is ModelLoss:
            raise RequestError(_cannot_tell(task, error)) from None
        if error.took_targets == "required":
            raise
        return kind
    except RequestError:
        raise
    except Exception:  # The model may insist on its batch size or its device. The first step will tell.
        return candidate if kind is ModelLoss or needs_targets(model, task.sample_format) else kind
    if candidate is ModelLoss:
        return ModelLoss
    if batch == 1 and isinstance(result.outputs, Tensor):
        raise RequestError(
            "The model returns a single number, which with batch=1 could be its loss or its prediction. "
            f"Add task=model_loss or task={name}."
        )
    if not task.has_predictions(result.outputs):
        return ModelLoss
    if not result.took_targets:
        raise RequestError(
            "The model returns predictions, and also a loss that has not seen the targets. Add "
            f"task={name} to train on the first, task=model_loss to train on the second, "
            "or write a task that adds them up."
        )
    return candidate


def _cannot_tell(task: Task, error: NoLossError) -> str:
    format = task.sample_format
    if format and format.target is None:
        samples, fix = f"A sample {describe(format)}", "Name the target with +dataset.target=, or write"
    else:
        samples, fix = "The targets are neither classes nor rows of numbers", "Write"
    return (
        f"task=auto cannot tell what to learn. {samples}, and the model returned {error.returned}, "
        f"which holds no loss. {fix} a task of your own: see docs/own-task.md."
    )
