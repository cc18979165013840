"""The table of operators, and the ways in which one can treat the layout of its arguments."""

from collections.abc import Callable
from typing import Any, TypeVar

import mlx.core as mx

from runner.backends.mlx.arrays import ChannelsLast, channels_last, in_torch_order

Function = TypeVar("Function", bound=Callable[..., Any])

# A key is an operator's name, such as `add`, or that of one overload, such as `max.dim`.
OPERATORS: dict[str, Callable[..., Any]] = {}


def any_layout(*names: str) -> Callable[[Function], Function]:
    """For an operator that sees to the layout itself."""

    def register(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def torch_layout(*names: str) -> Callable[[Function], Function]:
    """For an operator that needs its arguments' dimensions in torch's order."""

    def register(function: Function) -> Function:
        @any_layout(*names)
        def call(*args: Any, **kwargs: Any) -> Any:
            return function(*map(in_torch_order, args), **{k: in_torch_order(x) for k, x in kwargs.items()})

        return function

    return register


def pointwise(*names: str) -> Callable[[Function], Function]:
    """For an operator that treats each element alike. If any argument has its channels last, all get so."""

    def register(function: Function) -> Function:
        @any_layout(*names)
        def call(*args: Any, **kwargs: Any) -> Any:
            is_too_deep = any(isinstance(x, mx.array) and x.ndim > 4 for x in args)
            if is_too_deep or not any(isinstance(x, ChannelsLast) for x in args):
                return function(*map(in_torch_order, args), **kwargs)
            return ChannelsLast(function(*map(_broadcastable, args), **kwargs))

        return function

    return register


def axis_of(value: Any, dim: int) -> int:
    """Where torch's dimension `dim` lies in the value's array."""
    return (0, 3, 1, 2)[dim] if isinstance(value, ChannelsLast) else dim % max(value.ndim, 1)


def array_of(value: Any) -> mx.array:
    array: mx.array = value.array if isinstance(value, ChannelsLast) else value
    return array


def like(value: Any, array: mx.array) -> Any:
    """For a result that has the dimensions of `value`."""
    return ChannelsLast(array) if isinstance(value, ChannelsLast) else array


def _broadcastable(value: Any) -> Any:
    if isinstance(value, mx.array) and value.ndim:
        return channels_last(value.reshape(*[1] * (4 - value.ndim), *value.shape))
    return array_of(value)
