"""Traces the forward and backward pass into one graph, in the form that ExecuTorch trains.

torch's own `_export_forward_backward` takes no tied or frozen weights, and drops recomputation.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.nn.attention import SDPBackend, sdpa_kernel

from runner.backends.torch.activations.blocks import Block
from runner.devices.torch_private import trace_with_fake_tensors
from runner.tools.export import operators, recompute
from runner.tools.export.draws import Draws
from runner.tools.export.objective import Objective, Tensors, stored_name

aten = torch.ops.aten
# Operators that copy, and the position of the argument that each one copies.
_COPIES = {aten.alias.default: 0, aten.clone.default: 0, aten.expand.default: 0, aten.copy.default: 1}


@dataclass
class Layout:
    """The program's outputs that follow the loss and the predictions, in this order."""

    buffers: list[str] = field(default_factory=list)  # Only those that a forward pass changes.
    draws: int = 0
    gradients: list[str] = field(default_factory=list)


def trace(
    objective: Objective, blocks: Sequence[Block], batch: tuple[Tensor, Tensor]
) -> tuple[ExportedProgram, Layout]:
    state = objective.state()
    graph, layout = _both_passes(objective, blocks, batch)
    _skip_copies(graph.graph)
    recompute.recompute_marked(graph.graph)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    program = torch.export.export(_Holder(graph, state, layout), batch, strict=False).run_decompositions({})
    specs = program.graph_signature.output_specs
    loss = next(place for place, spec in enumerate(specs) if spec.kind is OutputKind.USER_OUTPUT)
    specs[loss] = replace(specs[loss], kind=OutputKind.LOSS_OUTPUT)
    for place, name in enumerate(layout.gradients, start=-len(layout.gradients)):
        specs[place] = replace(specs[place], kind=OutputKind.GRADIENT_TO_PARAMETER, target=stored_name(name))
    return program, layout


def _both_passes(
    objective: Objective, blocks: Sequence[Block], batch: tuple[Tensor, Tensor]
) -> tuple[fx.GraphModule, Layout]:
    state, layout = objective.state(), Layout()

    def step(tensors: list[Tensor], inputs: Tensor, targets: Tensor) -> list[Tensor]:
        # The runtime has none of the fused kernels for attention and recurrent layers.
        with (
            sdpa_kernel(SDPBackend.MATH),
            torch.backends.mkldnn.flags(enabled=False),
            recompute.marking(objective, blocks),
            Draws() as draws,
        ):
            done = objective.run(dict(zip(state, tensors, strict=True)), inputs, targets)
        layout.buffers, layout.gradients = list(done.buffers), list(done.gradients)
        layout.draws = len(draws.drawn)
        gradients = [gradient.contiguous() for gradient in done.gradients.values()]
        return [done.loss, done.predictions, *done.buffers.values(), *draws.drawn, *gradients]

    def traced(function: Callable[..., object], tensors: list[Tensor]) -> fx.GraphModule:
        return trace_with_fake_tensors(function, operators.decompositions(), tensors, *batch)

    in_place = traced(step, list(state.values()))
    graph = traced(torch.func.functionalize(in_place), [tensor.detach() for tensor in state.values()])
    _drop_unchanged_buffers(graph.graph, layout)
    return graph, layout


def _drop_unchanged_buffers(graph: fx.Graph, layout: Layout) -> None:
    def is_unchanged(node: fx.Node) -> bool:
        while node.target in (aten.clone.default, aten.alias.default):
            node = node.all_input_nodes[0]
        return node.op == "placeholder"

    (end,) = graph.find_nodes(op="output")
    outputs, count = list(end.args[0]), len(layout.buffers)
    buffers = zip(layout.buffers, outputs[2 : 2 + count], strict=True)
    changed = {name: node for name, node in buffers if not is_unchanged(node)}
    outputs[2 : 2 + count], layout.buffers = changed.values(), list(changed)
    end.args = (outputs,)
    graph.set_codegen(fx.graph.CodeGen())  # The graph now takes and returns flat lists of tensors.


def _skip_copies(graph: fx.Graph) -> None:
    """Nothing is overwritten in this graph, so a copy with the same layout only costs memory and time."""

    def layout_of(node: fx.Node) -> tuple[object, ...]:
        tensor = node.meta["val"]
        return tensor.shape, tensor.stride(), tensor.dtype

    for node in graph.nodes:
        if node.target in _COPIES and layout_of(source := node.args[_COPIES[node.target]]) == layout_of(node):
            node.replace_all_uses_with(source, lambda user: user.op != "output")


class _Holder(nn.Module):
    """Holds the graph's tensors under the model's own names, which is how an app finds them."""

    def __init__(self, graph: fx.GraphModule, state: Tensors, layout: Layout) -> None:
        super().__init__()
        self._run, self._names, self._changed = graph.forward, list(state), layout.buffers
        for name, tensor in state.items():
            *path, leaf = stored_name(name).split(".")
            owner: nn.Module = self
            for part in path:
                if not hasattr(owner, part):
                    owner.add_module(part, nn.Module())
                owner = owner.get_submodule(part)
            copy = tensor.detach().clone(memory_format=torch.contiguous_format)
            if isinstance(tensor, nn.Parameter):
                owner.register_parameter(leaf, nn.Parameter(copy, requires_grad=False))
            else:
                owner.register_buffer(leaf, copy)

    def forward(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        held = dict([*self.named_parameters(), *self.named_buffers()])
        outputs = self._run(*(held[stored_name(name)] for name in self._names), inputs, targets)
        for name, value in zip(self._changed, outputs[2:], strict=False):
            held[stored_name(name)].copy_(value)
        return tuple(outputs)
