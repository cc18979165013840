"""Moving values between torch and MLX. Whatever has four dimensions is kept with its channels last."""

from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
import torch
from torch import Tensor

from runner.errors import UnsupportedError

# A model's parameters and buffers, by torch's names for them.
Weights = dict[str, mx.array]
# How the names of BatchNorm's buffers end, in both frameworks.
STATISTICS = ("running_mean", "running_var")

_DTYPES = {
    getattr(torch, name): getattr(mx, name)
    for name in ("float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint32", "uint8")
} | {torch.bool: mx.bool_}


class ChannelsLast(NamedTuple):
    """What torch sees as (batch, channel, row, column), laid out as MLX's convolutions take it."""

    array: mx.array


def mlx_dtype(dtype: torch.dtype) -> mx.Dtype:
    if dtype not in _DTYPES:
        raise UnsupportedError(f"MLX cannot train with {dtype}. Use float32, or framework=torch.")
    found: mx.Dtype = _DTYPES[dtype]
    return found


def is_float(value: object) -> bool:
    return isinstance(value, mx.array) and mx.issubdtype(value.dtype, mx.floating)


def to_mlx(tensor: Tensor) -> mx.array:
    """A copy."""
    if tensor.layout != torch.strided:
        raise UnsupportedError("MLX has no sparse tensors. Use dense ones, or framework=torch.")
    tensor = tensor.detach().cpu()
    return mx.array(
        (tensor.movedim(1, -1) if tensor.ndim == 4 else tensor).contiguous(), mlx_dtype(tensor.dtype)
    )


def to_torch(array: mx.array) -> Tensor:
    """It shares the array's memory."""
    if array.dtype == mx.bfloat16:  # NumPy has no such type.
        return to_torch(array.view(mx.int16)).view(torch.bfloat16)
    tensor = torch.from_numpy(np.asarray(mx.contiguous(array)))
    return tensor.movedim(-1, 1) if tensor.ndim == 4 else tensor


def from_stored(array: mx.array) -> Any:
    """An array of `to_mlx`, as the operators take it."""
    return ChannelsLast(array) if array.ndim == 4 else array


def as_stored(value: Any) -> mx.array:
    """An operator's result, as `to_torch` takes it."""
    return channels_last(value) if isinstance(value, ChannelsLast) or value.ndim == 4 else value


def channels_last(value: Any) -> mx.array:
    return value.array if isinstance(value, ChannelsLast) else mx.moveaxis(value, 1, -1)


def in_torch_order(value: Any) -> Any:
    """A view, so it costs nothing until something needs it contiguous."""
    if isinstance(value, list):
        return list(map(in_torch_order, value))
    return mx.moveaxis(value.array, -1, 1) if isinstance(value, ChannelsLast) else value
