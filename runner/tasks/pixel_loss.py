"""A loss of classes, applied to every pixel that counts."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from runner.common import targets
from runner.data.sources.mask_file import IGNORED
from runner.errors import RequestError

_OF_CLASSES = (nn.CrossEntropyLoss, nn.NLLLoss)
_OF_EACH_OUTPUT = (nn.BCEWithLogitsLoss, nn.BCELoss)
_TORCHS_IGNORED = -100


class PixelLoss(nn.Module):
    """The mean is over the pixels that count, each weighted by its class if the loss has weights."""

    # What a pixel adds to the mean's divisor, by its value in the mask.
    weights: Tensor

    def __init__(self, function: Callable[..., Any], classes: int) -> None:
        super().__init__()
        options = {name: each.default for name, each in targets.parameters(function).items()}
        options |= getattr(function, "__dict__", {})
        self._ignored = options.get("ignore_index", _TORCHS_IGNORED)
        if isinstance(self._ignored, int) and 0 <= self._ignored < classes:
            raise RequestError(
                "loss.ignore_index would leave that class in the scores. Use dataset.ignore_value instead."
            )
        if options.get("reduction") == "sum":
            raise RequestError("Segmentation averages its loss over the pixels. Leave out loss.reduction.")
        weights = (torch.arange(IGNORED + 1) < classes).float()
        if isinstance(function, _OF_CLASSES) and function.weight is not None:
            weights[:classes] = function.weight
        self.register_buffer("weights", weights, persistent=False)
        if isinstance(function, _OF_CLASSES + _OF_EACH_OUTPUT):
            # We divide ourselves: torch gives NaN for a batch in which no pixel counts.
            function = copy.copy(function)
            function.reduction = "none"
        self.function = function

    def forward(self, logits: Tensor, masks: Tensor) -> Tensor:
        """`logits` has a channel for each class, or a single one for the second of two."""
        counts = masks != IGNORED
        if isinstance(self.function, _OF_EACH_OUTPUT):
            losses = self._of_each_output(logits, masks)
        else:
            if logits.shape[1] == 1 and isinstance(self.function, nn.CrossEntropyLoss):
                logits = torch.cat([torch.zeros_like(logits), logits], dim=1)  # The binary cross-entropy.
            losses = self.function(logits, masks.where(counts, self._ignored or _TORCHS_IGNORED))
        if not isinstance(losses, Tensor) or losses.shape not in ((), masks.shape):
            raise RequestError("The loss must return a tensor: its mean, or a value for each pixel.")
        return (
            losses.where(counts, 0).sum() / self.denominator(masks).clamp_min(1e-12)
            if losses.ndim
            else losses
        )

    def denominator(self, masks: Tensor) -> Tensor:
        return self.weights[masks].sum()

    def _of_each_output(self, logits: Tensor, masks: Tensor) -> Tensor:
        outputs = logits.movedim(1, -1)  # `pos_weight` goes by the last dimension.
        is_single = outputs.shape[-1] == 1
        if is_single:  # It is the second class's, which may have a `pos_weight` beside the first's.
            outputs = outputs.expand(*masks.shape, 2)
        numbers = torch.arange(outputs.shape[-1], device=masks.device)
        losses: Tensor = self.function(outputs, (masks[..., None] == numbers).float())
        return losses[..., 1] if is_single else losses.mean(-1)
