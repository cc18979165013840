"""Finding a model's heads: the layers that give its scores."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from runner.devices.torch_private import ConvolutionBase

# Runs a model on a few samples of the data.
Run = Callable[[nn.Module], Any]


def find_heads(model: nn.Module, outputs: int, run: Run | None = None) -> list[str]:
    """The names of the linear and convolutional layers that feed no other.

    If the model cannot be run, it is the last layer with `outputs` units, or else the last of all.
    """
    layers = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear | ConvolutionBase)}
    fitting = [name for name, layer in layers.items() if len(layer.weight) == outputs]
    heads: list[str] = []
    if run:
        with suppress(Exception):  # The first step will say why it cannot run.
            is_last = _which_are_last(model, layers, run)
            # An auxiliary head runs only in training. Attention uses its out_proj without calling it.
            auxiliary = [name for name in fitting if name not in is_last and not name.endswith("out_proj")]
            heads = [name for name in is_last if is_last[name]] + auxiliary
    return heads or (fitting or list(layers) or [""])[-1:]


def _which_are_last(model: nn.Module, layers: dict[str, Any], run: Run) -> dict[str, bool]:
    """For each layer that ran. Only the autograd graph can tell: a hidden layer may have any size."""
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
        # The graph is only walked, so it need keep no activations.
        hooks.enter_context(saved_tensors_hooks(lambda _: None, lambda nothing: nothing))
        run(model)
    # A layer that ran without gradients is frozen already.
    hidden = {name for name, node in results if node is None or node in upstream}
    return {name: name not in hidden for name, _ in results}
