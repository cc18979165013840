"""Finding the predictions, or the loss, among what a model returns."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from torch import Tensor

from runner.common.text import some_of
from runner.errors import RequestError
from runner.records.sample_format import Key

# How a model took the targets. None if it did not.
Taken = Literal["required", "optional", "in the batch"] | None

_TOTAL_NAMES = ("loss", "total_loss", "loss_total", "total")


class WithLoss(NamedTuple):
    """What the user's own code computed of a batch."""

    loss: Tensor
    # Each is a mean over the batch, or has a value for each sample.
    scores: dict[str, Any]
    outputs: Any = None
    took_targets: Taken = None


def parts_of(outputs: Any) -> dict[Key, Any]:
    """The members of a dict or a tuple, or an object's attributes."""
    if isinstance(outputs, Tensor):
        return {}
    if isinstance(outputs, Mapping):
        return dict(outputs)
    if isinstance(outputs, tuple | list):
        return dict(zip(getattr(outputs, "_fields", range(len(outputs))), outputs, strict=True))
    names = [*getattr(outputs, "__dict__", ()), *getattr(outputs, "__slots__", ()), "logits", "loss"]
    return {name: getattr(outputs, name) for name in names if hasattr(outputs, name)}


def find_losses(outputs: Any) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The losses to add up, and the other single numbers, both by name. There may be no loss."""
    if _is_number(outputs):
        return {"loss": outputs}, {}
    parts = parts_of(outputs)
    numbers = {str(key): value for key, value in parts.items() if _is_number(value)}
    for name in _TOTAL_NAMES:
        if isinstance(total := parts.get(name), Tensor) and (name in numbers or name == "loss"):
            return {name: total.mean()}, {key: value for key, value in numbers.items() if key != name}
    if all(isinstance(key, int) for key in parts):
        if len(numbers) > 1:
            raise RequestError(
                f"The model returns {len(numbers)} single numbers, so it is not clear which is its loss. "
                "Return a dict, with the one to train on as 'loss'."
            )
        if numbers:
            return {f"output {key}": value for key, value in numbers.items()}, {}
    losses = {name: value for name, value in numbers.items() if "loss" in name.lower()}
    if not losses and len(numbers) == len(parts):
        losses = numbers
    if not losses and isinstance(outputs, tuple | Mapping):  # As in (logits, {"loss_a": ..., "loss_b": ...})
        inner = [part for part in parts.values() if isinstance(part, Mapping) and find_losses(part)[0]]
        return find_losses(inner[0]) if len(inner) == 1 else ({}, {})
    return losses, {name: value for name, value in numbers.items() if name not in losses}


def describe_outputs(outputs: Any) -> str:
    if isinstance(outputs, Tensor):
        return f"a tensor of shape {tuple(outputs.shape)}"
    tensors = [
        f"{key!r} of shape {tuple(x.shape)}" for key, x in parts_of(outputs).items() if isinstance(x, Tensor)
    ]
    return f"a {type(outputs).__name__}" + f" with {some_of(tensors)}" * bool(tensors)


def as_rows(outputs: Tensor, width: int, meaning: str) -> Tensor:
    """The outputs in float32, as one row of `width` values for each sample."""
    if outputs.shape[1:] != (width,) and (outputs.ndim, width) != (1, 1):
        raise RequestError(
            f"The model returned shape {tuple(outputs.shape)}, but a value for each of {width} {meaning} "
            f"needs (batch, {width}). Size its last layer by num_classes."
        )
    return outputs.float().view(-1, 1) if outputs.ndim == 1 else outputs.float()


def as_columns(predictions: Any) -> dict[str, list[Any]]:
    """A column for a tensor, for each tensor of a dict or a tuple, or for a list with an entry per sample."""
    if isinstance(predictions, Tensor | list):
        columns = {"prediction": _plain(predictions)} if getattr(predictions, "ndim", 1) else {}
    else:
        parts = parts_of(predictions).items()
        columns = {f"prediction_{key}": x.tolist() for key, x in parts if isinstance(x, Tensor) and x.ndim}
    if not columns:
        raise RequestError(
            f"The model returns {describe_outputs(predictions)}, which holds no prediction for each sample. "
            "Have it return them in eval mode."
        )
    return columns


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.tolist() if isinstance(value, Tensor) else value


def _is_number(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0 and value.is_floating_point()
