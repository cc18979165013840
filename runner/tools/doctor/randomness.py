"""Gives a device the CPU's random numbers, so that dropout drops the same values on both."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from runner.devices.torch_private import TorchDispatchMode, tree_map, written_arguments


@contextmanager
def drawing_on_the_cpu(model: nn.Module) -> Iterator[None]:
    """Make every random operator use the CPU's generator.

    Attention and recurrent layers draw inside their kernels, so their dropout is turned off, and stays off.
    """
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention | nn.RNNBase):
            module.dropout = 0.0
    with _NoAttentionDropout(), _HostDraws():  # type: ignore[no-untyped-call]
        yield


class _NoAttentionDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            if len(args) > 4:
                args = (*args[:4], 0.0, *args[5:])
            else:
                kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs)


class _HostDraws(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.native_dropout.default and args[2] is not False:
            return _dropout(args[0], keep=1 - args[1])
        if torch.Tag.nondeterministic_seeded not in func.tags or kwargs.get("generator") is not None:
            return func(*args, **kwargs)
        # The real operator gives the result its type and layout; the CPU's then gives it its values.
        host_args, host_kwargs = tree_map(_for_the_host, (args, kwargs))
        state = torch.get_rng_state()
        result = func(*args, **kwargs)
        torch.set_rng_state(state)
        if isinstance(result, Tensor):
            result.copy_(func(*host_args, **host_kwargs))
            # Some operators also write random values into an argument, as RReLU does with its slopes.
            for position in written_arguments(func):
                if 0 < position < len(args):
                    args[position].copy_(host_args[position])
        return result


def _dropout(inputs: Tensor, keep: float) -> tuple[Tensor, Tensor]:
    """GPUs fuse dropout into one operator. This draws as the CPU's unfused one does."""
    mask = torch.empty_like(inputs, dtype=torch.bool).copy_(torch.empty(inputs.shape).bernoulli_(keep) > 0)
    return inputs * mask * (1 / keep), mask


def _for_the_host(value: Any) -> Any:
    """The draws depend on a tensor's type and layout, so both are made the same everywhere."""
    if isinstance(value, Tensor):
        return torch.empty(value.shape, dtype=_for_the_host(value.dtype)).copy_(value.cpu())
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float32
    return torch.device("cpu") if isinstance(value, torch.device) else value
