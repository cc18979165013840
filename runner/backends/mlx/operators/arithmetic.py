"""Operators on single elements, reductions and products. At a kink, the gradient is torch's."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx

from runner.backends.mlx.arrays import ChannelsLast, in_torch_order, is_float, mlx_dtype
from runner.backends.mlx.operators.table import any_layout, array_of, axis_of, like, pointwise, torch_layout

_ALIKE = (
    *(
        "abs",
        "ceil",
        "cos",
        "erf",
        "exp",
        "expm1",
        "floor",
        "isinf",
        "isnan",
        "log",
        "log10",
        "log1p",
        "log2",
    ),
    *("logical_and", "logical_not", "logical_or", "bitwise_and", "bitwise_or", "bitwise_xor"),
    *("reciprocal", "remainder", "rsqrt", "sigmoid", "sign", "sin", "sqrt", "tanh", "where"),
)
_POINTWISE: dict[str, Callable[..., Any]] = {name: getattr(mx, name) for name in _ALIKE} | {
    "add": lambda x, other, alpha=1: x + (other if alpha == 1 else alpha * other),
    "sub": lambda x, other, alpha=1: x - (other if alpha == 1 else alpha * other),
    "mul": mx.multiply,
    "neg": mx.negative,
    "eq": mx.equal,
    "ne": mx.not_equal,
    "lt": mx.less,
    "le": mx.less_equal,
    "gt": mx.greater,
    "ge": mx.greater_equal,
    "bitwise_not": lambda x: ~x,
    "detach": mx.stop_gradient,
    # Every result is cast to the type that torch gives it, so these have nothing left to do.
    **dict.fromkeys(("_to_copy", "alias", "clone", "lift_fresh_copy"), lambda x: x),
    "copy": lambda x, source, non_blocking=False: mx.broadcast_to(source, x.shape),
    "full_like": lambda x, value: mx.full(x.shape, value),
    "empty_like": mx.zeros_like,
    "relu": lambda x: mx.maximum(x, 0),
    "silu": lambda x: x * mx.sigmoid(x),
    "leaky_relu": lambda x, slope=0.01: mx.where(x > 0, x, slope * x),
    "log_sigmoid": lambda x: -mx.logaddexp(-x, 0),
}
for _name, _function in _POINTWISE.items():
    pointwise(_name)(_function)


@pointwise("div")
def _divide(x: mx.array, other: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return x / other
    if rounding_mode == "trunc":
        return mx.sign(x) * mx.sign(mx.array(other)) * _divide(abs(x), abs(other), "floor")
    return mx.floor(x / other) if is_float(x) or isinstance(other, float) else (x - x % other) // other


@pointwise("pow")
def _power(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, int | float) and exponent in (2, 3):  # A general power is far slower.
        return mx.square(x) if exponent == 2 else mx.square(x) * x
    return mx.power(x, exponent)


@pointwise("maximum")
def _maximum(x: mx.array, other: mx.array) -> mx.array:
    """Equal arguments share the gradient."""
    return (
        mx.where(x == other, x / 2 + other / 2, mx.maximum(x, other)) if is_float(x) else mx.maximum(x, other)
    )


@pointwise("minimum")
def _minimum(x: mx.array, other: mx.array) -> mx.array:
    return -_maximum(-x, -other) if is_float(x) else mx.minimum(x, other)


@pointwise("clamp")
def _clamp(x: mx.array, low: Any = None, high: Any = None) -> mx.array:
    x = x if low is None else mx.where(x <= low, low, x)
    return x if high is None else mx.where(x >= high, high, x)


pointwise("hardtanh")(lambda x, low=-1, high=1: _clamp(x, low, high))


@pointwise("hardsigmoid")
def _hardsigmoid(x: mx.array) -> mx.array:
    return _clamp(x + 3, 0, 6) / 6


@pointwise("hardswish")
def _hardswish(x: mx.array) -> mx.array:
    return x * _hardsigmoid(x)


@pointwise("elu")
def _elu(x: mx.array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> mx.array:
    return scale * mx.where(x > 0, x, alpha * mx.expm1(mx.where(x > 0, 0, x) * input_scale))


@pointwise("softplus")
def _softplus(x: mx.array, beta: float = 1, threshold: float = 20) -> mx.array:
    return mx.where(x * beta > threshold, x, mx.logaddexp(x * beta, 0) / beta)


@pointwise("gelu")
def _gelu(x: mx.array, approximate: str = "none") -> mx.array:
    if approximate == "tanh":
        return 0.5 * x * (1 + mx.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + mx.erf(x / math.sqrt(2)))


# Random numbers


@pointwise("bernoulli")
def _bernoulli(x: mx.array, p: float | None = None) -> mx.array:
    return mx.random.bernoulli(mx.stop_gradient(x) if p is None else p, x.shape)


@any_layout("native_dropout")
def _dropout(x: Any, p: float, train: bool | None = True) -> tuple[Any]:
    return (like(x, dropout(array_of(x), 0 if train is False else p)),)


def dropout(x: mx.array, p: float) -> mx.array:
    return x * mx.random.bernoulli(1 - p, x.shape) * (1 / (1 - p) if p < 1 else 0) if p else x


any_layout("rand")(lambda size: mx.random.uniform(shape=size))
any_layout("randn")(lambda size: mx.random.normal(size))
pointwise("rand_like")(lambda x: mx.random.uniform(shape=x.shape))
pointwise("randn_like")(lambda x: mx.random.normal(x.shape))


# Reductions


def _reduce(
    function: Callable[..., mx.array], x: Any, dim: Sequence[int] | int | None = None, keepdim: bool = False
) -> Any:
    array, dims = array_of(x), [dim] if isinstance(dim, int) else dim
    dims = [each % array.ndim for each in dims or range(array.ndim)] if array.ndim else []
    if array.dtype in (mx.float16, mx.bfloat16):  # torch adds up in float32, and MLX may not.
        array = array.astype(mx.float32)
    result = like(x, function(array, [axis_of(x, each) for each in dims], keepdims=True))
    return result if keepdim else in_torch_order(result).squeeze(dims)


for _name, _function in {"sum": mx.sum, "mean": mx.mean, "amax": mx.max, "amin": mx.min}.items():
    any_layout(_name)(partial(_reduce, _function))
for _name, _function in {"any": mx.any, "max.default": mx.max, "min.default": mx.min}.items():
    any_layout(_name)(partial(_reduce, _function))


@any_layout("var.correction")
def _variance(
    x: Any, dim: Sequence[int] | None = None, correction: int | None = None, keepdim: bool = False
) -> Any:
    return _reduce(partial(mx.var, ddof=1 if correction is None else int(correction)), x, dim, keepdim)


@any_layout("linalg_vector_norm")
def _norm(x: Any, order: float = 2, dim: Sequence[int] | None = None, keepdim: bool = False) -> Any:
    """A vector of zeros gets a gradient of zeros, where the root alone would give NaN."""
    if order <= 0:
        raise NotImplementedError(f"ord={order}")

    def norm(array: mx.array, axes: Sequence[int], keepdims: bool) -> Any:
        if order == math.inf:
            return abs(array).max(axes, keepdims=keepdims)
        total = _power(abs(array), order).sum(axes, keepdims=keepdims)
        return mx.where(total > 0, mx.where(total > 0, total, 1) ** (1 / order), total * 0)

    return _reduce(norm, x, dim, keepdim)


def _place_of(
    function: Callable[..., mx.array], x: mx.array, dim: int | None = None, keepdim: bool = False
) -> Any:
    return function(mx.stop_gradient(x), dim, keepdims=keepdim)


def _extreme(function: Callable[..., mx.array], x: mx.array, dim: int, keepdim: bool = False) -> Any:
    places = _place_of(function, x, dim, keepdim=True)
    return tuple(
        part if keepdim else part.squeeze(dim) for part in (mx.take_along_axis(x, places, dim), places)
    )


torch_layout("argmax")(partial(_place_of, mx.argmax))
torch_layout("argmin")(partial(_place_of, mx.argmin))
torch_layout("max.dim")(partial(_extreme, mx.argmax))
torch_layout("min.dim")(partial(_extreme, mx.argmin))
torch_layout("cumsum")(lambda x, dim: mx.cumsum(x if is_float(x) else x.astype(mx.int32), dim))


@any_layout("_softmax")
def _softmax(x: Any, dim: int, half_to_float: bool) -> Any:
    return like(x, mx.softmax(array_of(x), axis_of(x, dim), precise=True))


@any_layout("_log_softmax")
def _log_softmax(x: Any, dim: int, half_to_float: bool) -> Any:
    array = array_of(x).astype(mx.float32)
    return like(x, array - mx.logsumexp(array, axis_of(x, dim), keepdims=True))


# Products

torch_layout("matmul", "mm", "bmm")(mx.matmul)
torch_layout("addmm")(lambda x, left, right, beta=1, alpha=1: mx.addmm(x, left, right, alpha, beta))


@torch_layout("linear")
def _linear(x: mx.array, weight: mx.array, bias: mx.array | None = None) -> mx.array:
    return x @ weight.T if bias is None else mx.addmm(bias, x, weight.T)


def cast(value: Any, dtype: Any) -> Any:
    """To one of torch's types."""
    array = array_of(value).astype(mlx_dtype(dtype))
    return ChannelsLast(array) if isinstance(value, ChannelsLast) else array
