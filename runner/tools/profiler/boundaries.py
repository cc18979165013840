"""Tracks which layer is running, in the forward and the backward pass, without changing any result."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from runner.devices.torch_private import tree_leaves
from runner.tasks.outputs import parts_of

# Names for the code that runs before, between and after the layers.
INPUT, MODEL, LOSS = "(input)", "(model)", "(loss)"


@dataclass(frozen=True)
class Boundary:
    """The forward pass enters or leaves `layer`, with these tensors."""

    layer: str
    leaving: bool
    tensors: list[Tensor]
    # The layer whose code has just run: `layer` when leaving it, and its caller when entering it.
    ran: str


def named_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {name or MODEL: module for name, module in model.named_modules()}


@contextmanager
def watching(model: nn.Module, notify: Callable[[Boundary], None]) -> Iterator[None]:
    callers = [INPUT]

    def enter(name: str, _: nn.Module, args: Any, kwargs: Any) -> None:
        callers.append(name)
        notify(Boundary(name, False, _tensors((args, kwargs)), ran=callers[-2]))

    def leave(name: str, _: nn.Module, args: Any, output: Any) -> None:
        notify(Boundary(name, True, _tensors(output), ran=callers.pop()))

    with ExitStack() as hooks:
        for name, module in named_layers(model).items():
            if not isinstance(module, torch.jit.ScriptModule):  # TorchScript modules take no hooks.
                # These run first and last, so that the user's hooks count as part of the layer.
                hooks.enter_context(
                    module.register_forward_pre_hook(partial(enter, name), prepend=True, with_kwargs=True)
                )
                hooks.enter_context(module.register_forward_hook(partial(leave, name), always_call=True))
        yield


def new_nodes(tensors: Sequence[Tensor], known: Container[Node]) -> list[Node]:
    """The autograd nodes behind `tensors` that are not in `known`.

    At a boundary, they belong to the layer that just ran. Backward hooks on modules would be simpler, but
    they refuse layers that work in place.
    """
    found: dict[Node, None] = {}
    waiting: list[Node | None] = [tensor.grad_fn for tensor in tensors]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in known and node not in found:
            found[node] = None
            waiting += [earlier for earlier, _ in node.next_functions]
    return list(found)


def _tensors(nested: Any) -> list[Tensor]:
    """Also those that an object holds, as in `outputs.logits`."""
    found = (each for leaf in tree_leaves(nested) for each in (leaf, *parts_of(leaf).values()))
    return [each for each in found if isinstance(each, Tensor)]
