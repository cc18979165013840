"""Convolution, pooling, normalisation and attention, through MLX's own kernels."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import torch
from mlx.nn.layers.pooling import AvgPool2d, MaxPool2d
from torch import Tensor
from torch.nn import functional

from runner.backends.mlx.arrays import ChannelsLast, channels_last, in_torch_order, to_mlx
from runner.backends.mlx.operators.arithmetic import dropout
from runner.backends.mlx.operators.table import any_layout, torch_layout

Sizes = Sequence[int]


def _channels_back(array: mx.array) -> Any:
    return ChannelsLast(array) if array.ndim == 4 else mx.moveaxis(array, -1, 1)


def _each(sizes: Sizes, dimensions: int = 2) -> Any:
    """torch lets one size stand for all dimensions."""
    return tuple(sizes) * (dimensions // len(sizes))


def _affine(x: mx.array, weight: mx.array | None, bias: mx.array | None) -> mx.array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@any_layout("convolution")
def _convolve(
    x: Any,
    weight: Any,
    bias: mx.array | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Any:
    x, weight = channels_last(x), channels_last(weight)
    dimensions = x.ndim - 2
    sizes = [stride, padding, dilation, *[output_padding] * transposed]
    options = [each[0] if dimensions == 1 else _each(each, dimensions) for each in sizes]
    if transposed:  # torch's weight has the input channels first.
        weight = mx.concatenate([part.swapaxes(0, -1) for part in mx.split(weight, groups)])
    convolve = getattr(mx, f"conv{'_transpose' * transposed}{dimensions}d")
    return _channels_back(_affine(convolve(x, weight, *options, groups=groups), None, bias))


# Pooling and resizing


def _for_images(function: Callable[..., mx.array]) -> Callable[..., Any]:
    """torch also pools and resizes one image without a batch."""

    def call(x: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(x, mx.array) and x.ndim == 3:
            return in_torch_order(call(x[None], *args, **kwargs))[0]
        return ChannelsLast(function(channels_last(x), *args, **kwargs))

    return call


def _overhang(x: mx.array, kernel: Sizes, stride: Sizes, padding: Sizes, ceil_mode: bool) -> list[int]:
    """How far the last window of `ceil_mode` reaches past the padding, in rows and in columns."""
    found = []
    for length, size, step, pad in zip(x.shape[1:3], kernel, stride, padding, strict=True):
        extra = -(length + 2 * pad - size) % step
        begins_inside = length + 2 * pad + extra - size < length + pad
        found.append(extra if ceil_mode and begins_inside else 0)
    return found


def _padded(x: mx.array, padding: Sizes, overhang: Sizes, value: float) -> mx.array:
    widths = [(pad, pad + extra) for pad, extra in zip(padding, overhang, strict=True)]
    return mx.pad(x, [(0, 0), *widths, (0, 0)], constant_values=value) if any(map(any, widths)) else x


@any_layout("max_pool2d")
@_for_images
def _max_pool(
    x: mx.array,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> mx.array:
    if max(dilation) > 1:
        raise NotImplementedError("dilation")
    kernel, stride, padding = _each(kernel), _each(stride or kernel), _each(padding)
    x = _padded(x, padding, _overhang(x, kernel, stride, padding, ceil_mode), -math.inf)
    pooled: mx.array = MaxPool2d(_each(kernel), _each(stride))(x)
    return pooled


@any_layout("max_pool2d_with_indices")
def _max_pool_without_indices(*args: Any) -> tuple[Any]:
    return (_max_pool(*args),)


@any_layout("avg_pool2d")
@_for_images
def _average_pool(
    x: mx.array,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> mx.array:
    kernel, stride, padding = _each(kernel), _each(stride or kernel), _each(padding)
    pool, overhang = AvgPool2d(_each(kernel), _each(stride)), _overhang(x, kernel, stride, padding, ceil_mode)
    means: mx.array = pool(_padded(x, padding, overhang, 0))
    if divisor:
        return means * (math.prod(kernel) / divisor)
    if any(overhang) or (any(padding) and not counts_padding):
        counted = _padded(mx.ones((1, *x.shape[1:3], 1)), padding, (0, 0), counts_padding)
        means = means / pool(_padded(counted, (0, 0), overhang, 0))
    return means


def _resample(x: mx.array, along: Callable[[Tensor, int], Tensor]) -> mx.array:
    """Resize rows and then columns by a product. torch finds its factors, by resizing an identity matrix."""
    for axis in (1, 2):
        factors = to_mlx(along(torch.eye(x.shape[axis])[None], axis - 1)[0]).astype(x.dtype)
        x = (factors.T @ x.swapaxes(axis, 2)).swapaxes(axis, 2)
    return x


@any_layout("adaptive_avg_pool2d", "_adaptive_avg_pool2d")
@_for_images
def _adaptive_average_pool(x: mx.array, size: Sizes) -> mx.array:
    (batch, height, width, channels), (rows, columns) = x.shape, size
    if height % rows or width % columns:
        return _resample(x, lambda identity, n: functional.adaptive_avg_pool1d(identity, size[n]))
    windows = x.reshape(batch, rows, height // rows, columns, width // columns, channels)
    return windows.astype(mx.float32).mean((2, 4))


def _interpolate(mode: str, x: mx.array, size: Sizes | None, *options: Any) -> mx.array:
    *corners, scales = options

    def along(identity: Tensor, n: int) -> Tensor:
        resized: Tensor = functional.interpolate(
            identity, size and size[n], scales and scales[n], mode, *corners
        )
        return resized

    return _resample(x, along)


any_layout("upsample_nearest2d.vec")(_for_images(partial(_interpolate, "nearest")))
any_layout("upsample_bilinear2d.vec")(_for_images(partial(_interpolate, "linear")))


# Normalisation. Statistics are in float32, whatever the input's type.


def _normalise_batch(
    x: Any, weight: Any, bias: Any, eps: float, statistics: Any = None
) -> tuple[Any, Any, Any]:
    """The result, and the mean and variance that it used."""
    x = channels_last(x).astype(mx.float32)
    axes = tuple(range(x.ndim - 1))
    mean, variance = statistics or (x.mean(axes), x.var(axes))
    return _channels_back(_affine((x - mean) * mx.rsqrt(variance + eps), weight, bias)), mean, variance


@any_layout("_native_batch_norm_legit_functional")
def _batch_norm(
    x: Any,
    weight: Any,
    bias: Any,
    old_mean: Any,
    old_variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Any, ...]:
    result, mean, variance = _normalise_batch(
        x, weight, bias, eps, None if training else (old_mean, old_variance)
    )
    count, share = channels_last(x).size // mean.size, momentum * training
    pairs = (old_mean, mean), (old_variance, variance * (count / max(count - 1, 1)))
    return result, None, None, *(mx.stop_gradient((1 - share) * old + share * new) for old, new in pairs)


@any_layout("_native_batch_norm_legit_no_training")
def _fixed_batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, variance: Any, momentum: float, eps: float
) -> Any:
    return _normalise_batch(x, weight, bias, eps, (mean, variance))[:1]


@any_layout("_native_batch_norm_legit.no_stats")
def _forgetful_batch_norm(x: Any, weight: Any, bias: Any, training: bool, momentum: float, eps: float) -> Any:
    return _normalise_batch(x, weight, bias, eps)[:1]


@any_layout("group_norm")
def _group_norm(
    x: Any, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn: bool = True
) -> Any:
    x = channels_last(x)
    grouped = x.astype(mx.float32).reshape(len(x), -1, groups, x.shape[-1] // groups)
    mean, variance = grouped.mean((1, 3), keepdims=True), grouped.var((1, 3), keepdims=True)
    return _channels_back(
        _affine(((grouped - mean) * mx.rsqrt(variance + eps)).reshape(x.shape), weight, bias)
    )


@torch_layout("layer_norm")
def _layer_norm(
    x: mx.array, shape: Sizes, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn: bool = True
) -> mx.array:
    weight, bias = (None if each is None else each.flatten() for each in (weight, bias))
    return mx.fast.layer_norm(x.flatten(-len(shape)), weight, bias, eps).reshape(x.shape)


@torch_layout("rms_norm")
def _rms_norm(x: mx.array, shape: Sizes, weight: Any = None, eps: float | None = None) -> mx.array:
    eps = mx.finfo(mx.float32).eps if eps is None else eps
    return mx.fast.rms_norm(
        x.flatten(-len(shape)), None if weight is None else weight.flatten(), eps
    ).reshape(x.shape)


@torch_layout("scaled_dot_product_attention")
def _attend(
    query: mx.array,
    key: mx.array,
    value: mx.array,
    attn_mask: mx.array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> mx.array:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    queries, keys = query.shape[-2], key.shape[-2]
    has_kernel = query.ndim == key.ndim == 4 and len(query) == len(key) and not dropout_p
    if is_causal and has_kernel and queries == keys:  # Otherwise MLX aligns its mask at the other corner.
        return mx.fast.scaled_dot_product_attention(query, key, value, scale=scale, mask="causal")
    mask = mx.tri(queries, keys, dtype=mx.bool_) if is_causal else attn_mask
    sees_any = None
    if mask is not None:
        # torch gives zeros for a query that may see no key, where a softmax would give NaN.
        sees_any = (mask if mask.dtype == mx.bool_ else mask > -math.inf).any(-1, keepdims=True)
        mask = mask | ~sees_any if mask.dtype == mx.bool_ else mx.where(sees_any, mask, 0).astype(query.dtype)
    if has_kernel:
        mixed = mx.fast.scaled_dot_product_attention(query, key, value, scale=scale, mask=mask)
    else:
        if enable_gqa:
            key, value = (mx.repeat(each, query.shape[-3] // each.shape[-3], -3) for each in (key, value))
        scores = (query * scale) @ key.swapaxes(-1, -2)
        if mask is not None:
            scores = mx.where(mask, scores, -math.inf) if mask.dtype == mx.bool_ else scores + mask
        mixed = dropout(mx.softmax(scores, -1, precise=True), dropout_p) @ value
    return mixed if sees_any is None else mixed * sees_any
