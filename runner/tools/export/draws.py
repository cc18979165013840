"""Makes ExecuTorch and PyTorch use the same random numbers, such as dropout's masks.

The runtime's generator cannot be seeded. So a program returns what it drew, and PyTorch is given the same.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from runner.devices.torch_private import TorchDispatchMode

aten = torch.ops.aten
_UNIFORM = (aten.rand, aten.rand_like, aten.uniform_)
_NORMAL = (aten.randn, aten.randn_like, aten.normal_)


class Draws(TorchDispatchMode):
    """Rewrites each random operator with `rand` or `randn`, the two that the runtime has.

    The random tensors are listed in `drawn`. If `given` is passed, its tensors are used in their place.
    """

    def __init__(self, given: Iterable[Tensor] | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.drawn: list[Tensor] = []
        self._given = None if given is None else iter(given)

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kind, kwargs = func.overloadpacket, kwargs or {}
        if kind is aten.native_dropout and args[2] is not False:
            kept = self._bernoulli(args[0], 1 - args[1])
            return args[0] * kept * (1 / (1 - args[1]) if args[1] < 1 else 0.0), kept
        if kind is aten.bernoulli_:
            return args[0].copy_(self._bernoulli(args[0], args[1] if args[1:] else 0.5))
        if kind is aten.bernoulli:
            return self._bernoulli(args[0], args[1] if args[1:] else args[0]).to(args[0].dtype)
        if kind in _UNIFORM or kind in _NORMAL:
            shape = args[0].shape if isinstance(args[0], Tensor) else args[0]
            unit = self._take(torch.rand(shape) if kind in _UNIFORM else torch.randn(shape))
            if kind not in (aten.uniform_, aten.normal_):
                return unit.clone()
            first, second = args[1] if args[1:] else 0.0, args[2] if args[2:] else 1.0
            return args[0].copy_(first + unit * (second - first if kind is aten.uniform_ else second))
        return func(*args, **kwargs)

    def _bernoulli(self, like: Tensor, probability: Tensor | float) -> Tensor:
        return self._take(torch.rand(like.shape) < probability)

    def _take(self, fresh: Tensor) -> Tensor:
        given = fresh if self._given is None else next(self._given, fresh)
        self.drawn.append(given if given.shape == fresh.shape else fresh)
        return self.drawn[-1]
