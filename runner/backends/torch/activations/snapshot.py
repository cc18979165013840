"""All that a block's forward pass reads besides its inputs, so that it can be run again."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from runner.devices import Device
from runner.devices.host_random import HostRandomness
from runner.devices.torch_private import active_function_modes, buffer_table, function_modes, parameter_table

_SMALL_BUFFER = 2**16
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


class Moment:
    def __init__(self, parts: Sequence[nn.Module], device: Device, with_weights: bool) -> None:
        self._device = device
        self._random, self._host_random = device.rng_state(), HostRandomness()
        self._modes = active_function_modes()
        self._attributes = [(part, dict(vars(part))) for part in parts]
        self._generators = [(generator, _bookmark(generator)) for generator in _own_generators(parts)]
        self._buffers = [_Held(buffer_table(part), name) for part in parts for name in buffer_table(part)]
        weighty = parts if with_weights else ()
        self._weights = [
            _Held(parameter_table(part), name) for part in weighty for name in parameter_table(part)
        ]

    def has_drawn(self) -> bool:
        return not all(map(torch.equal, self._random, self._device.rng_state()))

    def forget_constants(self) -> None:
        """Masks and tables can be as large as the activations. A small one is not worth waiting for a GPU."""
        self._buffers = [held for held in self._buffers if held.is_small or held.has_changed()]
        self._weights = [held for held in self._weights if held.has_changed()]

    @property
    def holds_weights(self) -> bool:
        return bool(self._weights)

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
            for held in (*self._buffers, *self._weights):
                present.callback(held.owner.__setitem__, held.name, held.owner[held.name])
                held.go_back()
            present.enter_context(function_modes(self._modes))
            yield


class _Held:
    """A module's buffer or weight, as it is now."""

    def __init__(self, owner: dict[str, Any], name: str) -> None:
        self.owner, self.name = owner, name
        tensor = self._tensor = owner[name]
        self._copy = None if tensor is None else tensor.detach().clone()
        self.is_small = tensor is None or tensor.numel() <= _SMALL_BUFFER

    def has_changed(self) -> bool:
        """By value: BatchNorm and writes to `.data` do not raise a tensor's version."""
        if self.owner[self.name] is not self._tensor:
            return True
        if self._copy is None:
            return False
        return self._copy.layout != torch.strided or not torch.equal(self._copy, self._tensor)

    def go_back(self) -> None:
        copy = None if self._copy is None else self._copy.clone().requires_grad_(self._tensor.requires_grad)
        self.owner[self.name] = copy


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
