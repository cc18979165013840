"""Running an exported graph in MLX. Under `mx.compile`, this Python runs only once."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import mlx.core as mx
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from runner.backends.mlx.arrays import Weights, as_stored, from_stored, mlx_dtype, to_mlx
from runner.backends.mlx.exporting import PREFIX, implementation_of
from runner.backends.mlx.operators.arithmetic import cast
from runner.backends.mlx.randomness import recomputed
from runner.common.text import first_line, some_of
from runner.devices.torch_private import tree_map
from runner.errors import UnsupportedError

Values = dict[fx.Node, Any]

# MLX has one device and no strides to choose, and each result is cast afterwards.
_IGNORED_OPTIONS = ("device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory")
_OTHERWISE = "Use framework=torch, or write the model as an mlx.nn.Module."


class Program:
    def __init__(
        self, exported: ExportedProgram, model: nn.Module, blocks: Mapping[str, str] | None = None
    ) -> None:
        """`blocks` gives, for the path of each layer to recompute, the name of the block that it is in."""
        signature, graph = exported.graph_signature, exported.graph
        self._inputs: list[fx.Node] = []
        self.weights: dict[fx.Node, str] = {}
        known: Values = {}
        names = _first_names(model)
        for spec, node in zip(signature.input_specs, graph.find_nodes(op="placeholder"), strict=True):
            if spec.kind == InputKind.USER_INPUT:
                self._inputs.append(node)
            elif name := names.get(str(spec.target)):
                self.weights[node] = name
            else:
                known[node] = exported.constants[str(spec.target)].detach()

        self._outputs: list[Any] = []
        self._changed: dict[str, fx.Node] = {}
        for output, node in zip(signature.output_specs, graph.output_node().args[0], strict=True):
            if output.kind == OutputKind.USER_OUTPUT:
                self._outputs.append(node)
            elif output.kind == OutputKind.BUFFER_MUTATION and output.target in names:
                self._changed[names[output.target]] = node
            elif output.kind != OutputKind.USER_INPUT_MUTATION:
                raise UnsupportedError(f"The model changes {output.target} as it runs. {_OTHERWISE}")
        self.output_structure = exported.call_spec.out_spec

        self.nodes = _fold_constants(_needed(graph), known)
        _check_operators(self.nodes)
        used = {source for node in (*self.nodes, graph.output_node()) for source in node.all_input_nodes}
        self._constants = {node: tree_map(_as_value, known[node]) for node in used & known.keys()}
        by_block = groupby(self.nodes, partial(_block_of, blocks or {}))
        self._segments = [(block, list(nodes)) for block, nodes in by_block]

    def __call__(self, weights: Weights, inputs: Sequence[mx.array]) -> tuple[list[Any], Weights]:
        """The outputs, and the buffers that have changed."""
        values = self.values(weights, inputs)
        outputs = [as_stored(values[x]) if isinstance(x, fx.Node) else x for x in self._outputs]
        return outputs, {name: as_stored(values[node]) for name, node in self._changed.items()}

    def values(self, weights: Weights, inputs: Sequence[mx.array]) -> Values:
        """The result of each node that is not inside a recomputed block."""
        values = self._constants | {node: from_stored(weights[name]) for node, name in self.weights.items()}
        values |= dict(zip(self._inputs, map(from_stored, inputs), strict=True))
        for block, nodes in self._segments:
            values |= _run_recomputed(nodes, values) if block else _run(nodes, values)
        return values


def compute(node: fx.Node, values: Values) -> Any:
    """One node's result, from those of the nodes before it."""
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    function = operator.getitem if node.target is operator.getitem else implementation_of(node.target)
    assert function
    try:
        result = function(*args, **{key: x for key, x in kwargs.items() if key not in _IGNORED_OPTIONS})
    except (IndexError, NotImplementedError, TypeError, ValueError) as error:
        source: Any = node.args[0] if node.target is operator.getitem else node
        raise UnsupportedError(
            f"MLX lacks the operator {source.target} as layer {layer_of(node)} uses it "
            f"({first_line(error)[:200]}). {_OTHERWISE}"
        ) from error
    expected = node.meta["val"]
    return cast(result, expected.dtype) if isinstance(expected, Tensor) else result


def is_random(node: fx.Node) -> bool:
    if "scaled_dot_product_attention" in str(node.target):
        return bool(node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p"))
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def layer_of(node: fx.Node) -> str:
    return next(reversed(_layers_of(node)), "(the model itself, or the loss)")


def _layers_of(node: fx.Node) -> list[str]:
    """The paths of the layers that it is in, from the outermost."""
    paths = (path for path, _ in node.meta.get("nn_module_stack", {}).values())
    return [path.removeprefix(PREFIX) for path in paths if path.startswith(PREFIX)]


def _block_of(blocks: Mapping[str, str], node: fx.Node) -> str | None:
    return next((blocks[path] for path in _layers_of(node) if path in blocks), None)


def _run(nodes: Sequence[fx.Node], given: Values) -> Values:
    values = dict(given)
    for node in nodes:
        values[node] = compute(node, values)
    return values


def _run_recomputed(nodes: Sequence[fx.Node], values: Values) -> Values:
    inside = set(nodes)
    sources = list(dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside))
    results = [node for node in nodes if not inside.issuperset(node.users)]

    def block(*arguments: Any) -> list[Any]:
        found = _run(nodes, dict(zip(sources, arguments, strict=True)))
        return [found[node] for node in results]

    return dict(zip(results, recomputed(block, *map(values.__getitem__, sources)), strict=True))


def _first_names(model: nn.Module) -> dict[str, str]:
    """Tied weights have several names in the graph, and one in `Weights`."""
    first: dict[int, str] = {}
    named = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    return {PREFIX + name: first.setdefault(id(tensor), name) for name, tensor in named}


def _needed(graph: fx.Graph) -> list[fx.Node]:
    """The operators that lead to an output, which leaves out torch's assertions."""
    needed = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in needed and node.op == "call_function"]


def _fold_constants(nodes: Sequence[fx.Node], known: Values) -> list[fx.Node]:
    """Have torch compute, once, what depends on no input, such as masks. Returns the other nodes."""
    for node in nodes:
        if not is_random(node) and all(source in known for source in node.all_input_nodes):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            target: Callable[..., Any] = node.target  # type: ignore[assignment]
            with torch.autocast("cpu", enabled=False):
                known[node] = target(*args, **kwargs)
    return [node for node in nodes if node not in known]


def _as_value(constant: Any) -> Any:
    if not isinstance(constant, Tensor):
        return constant
    # One with four dimensions is most often a mask for attention, which needs torch's order.
    return to_mlx(constant.flatten()).reshape(constant.shape)


def _check_operators(nodes: Sequence[fx.Node]) -> None:
    lacking = {
        str(n.target) for n in nodes if n.target is not operator.getitem and not implementation_of(n.target)
    }
    if lacking:
        names = f"operator{'s' * (len(lacking) > 1)} {some_of(sorted(lacking), 12)}"
        raise UnsupportedError(f"MLX lacks the {names}. {_OTHERWISE}")
    for node in nodes:
        if isinstance(node.meta["val"], Tensor):
            mlx_dtype(node.meta["val"].dtype)
