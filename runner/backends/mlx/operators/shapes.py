"""Operators that pick and arrange elements."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import mlx.core as mx

from runner.backends.mlx.arrays import ChannelsLast, channels_last
from runner.backends.mlx.operators.table import any_layout, array_of, axis_of, like, torch_layout

torch_layout("view.default", "_unsafe_view")(mx.reshape)
torch_layout("permute")(mx.transpose)
torch_layout("unsqueeze")(mx.expand_dims)
torch_layout("repeat")(mx.tile)
torch_layout("select")(lambda x, dim, index: x[_at(dim % x.ndim, index)])
torch_layout("index_select")(lambda x, dim, index: mx.take(x, mx.stop_gradient(index), dim))


def _at(axis: int, index: int | slice) -> tuple[int | slice, ...]:
    return (*[slice(None)] * axis, index)


def _span(length: int, start: int | None, end: int | None, step: int) -> slice:
    """torch writes an open end as 2**63 - 1, which is too large for MLX."""
    return slice(*slice(start, end, step).indices(length))


@torch_layout("squeeze.dims")
def _squeeze(x: mx.array, dims: Sequence[int]) -> mx.array:
    return x.squeeze([dim for dim in dims if x.ndim and x.shape[dim] == 1])


@torch_layout("expand")
def _expand(x: mx.array, size: Sequence[int], implicit: bool = False) -> mx.array:
    return mx.broadcast_to(
        x, [x.shape[n] if length == -1 else length for n, length in enumerate(size, -len(size))]
    )


@any_layout("slice")
def _slice(x: Any, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Any:
    array, axis = array_of(x), axis_of(x, dim)
    return like(x, array[_at(axis, _span(array.shape[axis], start, end, step))])


@torch_layout("slice_scatter")
def _slice_scatter(
    x: mx.array,
    source: mx.array,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> mx.array:
    result = mx.array(x)
    result[_at(dim % x.ndim, _span(x.shape[dim], start, end, step))] = source
    return result


@torch_layout("select_scatter")
def _select_scatter(x: mx.array, source: mx.array, dim: int, index: int) -> mx.array:
    index %= x.shape[dim]
    return _slice_scatter(x, mx.expand_dims(source, dim), dim, index, index + 1)


@any_layout("split_with_sizes")
def _split(x: Any, sizes: Sequence[int], dim: int = 0) -> list[Any]:
    return [like(x, part) for part in mx.split(array_of(x), list(accumulate(sizes[:-1])), axis_of(x, dim))]


@any_layout("cat")
def _concatenate(parts: Sequence[Any], dim: int = 0) -> Any:
    parts = [part for part in parts if array_of(part).size] or parts  # torch skips an empty one of any shape.
    if image := next((part for part in parts if isinstance(part, ChannelsLast)), None):
        return ChannelsLast(mx.concatenate(list(map(channels_last, parts)), axis_of(image, dim)))
    return mx.concatenate(list(parts), dim)


@any_layout("flip")
def _flip(x: Any, dims: Sequence[int]) -> Any:
    array = array_of(x)
    for dim in dims:
        array = array[_at(axis_of(x, dim), slice(None, None, -1))]
    return like(x, array)


@any_layout("constant_pad_nd")
def _pad(x: Any, pad: Sequence[int], value: float = 0) -> Any:
    """`pad` holds a pair for each dimension, from the last one on. A negative width cuts."""
    widths = [(0, 0)] * array_of(x).ndim
    for number, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), start=1):
        if min(before, after) < 0:
            x = _slice(x, -number, max(-before, 0), after if after < 0 else None)
        widths[axis_of(x, -number)] = max(before, 0), max(after, 0)
    return like(x, mx.pad(array_of(x), widths, constant_values=value))


@torch_layout("index.Tensor")
def _index(x: mx.array, indices: Sequence[mx.array | None]) -> mx.array:
    return x[tuple(slice(None) if index is None else mx.stop_gradient(index) for index in indices)]


@torch_layout("gather")
def _gather(x: mx.array, dim: int, index: mx.array, sparse_grad: bool = False) -> mx.array:
    # In the other dimensions, torch takes as much as the index has. MLX would broadcast.
    part = x[tuple(slice(None if n == dim % x.ndim else length) for n, length in enumerate(index.shape))]
    return mx.take_along_axis(part, mx.stop_gradient(index), dim)


@torch_layout("embedding")
def _embed(
    weight: mx.array, index: mx.array, padding: int = -1, scales_by_count: bool = False, sparse: bool = False
) -> mx.array:
    if scales_by_count:
        raise NotImplementedError("scale_grad_by_freq")
    rows = weight[mx.stop_gradient(index)]
    return rows if padding < 0 else mx.where((index == padding)[..., None], mx.stop_gradient(rows), rows)
