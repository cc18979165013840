"""A snapshot of all that a block reads besides its input tensors, so that it can be run again."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.devices import Device
from runner.devices.host_random import HostRandomness
from runner.devices.torch_private import (
    active_function_modes,
    buffer_table,
    function_modes,
    parameter_table,
    tensor_version,
)

_SMALL_BUFFER_ELEMENTS = 2**16
# Deep enough for transformers' caches: a pair of them, each with a list of layers that hold tensors.
_ARGUMENT_DEPTH = 4
_TORCHS_OWN = frozenset(vars(nn.Module()))
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


class Snapshot:
    """The random generators, the function modes, the modules' state, and the objects among the arguments."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        device: Device,
        with_weights: bool,
        with_large_buffers: bool = True,
        arguments: Iterable[object] = (),
    ) -> None:
        self._device = device
        self._device_random, self._host_random = device.rng_state(), HostRandomness()
        self._modes = active_function_modes()
        self._attributes = [(module, dict(vars(module))) for module in modules]
        self._generators = [(generator, _state_restorer(generator)) for generator in _generators_in(modules)]
        self._contents = [(each, each.copy()) for each in _containers_in(arguments, _ARGUMENT_DEPTH)]
        self._buffers = [
            _TensorCopy(table, name)
            for table in map(buffer_table, modules)
            for name, buffer in table.items()
            if with_large_buffers or _is_small(buffer)
        ]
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

    @property
    def holds_large_buffers(self) -> bool:
        return not all(saved.is_small for saved in self._buffers)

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
            for container, contents in self._contents:
                undo.callback(_refill, container, container.copy())
                _refill(container, contents)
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
        self._version = None if tensor is None or tensor.is_inference() else tensor_version(tensor)
        self.is_small = _is_small(tensor)

    def has_changed(self) -> bool:
        """Also compares values, because BatchNorm and writes to `.data` do not raise a tensor's version."""
        if self.table[self.name] is not self._tensor:
            return True
        if self._copy is None:
            return False
        if self._version is not None and self._version != tensor_version(self._tensor):
            return True
        return self._copy.layout != torch.strided or not torch.equal(self._copy, self._tensor)

    def restore(self) -> None:
        copy = None if self._copy is None else self._copy.clone().requires_grad_(self._tensor.requires_grad)
        self.table[self.name] = copy


def _is_small(buffer: Tensor | None) -> bool:
    return buffer is None or buffer.numel() <= _SMALL_BUFFER_ELEMENTS


def _containers_in(values: Iterable[object], depth: int) -> Iterator[Any]:
    """The lists and dicts that hold these objects' state, such as a cache to which the block adds keys."""
    for value in values if depth else ():
        if isinstance(value, Tensor | ModuleType) or callable(value):
            continue
        container: Any = value if type(value) in (list, dict) else getattr(value, "__dict__", None)
        if container is not None:
            yield container
            yield from _containers_in(container if type(value) is list else container.values(), depth - 1)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if type(container) is list else container.update)(contents)


def _set_attributes(module: nn.Module, attributes: dict[str, Any]) -> None:
    """Replace all of a module's attributes but `forward`, which `WrappedBlocks` swaps."""
    now = vars(module)
    forward = now.get("forward")
    now.clear()
    now.update(attributes, forward=forward)
    if forward is None:
        del now["forward"]


def _generators_in(modules: Sequence[nn.Module]) -> Iterator[Any]:
    for module in modules:
        for name in vars(module).keys() - _TORCHS_OWN:
            value = vars(module)[name]
            members = value if type(value) in (list, tuple) and len(value) <= 8 else (value,)
            yield from (member for member in members if isinstance(member, _GENERATORS))


def _state_restorer(generator: Any) -> Callable[[], object]:
    """Return a function that sets the generator back to its current state."""
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())
