"""`activations=recompute` in a graph, where there is no autograd left to run a block again.

Tracing marks where each block begins and ends. The backward pass then gets copies of the block's nodes, so
that the memory planner can reuse the memory of the originals.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from runner.backends.torch.activations.blocks import Block


@torch.library.custom_op("runner::mark", mutates_args=())
def mark(event: str) -> Tensor:
    """Leaves a node in a trace: `enter` and `leave` around a block, `backward` after the loss."""
    return torch.empty(0)


mark.register_fake(lambda event: torch.empty(0))


@contextmanager
def marking(objective: torch.nn.Module, blocks: Sequence[Block]) -> Iterator[None]:
    def hook(event: str) -> Any:
        def leave_mark(*_: object) -> None:
            mark(event)

        return leave_mark

    with ExitStack() as hooks:
        for block in blocks:
            parts: Any = block.module
            first, last = (parts[block.span[0]], parts[block.span[-1]]) if block.span else (parts, parts)
            hooks.enter_context(first.register_forward_pre_hook(hook("enter")))
            hooks.enter_context(last.register_forward_hook(hook("leave")))
        hooks.enter_context(objective.register_forward_hook(hook("backward")))
        yield


def recompute_marked(graph: fx.Graph) -> None:
    """Make the backward pass recompute each marked block, and remove the marks."""
    owners, backward = _read_marks(graph)
    # A block's outputs are kept. So are random tensors, because the program returns them.
    dropped = {
        node: place
        for place, (node, block) in enumerate(owners.items())
        if all(user in backward or owners.get(user) is block for user in node.users)
    }
    copies: dict[fx.Node, fx.Node] = {}
    for user in backward:
        needed, waiting = set(), list(user.all_input_nodes)
        while waiting:
            if (node := waiting.pop()) in dropped and node not in copies and node not in needed:
                needed.add(node)
                waiting += node.all_input_nodes
        with graph.inserting_before(user):
            for node in sorted(needed, key=dropped.__getitem__):
                copies[node] = graph.node_copy(node, lambda source: copies.get(source, source))
        for node in user.all_input_nodes:
            user.replace_input_with(node, copies.get(node, node))


def _read_marks(graph: fx.Graph) -> tuple[dict[fx.Node, object], dict[fx.Node, None]]:
    """Return the block that each forward node belongs to, and the backward pass's nodes, both in order."""
    owners: dict[fx.Node, object] = {}
    backward: dict[fx.Node, None] = {}
    block, event = None, "leave"
    for node in list(graph.nodes):
        if node.target is torch.ops.runner.mark.default:
            block, event = object(), str(node.args[0])
            graph.erase_node(node)
        elif node.op == "call_function" and event == "backward":
            backward[node] = None
        elif node.op == "call_function" and event == "enter" and not _is_random(node):
            owners[node] = block
    return owners, backward


def _is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
