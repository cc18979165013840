"""From a model's settings to the model that the first step gets."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from runner.devices.torch_private import buffer_table
from runner.errors import RequestError, warn
from runner.models import base_weights, hf, lora, published, weights
from runner.models.heads import Run, find_heads
from runner.models.traits import traits_of
from runner.spec import factories
from runner.spec.components import ModelSpec
from runner.spec.fine_tuning import AdapterSpec

_FACTS = ("num_classes", "in_channels", "in_features", "input_shape", "image_size")


def resolve_model(spec: ModelSpec) -> partial[Any]:
    factory = factories.resolve(spec)
    if spec.wants_published_weights and not factories.takes(factory, "pretrained"):
        raise RequestError(f"{spec.name} has no published weights. Give a file: model.pretrained=FILE.")
    return factory


def make_model(
    spec: ModelSpec,
    facts: Mapping[str, Any],
    run: Run,
    adapter: AdapterSpec | None = None,
    dtype: torch.dtype = torch.float32,
) -> nn.Module:
    """`facts` are offered to the factory. A Hugging Face model's frozen weights are loaded as `dtype`."""
    factory = resolve_model(spec)
    if "image_size" in factories.lacking(factory) and "image_size" not in facts and "input_shape" in facts:
        raise RequestError(
            f"{spec.name} takes square images, but the samples have shape {facts['input_shape']}. "
            "Use model=mlp or a model of your own; for images, set dataset.size."
        )
    if unknown := [name for name in factories.lacking(factory) if name in _FACTS and name not in facts]:
        raise RequestError(
            f"{spec.name} needs {', '.join(unknown)}, which this data does not show. "
            + "Its inputs are not arrays of one shape. " * (unknown != ["num_classes"])
            + f"Add +model.{unknown[0]}=..., or have the task's model_arguments() return it."
        )
    pretrained = False if spec.weights_file else spec.pretrained
    facts = {**facts, "dtype": dtype} if spec.hf else facts
    model = factories.call(spec, factory, **facts, pretrained=pretrained, freeze=spec.freeze)
    if any(kind.__module__.startswith("mlx.nn.") for kind in type(model).__mro__):
        raise RequestError(f"'{spec.target}' returned an MLX model. Add framework=mlx.")
    if not isinstance(model, nn.Module):
        raise factories.wrong_kind(spec, model, "a torch.nn.Module")

    stay_in_eval = list(_meant_for_eval(model, is_parent_training=False))
    run = partial(_dry_run, run)
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        with torch.no_grad():
            run(model)  # Lazy layers take their shapes from a first batch.
    adapter = adapter or AdapterSpec()
    if spec.hf:
        heads = hf.heads_of(model)
    else:
        needs_heads = spec.freeze is True or spec.pretrained or adapter.is_lora
        heads = find_heads(model, facts.get("num_classes", 0), run) if needs_heads else []
    called = lora.called_layers(model, run) if adapter.is_lora and not spec.hf else None
    model.train()
    for module in stay_in_eval:
        module.training = False

    _load_pretrained(model, spec, heads)
    if spec.freeze and not factories.takes(factory, "freeze"):
        weights.freeze_layers(model, None if spec.freeze is True else spec.freeze, heads)
    if adapter.is_lora:
        # The loss reads a vocabulary's head without calling it, and the head comes trained.
        kept = hf.vocabulary_heads(model) if spec.hf else []
        if spec.hf:
            called = {layer for name, layer in model.named_modules() if name not in kept}
        targets = lora.choose_targets(model, adapter.targets, heads, called)
        lora.add_lora(model, adapter, targets, [head for head in heads if head not in kept])
    if spec.pretrained and (spec.hf or adapter.is_lora):
        base_weights.mark(model, hf.fresh_weights(model) if spec.hf else heads)
    if (spec.freeze or adapter.is_lora) and traits_of(spec.target).is_built_in and not spec.pretrained:
        warn("The frozen layers keep their random weights. Set model.pretrained.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise RequestError(f"{spec.name} has no weights to train. Give it some, or freeze fewer layers.")
    return model


def remake_model(
    spec: ModelSpec,
    facts: Mapping[str, Any],
    adapter: AdapterSpec,
    trained: Collection[str],
    dtype: torch.dtype,
    needs_base: bool,
) -> nn.Module:
    """The model that a trial's weights fit, given their names. Only with `needs_base` is anything fetched."""
    # To torchvision's factories, `pretrained` only describes the architecture. Others would fetch weights.
    is_asked = spec.wants_published_weights and (needs_base or spec.is_torchvision)
    facts = {**facts, "dtype": dtype} if spec.hf else facts
    model = factories.build(spec, **facts, pretrained=is_asked and spec.pretrained, freeze=spec.freeze)
    if not isinstance(model, nn.Module):
        raise factories.wrong_kind(spec, model, "a torch.nn.Module")
    own = {name.replace(".base_layer.", ".").rpartition(".")[0] for name in trained}
    if needs_base:
        _load_pretrained(model, spec, own)
    if adapter.is_lora:
        lora.add_lora(model, adapter, lora.targets_in(trained, model), hf.new_heads(model) if spec.hf else [])
    return model


def _load_pretrained(model: nn.Module, spec: ModelSpec, heads: Collection[str]) -> None:
    """Other published weights are loaded by their factories."""
    if spec.is_torchvision and spec.pretrained:
        file = spec.weights_file or published.torchvision_file(spec)
        weights.load_into(model, published.read_for_torchvision(file, model), heads, file)
    elif spec.weights_file:
        weights.load_into(model, weights.read_weights(spec.weights_file), heads, spec.weights_file)


def _meant_for_eval(module: nn.Module, is_parent_training: bool) -> Iterator[nn.Module]:
    """The modules that the user put in eval mode for good: frozen parts, and single layers.

    A trainable part in eval mode does not count, since that is how many libraries hand out their models.
    """
    trainable = [parameter.requires_grad for parameter in module.parameters()]
    is_frozen = bool(trainable) and not any(trainable)
    has_parts = next(module.children(), None) is not None
    is_singled_out = is_parent_training and not (trainable and has_parts)
    if not module.training and (is_frozen or is_singled_out):
        yield from (each for each in module.modules() if not each.training)
    else:
        for child in module.children():
            yield from _meant_for_eval(child, module.training)


def _dry_run(run: Run, model: nn.Module) -> None:
    """In eval mode, and without keeping any buffer that `forward` fills in."""
    empty = [(m, name) for m in model.modules() for name, value in buffer_table(m).items() if value is None]
    try:
        run(model.eval())
    finally:
        for module, name in empty:
            setattr(module, name, None)
