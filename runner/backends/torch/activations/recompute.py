"""Dropping a block's activations, and running the block again when the backward pass needs them.

`torch.utils.checkpoint` does the bookkeeping. On its own it forgets MPS's random state and updates
BatchNorm's statistics twice. This module makes the second run equal the first and leave no trace.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from runner.backends.torch.activations.blocks import Block
from runner.backends.torch.activations.snapshot import Snapshot
from runner.backends.torch.activations.wrapping import Forward, WrappedBlocks
from runner.devices import Device
from runner.devices.cuda_graphs import is_capturing
from runner.devices.torch_private import tensor_version, tree_flatten, tree_leaves, tree_unflatten


@dataclass
class _SideEffects:
    """What a block did in its first call. Before that call, the worst is assumed."""

    overwrites_inputs: bool = True
    uses_rng: bool = True
    changes_weights: bool = True
    # In any call so far. It matters only to a CUDA graph, which cannot compare the buffers.
    changes_large_buffers: bool = True


class _NotTracedError(Exception):
    """The compiler gave up on a block, and left it to a plain checkpoint."""


class Recomputation:
    def __init__(self, blocks: Sequence[Block], device: Device) -> None:
        self.blocks, self.names = blocks, [block.name for block in blocks]
        # The blocks that ran outside compiled code since this was last cleared.
        self.ran_eagerly: set[str] = set()
        self._device = device
        self._inside_block = False
        self._side_effects: dict[str, _SideEffects] = {}
        self._wrapped = WrappedBlocks(blocks, self.wrap)

    def active(self) -> AbstractContextManager[None]:
        return self._wrapped.active()

    def wrap(self, name: str, module: nn.Module) -> Forward:
        eager = partial(self._call_eagerly, name, list(module.modules()), module.forward)
        return partial(_call, module.forward, torch.compiler.disable(eager))

    def _call_eagerly(
        self, name: str, modules: list[nn.Module], forward: Forward, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._inside_block or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        self.ran_eagerly.add(name)
        call, inputs = _as_function_of_tensors(forward, args, kwargs)
        versions = [tensor_version(tensor) for tensor in inputs]
        effects, can_compare = self._side_effects.get(name, _SideEffects()), not is_capturing(self._device)
        snapshot = Snapshot(
            modules,
            self._device,
            with_weights=effects.changes_weights,
            with_large_buffers=effects.changes_large_buffers or can_compare,
            arguments=tree_leaves((args, kwargs)),
        )
        # The first run empties this, so that only the checkpoint holds the inputs.
        first = [partial(forward, *args, **kwargs)]

        def run(*saved: Tensor) -> Any:
            if first:
                return first.pop()()
            with snapshot.restored():
                return call([_copy(tensor) for tensor in saved] if effects.overwrites_inputs else saved)

        self._inside_block = True
        try:
            to_save = map(_copy, inputs) if effects.overwrites_inputs else inputs
            # A block that uses the RNG must run to its end: RReLU saves its noise before filling it.
            with set_checkpoint_early_stop(not effects.uses_rng):
                outputs = checkpoint(run, *to_save, use_reentrant=False, preserve_rng_state=False)
        finally:
            self._inside_block = False
        if can_compare:
            snapshot.drop_unchanged()
        if name not in self._side_effects:
            overwrote = versions != [tensor_version(tensor) for tensor in inputs]
            self._side_effects[name] = _SideEffects(
                overwrote, snapshot.rng_has_advanced(), snapshot.holds_weights, snapshot.holds_large_buffers
            )
        effects.changes_large_buffers |= snapshot.holds_large_buffers
        return outputs


def _call(forward: Forward, eager: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """A traced block needs no snapshot: the compiler repeats its arithmetic, and none of its Python."""
    if torch.compiler.is_compiling():

        def traced() -> Any:
            if not torch.compiler.is_compiling():
                raise _NotTracedError
            return forward(*args, **kwargs)

        with suppress(_NotTracedError):
            return checkpoint(traced, use_reentrant=False)
    return eager(*args, **kwargs)


def _as_function_of_tensors(forward: Forward, args: Any, kwargs: Any) -> tuple[Forward, list[Tensor]]:
    """Return the call as a function of its distinct tensors, and those tensors.

    Lists are rebuilt, because DenseNet appends to one after the call. A tensor that is passed twice stays
    one tensor, because attention checks whether `query is key`.
    """
    leaves, structure = tree_flatten((args, kwargs))
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
    order = list(tensors)
    positions = {at: order.index(id(leaf)) for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    others = [None if at in positions else leaf for at, leaf in enumerate(leaves)]

    def call(given: Sequence[Tensor]) -> Any:
        filled = [given[positions[at]] if at in positions else leaf for at, leaf in enumerate(others)]
        positional, named = tree_unflatten(filled, structure)
        return forward(*positional, **named)

    return call, list(tensors.values())


def _copy(tensor: Tensor) -> Tensor:
    """Copy a tensor with its strides, since a kernel's rounding can depend on them."""
    if tensor.layout != torch.strided or tensor.is_nested or 0 in tensor.stride():
        return tensor  # An expanded tensor cannot be overwritten.
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
