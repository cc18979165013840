"""All that a block's forward pass reads besides its inputs and weights, so that it can be run again."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, overrides

from runner.training.devices import Device
from runner.training.devices.host_random import HostRandomness

_SMALL_BUFFER = 2**16
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


class Moment:
    def __init__(self, parts: Sequence[nn.Module], device: Device) -> None:
        self._device = device
        self._random, self._host_random = device.rng_state(), HostRandomness()
        self._modes = overrides._get_current_function_mode_stack()
        self._attributes = [(part, dict(vars(part))) for part in parts]
        self._generators = [(generator, _bookmark(generator)) for generator in _own_generators(parts)]
        self._buffers = [
            _Buffer(part._buffers, name, buffer) for part in parts for name, buffer in part._buffers.items()
        ]

    def has_drawn(self) -> bool:
        return not all(map(torch.equal, self._random, self._device.rng_state()))

    def forget_constants(self) -> None:
        """Masks and tables can be as large as the activations."""
        self._buffers = [buffer for buffer in self._buffers if buffer.may_have_changed()]

    @contextmanager
    def again(self) -> Iterator[None]:
        """Go back to this moment, and afterwards return to the present."""
        with ExitStack() as present:
            present.callback(HostRandomness().restore)
            present.callback(self._device.set_rng_state, self._device.rng_state())
            self._host_random.restore()
            self._device.set_rng_state(self._random)
            for generator, go_back in self._generators:
                present.callback(_bookmark(generator))
                go_back()
            for part, attributes in self._attributes:
                present.callback(_set_attributes, part, dict(vars(part)))
                _set_attributes(part, attributes)
            for buffer in self._buffers:
                present.callback(buffer.owner.__setitem__, buffer.name, buffer.owner[buffer.name])
                buffer.go_back()
            for mode in self._modes:  # `backward` runs outside them.
                if mode not in overrides._get_current_function_mode_stack():
                    overrides._push_mode(mode)
                    present.callback(overrides._pop_mode)
            yield


class _Buffer:
    def __init__(self, owner: dict[str, Tensor | None], name: str, tensor: Tensor | None) -> None:
        self.owner, self.name, self._tensor = owner, name, tensor
        self._version = 0 if tensor is None else tensor._version
        self._copy = None if tensor is None else tensor.clone()

    def may_have_changed(self) -> bool:
        tensor = self._tensor
        if tensor is None or self.owner[self.name] is not tensor:
            return True
        # BatchNorm changes its statistics without raising their version.
        return tensor._version != self._version or tensor.ndim == 1 or tensor.numel() <= _SMALL_BUFFER

    def go_back(self) -> None:
        self.owner[self.name] = None if self._copy is None else self._copy.clone()


def _set_attributes(part: nn.Module, attributes: dict[str, Any]) -> None:
    """All but `forward`, which `Recomputation` swaps."""
    now = vars(part)
    for name in now.keys() - attributes.keys() - {"forward"}:
        del now[name]
    now.update((name, value) for name, value in attributes.items() if name != "forward")


def _own_generators(parts: Sequence[nn.Module]) -> Iterator[Any]:
    for part in parts:
        for value in vars(part).values():
            members = value if type(value) in (list, tuple) and len(value) <= 8 else (value,)
            yield from (member for member in members if isinstance(member, _GENERATORS))


def _bookmark(generator: Any) -> Callable[[], object]:
    """What puts it back where it is now."""
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())
