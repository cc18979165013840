"""Telling which layer is at work, forwards and backwards, without changing what the model computes."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils._pytree import tree_leaves

# Names for the code around the layers.
INPUT, MODEL, LOSS = "(input)", "(model)", "(loss)"


@dataclass(frozen=True)
class Boundary:
    """The forward pass enters or leaves `layer`, with these tensors."""

    layer: str
    leaving: bool
    tensors: list[Tensor]
    # The layer whose own code ran up to here: this one on leaving, its caller on entering.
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
            if not isinstance(module, torch.jit.ScriptModule):  # These take no hooks.
                # First and last, so that a layer's own hooks count as part of it.
                hooks.enter_context(
                    module.register_forward_pre_hook(partial(enter, name), prepend=True, with_kwargs=True)
                )
                hooks.enter_context(module.register_forward_hook(partial(leave, name), always_call=True))
        yield


def new_nodes(tensors: Sequence[Tensor], known: Container[Node]) -> list[Node]:
    """The backward operations behind `tensors` that are not known yet.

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
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor)]
