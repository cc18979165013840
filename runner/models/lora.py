"""`adapter=lora`, through peft. Its layers go into the model itself, which keeps its class and its names."""

import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from runner.common.hub import require_packages
from runner.common.text import did_you_mean, first_line, some_of
from runner.errors import RequestError
from runner.models.heads import Run
from runner.models.weights import freeze_layers
from runner.spec.fine_tuning import AdapterSpec

# What peft calls the one adapter of a model.
NAME = "default"
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def called_layers(model: nn.Module, run: Run) -> set[nn.Module] | None:
    """Attention often reads a layer's weight without calling the layer, and would never reach its adapter."""
    called: set[nn.Module] = set()
    with ExitStack() as hooks, torch.no_grad(), suppress(Exception):  # The first step will say why not.
        for layer in model.modules():
            hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: called.add(layer)))
        run(model)
        return called
    return None


def choose_targets(
    model: nn.Module, patterns: Sequence[str] | None, heads: Collection[str], called: set[nn.Module] | None
) -> list[str]:
    """The layers to adapt. Those that `model.freeze` names get no adapter."""
    layers = {name: layer for name, layer in model.named_modules() if name and _can_adapt(layer)}
    usable = [
        name
        for name, layer in layers.items()
        if layer.weight.requires_grad and (not called or layer in called)
    ]
    if patterns is None:
        body = [name for name in usable if not any(_is_within(name, head) for head in heads)]
        if not body:
            raise RequestError("adapter=lora finds no layer to adapt besides the head. Use adapter=none.")
        return [name for name in body if _is_linear(layers[name])] or body
    for pattern in patterns:
        if not any(_matches(name, pattern) for name in usable):
            endings = list(dict.fromkeys(name.rpartition(".")[2] for name in usable))
            hint = did_you_mean(pattern, endings) or f" Their names end in {some_of(endings, 12)}."
            raise RequestError(f"adapter.targets: no layer that LoRA can adapt is called '{pattern}'.{hint}")
    return [name for name in usable if any(_matches(name, pattern) for pattern in patterns)]


def add_lora(model: nn.Module, adapter: AdapterSpec, targets: Sequence[str], heads: Collection[str]) -> None:
    """The heads are trained in full, unless they are among the targets. All else is frozen."""
    require_packages("adapter=lora", "peft")
    import peft  # Late: it is optional, and takes seconds.

    from runner.models.lora_linear import fuse

    heads = [head for head in heads if not any(_is_within(name, head) for name in targets)]
    config = peft.LoraConfig(
        r=adapter.rank or 0,
        lora_alpha=int(adapter.alpha) if adapter.alpha % 1 == 0 else adapter.alpha,
        lora_dropout=adapter.dropout,
        target_modules=_as_peft_names(model, targets),
    )
    freeze_layers(model, None, heads)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sees to GPT-2's transposed weights.
        try:
            peft.inject_adapter_in_model(config, model)
        except ValueError as error:
            said = first_line(error)[:200].rstrip(".")
            raise RequestError(
                f"peft refuses these layers: {said}. Name others in adapter.targets."
            ) from None
    # peft knows a head by the end of its name. Where that is ambiguous, the head's weights simply load.
    has_namesakes = any(
        name.endswith(tuple(heads)) and name not in heads for name, _ in model.named_modules()
    )
    config.modules_to_save = None if has_namesakes else heads or None
    for layer in adapted_layers(model).values():
        if adapter.init_range:
            nn.init.uniform_(layer.lora_A[NAME].weight, -adapter.init_range, adapter.init_range)
        fuse(layer)
    for head in heads:
        model.get_submodule(head).requires_grad_(True)
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.element_size() == 2:
            parameter.data = parameter.data.float()
    for layer in model.modules():
        if isinstance(layer, nn.TransformerEncoderLayer):
            # Without a hook it evaluates in a fused kernel, which reads the weights and skips their adapters.
            layer.register_forward_pre_hook(_do_nothing)


def halve_base(model: nn.Module, dtype: torch.dtype) -> None:
    """Keep the adapted weights as autocast would round them. The model then needs autocast to run."""
    for layer in adapted_layers(model).values():
        layer.base_layer.to(dtype)
        layer.cast_input_dtype_enabled = False  # Or each input is copied to float32 and back.


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "lora_A")}


def targets_in(weights: Collection[str], model: nn.Module) -> list[str]:
    """The layers that were chosen, from the names of a trial's weights. peft adds fused experts by itself."""
    adapted = {key.partition(".lora_A.")[0] for key in weights if ".lora_A." in key}
    return [name for name, layer in model.named_modules() if name in adapted and _can_adapt(layer)]


@contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """The adapted layers compute as they did before training."""
    scales = {layer: layer.scaling[NAME] for layer in adapted_layers(model).values()}
    for layer in scales:
        layer.scaling[NAME] = 0
    try:
        yield
    finally:
        for layer, scale in scales.items():
            layer.scaling[NAME] = scale


@torch.no_grad()
def merge(model: nn.Module) -> None:
    """Add each update to its layer's weight, which leaves the model as it was built."""
    for name, layer in reversed(adapted_layers(model).items()):  # One may wrap another.
        layer.merge()
        model.set_submodule(name, layer.base_layer)
    vars(model).pop("peft_config", None)


def _as_peft_names(model: nn.Module, targets: Sequence[str]) -> list[str] | str:
    """Endings such as q_proj, which other tools expect. Where those would take more layers, a pattern."""
    endings = {name.rpartition(".")[2] for name in targets}
    taken = {name for name, _ in model.named_modules() if name.rpartition(".")[2] in endings}
    return sorted(endings) if taken == set(targets) else "|".join(map(re.escape, targets))


def _can_adapt(layer: nn.Module) -> bool:
    return _is_linear(layer) or (isinstance(layer, _CONVOLUTIONS) and layer.groups == 1)


def _is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or type(layer).__name__ == "Conv1D"  # The latter is GPT-2's.


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")


def _is_within(name: str, outer: str) -> bool:
    return f"{name}.".startswith(f"{outer}.")


def _do_nothing(layer: nn.Module, inputs: object) -> None:
    pass
