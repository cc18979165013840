"""Random numbers from a given key, and recomputation that draws the same ones again.

MLX draws from a global state that cannot be set. Under `mx.compile` that freezes a dropout mask, and under
`mx.checkpoint` the backward pass draws a new one, which leaves the loss right and the gradients wrong.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import mlx.core as mx

from runner.backends.mlx.arrays import is_float
from runner.devices.torch_private import tree_flatten, tree_unflatten

_DRAWS = (
    *("bernoulli", "categorical", "gumbel", "laplace", "multivariate_normal", "normal"),
    *("permutation", "randint", "truncated_normal", "uniform"),
)
_ORIGINALS = {name: getattr(mx.random, name) for name in _DRAWS}
# The innermost `drawing_from` is last.
_keys: list[mx.array] = []


@contextmanager
def drawing_from(key: mx.array) -> Iterator[None]:
    """Within it, MLX's random functions derive their keys from this one."""
    with ExitStack() as stack:
        if not _keys:
            for name, original in _ORIGINALS.items():
                setattr(mx.random, name, partial(_draw, name))
                stack.callback(setattr, mx.random, name, original)
        _keys.append(key)
        stack.callback(_keys.pop)
        yield


def recomputed(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call it so that the backward pass computes its insides again. Only floats pass through MLX's hands."""
    key, (given, structure) = _next_key(), tree_flatten(arguments)
    results: list[Any] = []

    def on_floats(floats: list[mx.array]) -> list[mx.array]:
        with drawing_from(key):
            results[:] = tree_flatten(function(*tree_unflatten(_with_floats(given, floats), structure)))
        # As views, since MLX mixes up the results' gradients if one comes straight from `stop_gradient`.
        return [result[None].squeeze(0) for result in results[0] if is_float(result)]

    floats = mx.checkpoint(on_floats)(list(filter(is_float, given)))
    leaves, result_structure = results
    return tree_unflatten(_with_floats(leaves, floats), result_structure)


def _with_floats(leaves: list[Any], floats: list[mx.array]) -> list[Any]:
    remaining = iter(floats)
    return [next(remaining) if is_float(leaf) else leaf for leaf in leaves]


def _next_key() -> mx.array:
    _keys[-1], key = mx.random.split(_keys[-1])
    return key


def _draw(name: str, *args: Any, key: mx.array | None = None, **kwargs: Any) -> Any:
    return _ORIGINALS[name](*args, key=_next_key() if key is None else key, **kwargs)
