"""What each of torch's losses takes from a classifier, and checks that the model returns it."""

import inspect
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from runner.errors import RequestError, warn

# These compare each output with a target of its own, so they are given the labels one-hot.
ELEMENTWISE = (
    nn.BCELoss,
    nn.BCEWithLogitsLoss,
    nn.HuberLoss,
    nn.KLDivLoss,
    nn.L1Loss,
    nn.MSELoss,
    nn.MultiLabelSoftMarginLoss,
    nn.SmoothL1Loss,
)
_TAKE_LOG_PROBABILITIES = (nn.NLLLoss, nn.KLDivLoss, functional.nll_loss, functional.kl_div)
TAKE_PROBABILITIES = (nn.BCELoss, functional.binary_cross_entropy)
TAKE_LOGITS = (nn.CrossEntropyLoss, functional.cross_entropy)


def kind_and_options(function: Any) -> tuple[Any, dict[str, Any]]:
    """The class of a loss object, or the function under any partials; and its arguments."""
    if isinstance(function, partial):
        kind, options = kind_and_options(function.func)
        return kind, options | function.keywords
    return (
        (function, {}) if inspect.isroutine(function) else (type(function), getattr(function, "__dict__", {}))
    )


def check_last_layer(loss_kind: Any, outputs: Tensor) -> None:
    takes_logits = loss_kind in (*TAKE_LOGITS, nn.BCEWithLogitsLoss)
    if takes_logits and outputs.grad_fn and outputs.grad_fn.name().startswith("Sigmoid"):
        warn("The model ends in a sigmoid, but the loss takes logits. Take it out, or use nn.BCELoss.")


def check_values(loss_kind: Any, scores: Tensor) -> None:
    """Catch a model whose outputs are not what the loss takes. It waits for the device, so call it once."""
    scores, name = scores[:64].cpu(), getattr(loss_kind, "__name__", "The loss")
    low, high = scores.min(), scores.max()
    if loss_kind in _TAKE_LOG_PROBABILITIES and high > 1e-3:
        raise RequestError(
            f"{name} takes log-probabilities, but the model returned values up to {high:.3g}. "
            "End the model with log_softmax, or use loss=cross_entropy."
        )
    if loss_kind in TAKE_PROBABILITIES and (low < 0 or high > 1):
        raise RequestError(
            f"{name} takes probabilities, but the model returned values from {low:.3g} to {high:.3g}. "
            "Use torch.nn.BCEWithLogitsLoss."
        )
    if loss_kind in TAKE_LOGITS and low >= 0 and ((scores.sum(-1) - 1).abs() < 0.01).all():
        warn("The model seems to end in a softmax, which cross-entropy applies again. Take it out.")
