"""Dropping a block's activations, and running the block again when the backward pass needs them.

`torch.utils.checkpoint` does the bookkeeping. This adds what makes the second run equal the first and
leave no trace: torch forgets MPS's random state, and updates BatchNorm's statistics twice.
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
from runner.backends.torch.activations.snapshot import Moment
from runner.devices import Device
from runner.devices.torch_private import tensor_version, tree_flatten, tree_unflatten

Forward = Callable[..., Any]


@dataclass(frozen=True)
class _Habits:
    """What a block did in its first call. Until then, it is taken to do all of it."""

    overwrites_inputs: bool = True
    draws: bool = True
    changes_weights: bool = True


class Recomputation:
    def __init__(self, blocks: Sequence[Block], device: Device) -> None:
        self.names = [block.name for block in blocks]
        self._device = device
        self._inside = False
        self._habits: dict[str, _Habits] = {}
        self._forwards: dict[nn.Module, Forward] = {}
        runs: dict[nn.Module, list[Block]] = defaultdict(list)
        for block in blocks:
            if block.span:
                runs[block.module].append(block)
            else:
                self._forwards[block.module] = self._wrap(block.name, block.module, block.module.forward)
        for sequence, its_runs in runs.items():
            self._forwards[sequence] = self._in_runs(sequence, its_runs)

    @contextmanager
    def active(self) -> Iterator[None]:
        # Swapping `forward` rather than the module leaves names, hooks and the state_dict alone.
        own = {module: vars(module).get("forward") for module in self._forwards}
        for module, forward in self._forwards.items():
            vars(module)["forward"] = forward
        try:
            yield
        finally:
            for module, before in own.items():
                del vars(module)["forward"]
                if before:
                    vars(module)["forward"] = before

    def _in_runs(self, sequence: nn.Module, runs: Sequence[Block]) -> Forward:
        assert isinstance(sequence, nn.Sequential)
        layers = list(sequence)
        steps: list[Forward] = list(layers)
        for block in reversed(runs):
            assert block.span
            places = slice(block.span.start, block.span.stop)
            run = nn.Sequential(*layers[places])
            steps[places] = [self._wrap(block.name, run, run.forward)]

        def forward(input: Any) -> Any:
            for step in steps:
                input = step(input)
            return input

        return forward

    def _wrap(self, name: str, module: nn.Module, forward: Forward) -> Forward:
        return partial(self._call, name, list(module.modules()), forward)

    def _call(self, name: str, parts: list[nn.Module], forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self._inside or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        call, inputs = _by_tensors(forward, args, kwargs)
        versions = [tensor_version(tensor) for tensor in inputs]
        habits = self._habits.get(name, _Habits())
        before = Moment(parts, self._device, with_weights=habits.changes_weights)
        first = [inputs]  # Emptied by the first run, so that only the checkpoint holds the inputs.

        def run(*saved: Tensor) -> Any:
            if first:
                return call(first.pop())
            with before.again():
                return call([_copy(tensor) for tensor in saved] if habits.overwrites_inputs else saved)

        self._inside = True
        try:
            to_save = map(_copy, inputs) if habits.overwrites_inputs else inputs
            # The second run can stop at the last saved tensor, but RReLU saves its noise before drawing it.
            with set_checkpoint_early_stop(not habits.draws):
                outputs = checkpoint(run, *to_save, use_reentrant=False, preserve_rng_state=False)
        finally:
            self._inside = False
        before.forget_constants()
        if name not in self._habits:
            overwrote = versions != [tensor_version(tensor) for tensor in inputs]
            self._habits[name] = _Habits(overwrote, before.has_drawn(), before.holds_weights)
        return outputs


def _by_tensors(forward: Forward, args: Any, kwargs: Any) -> tuple[Forward, list[Tensor]]:
    """The call as a function of its distinct tensors, and those tensors.

    Lists are built anew, as DenseNet appends to one after the call. A tensor that is given twice stays one
    tensor, as attention asks whether `query is key`.
    """
    leaves, structure = tree_flatten((args, kwargs))
    tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}
    order = list(tensors)
    places = {at: order.index(id(leaf)) for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    others = [None if at in places else leaf for at, leaf in enumerate(leaves)]

    def call(given: Sequence[Tensor]) -> Any:
        filled = [given[places[at]] if at in places else leaf for at, leaf in enumerate(others)]
        positional, named = tree_unflatten(filled, structure)
        return forward(*positional, **named)

    return call, list(tensors.values())


def _copy(tensor: Tensor) -> Tensor:
    """With the same strides, on which the rounding of a kernel can depend."""
    if tensor.layout != torch.strided or tensor.is_nested or 0 in tensor.stride():
        return tensor  # An expanded tensor cannot be overwritten.
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)
