"""The losses whose decomposition would need more memory, or would have another gradient at 0."""

from typing import Any

import mlx.core as mx

from runner.backends.mlx.arrays import channels_last, in_torch_order, is_float
from runner.backends.mlx.operators.table import any_layout, array_of, torch_layout

# ATen's numbers for `reduction`.
_NONE, _MEAN = 0, 1


def _reduce(losses: mx.array, reduction: int, count: Any) -> mx.array:
    return losses if reduction == _NONE else losses.sum() / (count if reduction == _MEAN else 1)


@any_layout("cross_entropy_loss")
def _cross_entropy(
    x: Any,
    target: Any,
    weight: Any = None,
    reduction: int = _MEAN,
    ignored: int = -100,
    smoothing: float = 0.0,
) -> mx.array:
    def classes_last(value: Any) -> mx.array:
        return channels_last(value) if array_of(value).ndim > 1 else array_of(value)

    logits = classes_last(x).astype(mx.float32)
    surprise = mx.logsumexp(logits, -1, keepdims=True) - logits  # Lazy, so it costs only if it is used.
    surprise = surprise if weight is None else surprise * weight
    if is_float(array_of(target)):
        shares = classes_last(target) * (1 - smoothing) + smoothing / logits.shape[-1]
        losses = (surprise * shares).sum(-1)
        return _reduce(losses, reduction, losses.size)

    labels = mx.stop_gradient(in_torch_order(target))
    counts = labels != ignored
    labels = mx.where(counts, labels, 0)
    weights = 1 if weight is None else weight[labels]
    losses = mx.fast.cross_entropy(logits, labels) * weights
    if smoothing:
        losses = (1 - smoothing) * losses + smoothing * surprise.mean(-1)
    return _reduce(mx.where(counts, losses, 0), reduction, (counts * weights).sum())


@torch_layout("binary_cross_entropy_with_logits")
def _binary_cross_entropy(
    x: mx.array, target: mx.array, weight: Any = None, pos_weight: Any = None, reduction: int = _MEAN
) -> mx.array:
    positives = target if pos_weight is None else target * pos_weight
    losses = positives * mx.logaddexp(-x, 0) + (1 - target) * mx.logaddexp(x, 0)
    return _reduce(losses if weight is None else losses * weight, reduction, losses.size)
