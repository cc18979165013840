"""Finding a model's heads: the layers that give its scores."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn

from runner.devices.torch_private import ConvolutionBase

# Runs a model on a few samples of the data.
Run = Callable[[nn.Module], Any]


def find_heads(model: nn.Module, outputs: int, run: Run | None = None) -> list[str]:
    """The names of the layers of `outputs` units that feed no other layer, or else that of the last layer."""
    layers = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear | ConvolutionBase)}
    fitting = [name for name, layer in layers.items() if len(layer.weight) == outputs]
    if run and len(fitting) > 1:
        with suppress(Exception):  # If the model cannot run, the first step says why.
            hidden = _feeding_others(model, layers, run)
            return [name for name in fitting if name not in hidden] or fitting[-1:]
    return (fitting or list(layers) or [""])[-1:]


def _feeding_others(model: nn.Module, layers: dict[str, Any], run: Run) -> set[str]:
    """Found from the autograd graph, since a hidden layer can have as many units as there are classes."""
    results: list[tuple[str, Any]] = []
    upstream: set[Any] = set()

    def note(name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        results.append((name, output.grad_fn))
        waiting = [inputs[0].grad_fn]
        while waiting:
            if (node := waiting.pop()) is not None and node not in upstream:
                upstream.add(node)
                waiting += [earlier for earlier, _ in node.next_functions]

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        run(model)
    # A layer that ran without gradients is frozen already. Attention's projections run without their hooks.
    hidden = {name for name, node in results if node is None or node in upstream}
    return hidden | {
        f"{name}.out_proj" for name, m in model.named_modules() if isinstance(m, nn.MultiheadAttention)
    }
