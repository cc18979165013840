"""A snapshot of all that a block's forward pass reads besides its inputs, so that it can be run again."""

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

_SMALL_BUFFER_ELEMENTS = 2**16
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


class Snapshot:
    """The random generators' states, the active function modes, and the modules' attributes and buffers."""

    def __init__(self, modules: Sequence[nn.Module], device: Device, with_weights: bool) -> None:
        self._device = device
        self._device_random, self._host_random = device.rng_state(), HostRandomness()
        self._modes = active_function_modes()
        self._attributes = [(module, dict(vars(module))) for module in modules]
        self._generators = [(generator, _state_restorer(generator)) for generator in _generators_in(modules)]
        self._buffers = [_TensorCopy(table, name) for table in map(buffer_table, modules) for name in table]
        tables = map(parameter_table, modules if with_weights else ())
        self._weights = [_TensorCopy(table, name) for table in tables for name in table]

    def rng_has_advanced(self) -> bool:
        return not all(map(torch.equal, self._device_random, self._device.rng_state()))

    def drop_unchanged(self) -> None:
        """Free the copies of tensors that did not change, since a mask can be as large as an activation.

        Small buffers are always kept, because comparing them would synchronize with the GPU.
        """
        self._buffers = [saved for saved in self._buffers if saved.is_small or saved.has_changed()]
        self._weights = [saved for saved in self._weights if saved.has_changed()]

    @property
    def holds_weights(self) -> bool:
        return bool(self._weights)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Put the snapshot's state in place, and the current state back afterwards."""
        with ExitStack() as undo:
            undo.callback(HostRandomness().restore)
            undo.callback(self._device.set_rng_state, self._device.rng_state())
            self._host_random.restore()
            self._device.set_rng_state(self._device_random)
            for generator, restore in self._generators:
                undo.callback(_state_restorer(generator))
                restore()
            for module, attributes in self._attributes:
                undo.callback(_set_attributes, module, dict(vars(module)))
                _set_attributes(module, attributes)
            for saved in (*self._buffers, *self._weights):
                undo.callback(saved.table.__setitem__, saved.name, saved.table[saved.name])
                saved.restore()
            # The backward pass runs outside the modes that were active in the forward pass.
            undo.enter_context(function_modes(self._modes))
            yield


class _TensorCopy:
    """A copy of a module's buffer or parameter."""

    def __init__(self, table: dict[str, Any], name: str) -> None:
        self.table, self.name = table, name
        tensor = self._tensor = table[name]
        self._copy = None if tensor is None else tensor.detach().clone()
        self.is_small = tensor is None or tensor.numel() <= _SMALL_BUFFER_ELEMENTS

    def has_changed(self) -> bool:
        """Compares values, because BatchNorm and writes to `.data` do not raise a tensor's version."""
        if self.table[self.name] is not self._tensor:
            return True
        if self._copy is None:
            return False
        return self._copy.layout != torch.strided or not torch.equal(self._copy, self._tensor)

    def restore(self) -> None:
        copy = None if self._copy is None else self._copy.clone().requires_grad_(self._tensor.requires_grad)
        self.table[self.name] = copy


def _set_attributes(module: nn.Module, attributes: dict[str, Any]) -> None:
    """Replace all of a module's attributes but `forward`, which `Recomputation` swaps."""
    now = vars(module)
    for name in now.keys() - attributes.keys() - {"forward"}:
        del now[name]
    now.update((name, value) for name, value in attributes.items() if name != "forward")


def _generators_in(modules: Sequence[nn.Module]) -> Iterator[Any]:
    for module in modules:
        for value in vars(module).values():
            members = value if type(value) in (list, tuple) and len(value) <= 8 else (value,)
            yield from (member for member in members if isinstance(member, _GENERATORS))


def _state_restorer(generator: Any) -> Callable[[], object]:
    """Return a function that sets the generator back to its current state."""
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())
