"""From torch code to a graph of the operators that MLX has, through `torch.export`."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from runner.backends.mlx.autograd_mode import ExplicitDetach
from runner.backends.mlx.operators import OPERATORS
from runner.common.text import first_line
from runner.devices.torch_private import tree_flatten, tree_map, tree_unflatten
from runner.errors import RequestError, UnsupportedError

# In the graph, the model's layers and weights are named below this.
PREFIX = "model."


class _Traced(nn.Module):
    def __init__(self, model: nn.Module, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        super().__init__()
        self.model = model
        self._function = function
        self._leaves, self._structure = tree_flatten(arguments)

    def forward(self, tensors: list[Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        buffers = dict(self.model.named_buffers())
        with ExplicitDetach():
            outputs = self._function(*tree_unflatten(leaves, self._structure))
        # A graph has only the changes that are made in place.
        for name, buffer in self.model.named_buffers():
            if buffer is not (before := buffers.get(name, buffer)) and buffer.shape == before.shape:
                before.copy_(buffer.detach())
        return outputs


def tensors_in(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_flatten(nest)[0] if isinstance(leaf, Tensor)]


def contiguous(nest: Any) -> Any:
    """A copy in torch's usual layout, which a model that calls `.view` relies on."""
    return tree_map(
        lambda x: x.clone(memory_format=torch.contiguous_format) if isinstance(x, Tensor) else x, nest
    )


def autocast(dtype: torch.dtype) -> torch.autocast:
    """The graph records its casts, so MLX rounds where torch does on the CPU."""
    is_half = dtype != torch.float32
    return torch.autocast("cpu", dtype if is_half else None, enabled=is_half, cache_enabled=False)


def export(model: nn.Module, function: Callable[..., Any], arguments: Sequence[Any]) -> ExportedProgram:
    """`function` may use the model's weights. The graph takes the tensors in `arguments`, at these shapes."""
    examples = tensors_in(contiguous(arguments))
    decompositions = torch.export.default_decompositions()
    for operator in list(decompositions.keys()):
        if implementation_of(operator):
            decompositions.pop(operator)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning), torch.enable_grad():
            exported = torch.export.export(_Traced(model, function, arguments), (examples,), strict=False)
            decomposed: ExportedProgram = exported.run_decompositions(decompositions)
    except (RequestError, UnsupportedError, MemoryError):
        raise
    except Exception as error:
        cause = first_line(error)[:200].rstrip(".")
        if "data-dependent" in str(error):
            cause = "what it does depends on the values in a tensor"
        raise UnsupportedError(
            f"torch.export cannot trace the model or its loss for MLX: {cause}. Use framework=torch."
        ) from error
    return decomposed


def implementation_of(operator: Any) -> Callable[..., Any] | None:
    namespace, _, overload = str(operator).partition(".")
    return (
        OPERATORS.get(overload) or OPERATORS.get(overload.partition(".")[0]) if namespace == "aten" else None
    )
