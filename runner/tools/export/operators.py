"""Decompositions that rewrite the operators that ExecuTorch lacks or gets wrong with those that it has."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from runner.devices.torch_private import core_decompositions, private_operator

aten = torch.ops.aten


def decompositions() -> dict[Any, Callable[..., Any]]:
    # The runtime has BatchNorm for inference only.
    further = [aten.native_batch_norm, private_operator("batch_norm"), aten.native_batch_norm_backward]
    return {
        **core_decompositions(further),
        aten.constant_pad_nd.default: _pad,
        aten.empty_like.default: _zeros_like,
        aten.max_pool2d_with_indices_backward.default: _max_pool_backward,
        aten.avg_pool2d_backward.default: _average_pool_backward,
        private_operator("adaptive_average_pool_backward").default: _adaptive_pool_backward,
    }


def _zeros_like(like: Tensor, dtype: torch.dtype | None = None, **_: object) -> Tensor:
    return like.new_zeros(like.shape, dtype=dtype)


def _pad(tensor: Tensor, pads: Sequence[int], value: float = 0) -> Any:
    """The gradient of padding is negative padding, which ExecuTorch's kernel refuses. This crops instead."""
    if min(pads, default=0) >= 0:
        return NotImplemented
    for axis, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True), start=1):
        start, cut = max(0, -before), max(0, -before) + max(0, -after)
        tensor = tensor.narrow(-axis, start, tensor.shape[-axis] - cut)
    return functional.pad(tensor, [max(0, pad) for pad in pads], value=value)


def _max_pool_backward(gradient: Tensor, inputs: Tensor, *options: Any) -> Tensor:
    """ExecuTorch 1.5.1's kernel does not zero its output before adding to it."""
    indices = options[-1].flatten(-2)
    zeros = inputs.new_zeros(*inputs.shape[:-2], inputs.shape[-2] * inputs.shape[-1])
    return zeros.scatter_add(-1, indices, gradient.flatten(-2)).view(inputs.shape)


def _average_pool_backward(
    gradient: Tensor,
    inputs: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor:
    def pool(rows: Tensor, axis: int) -> Tensor:
        size, step, pad = kernel[axis], (stride or kernel)[axis], padding[axis]
        ones = 1 if divisor else None
        return functional.avg_pool2d(rows, (1, size), (1, step), (0, pad), ceil_mode, count_include_pad, ones)

    spread = _spread(gradient, inputs, pool)
    return spread / divisor if divisor else spread


def _adaptive_pool_backward(gradient: Tensor, inputs: Tensor) -> Tensor:
    def pool(rows: Tensor, axis: int) -> Tensor:
        return functional.adaptive_avg_pool2d(rows, (rows.shape[1], gradient.shape[-2:][axis]))

    return _spread(gradient, inputs, pool)


def _spread(gradient: Tensor, inputs: Tensor, pool: Callable[[Tensor, int], Tensor]) -> Tensor:
    """Averaging is a matrix product along each side, and pooling the identity gives that matrix."""
    down = pool(torch.eye(inputs.shape[-2])[None], 0)[0]
    across = pool(torch.eye(inputs.shape[-1])[None], -1)[0]
    return ((gradient @ across.T).mT @ down.T).mT.contiguous()
