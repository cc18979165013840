"""Dropping a block's activations, and running the block again when the backward pass needs them.

`torch.utils.checkpoint` does the bookkeeping. On its own it forgets MPS's random state and updates
BatchNorm's statistics twice. This module makes the second run equal the first and leave no trace.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from runner.backends.torch.activations.blocks import Block
from runner.backends.torch.activations.snapshot import Snapshot
from runner.devices import Device
from runner.devices.torch_private import tensor_version, tree_flatten, tree_unflatten

Forward = Callable[..., Any]


@dataclass(frozen=True)
class _SideEffects:
    """What a block did in its first call. Before that call, the worst is assumed."""

    overwrites_inputs: bool = True
    uses_rng: bool = True
    changes_weights: bool = True


class Recomputation:
    def __init__(self, blocks: Sequence[Block], device: Device) -> None:
        self.names = [block.name for block in blocks]
        self._device = device
        self._inside_block = False
        self._side_effects: dict[str, _SideEffects] = {}
        self._forwards: dict[nn.Module, Forward] = {}
        segments: dict[nn.Module, list[Block]] = defaultdict(list)
        for block in blocks:
            if block.span:
                segments[block.module].append(block)
            else:
                self._forwards[block.module] = self._wrap(block.name, block.module, block.module.forward)
        for sequence, its_segments in segments.items():
            self._forwards[sequence] = self._segmented_forward(sequence, its_segments)

    @contextmanager
    def active(self) -> Iterator[None]:
        # Swapping `forward` rather than the module leaves names, hooks and the state_dict alone.
        originals = {module: vars(module).get("forward") for module in self._forwards}
        for module, forward in self._forwards.items():
            vars(module)["forward"] = forward
        try:
            yield
        finally:
            for module, before in originals.items():
                del vars(module)["forward"]
                if before:
                    vars(module)["forward"] = before

    def _segmented_forward(self, sequence: nn.Module, segments: Sequence[Block]) -> Forward:
        assert isinstance(sequence, nn.Sequential)
        layers = list(sequence)
        steps: list[Forward] = list(layers)
        for block in reversed(segments):
            assert block.span
            span = slice(block.span.start, block.span.stop)
            segment = nn.Sequential(*layers[span])
            steps[span] = [self._wrap(block.name, segment, segment.forward)]

        def forward(input: Any) -> Any:
            for step in steps:
                input = step(input)
            return input

        return forward

    def _wrap(self, name: str, module: nn.Module, forward: Forward) -> Forward:
        return partial(self._call, name, list(module.modules()), forward)

    def _call(
        self, name: str, modules: list[nn.Module], forward: Forward, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._inside_block or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        call, inputs = _as_function_of_tensors(forward, args, kwargs)
        versions = [tensor_version(tensor) for tensor in inputs]
        effects = self._side_effects.get(name, _SideEffects())
        snapshot = Snapshot(modules, self._device, with_weights=effects.changes_weights)
        first = [inputs]  # The first run empties this, so that only the checkpoint holds the inputs.

        def run(*saved: Tensor) -> Any:
            if first:
                return call(first.pop())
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
        snapshot.drop_unchanged()
        if name not in self._side_effects:
            overwrote = versions != [tensor_version(tensor) for tensor in inputs]
            self._side_effects[name] = _SideEffects(
                overwrote, snapshot.rng_has_advanced(), snapshot.holds_weights
            )
        return outputs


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
