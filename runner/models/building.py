"""From a model's settings to the model that the first step gets."""

from functools import partial
from typing import Any

import torch
from torch import nn

from runner.data.loading import Data
from runner.errors import RequestError, warn
from runner.models import published, weights
from runner.spec import factories
from runner.spec.components import TORCHVISION, ModelSpec


def resolve_model(spec: ModelSpec) -> partial[Any]:
    factory = factories.resolve(spec)
    if spec.wants_published_weights and not factories.takes(factory, "pretrained"):
        raise RequestError(f"{spec.name} has no published weights. Give a file: model.pretrained=FILE.")
    return factory


def make_model(spec: ModelSpec, data: Data) -> nn.Module:
    factory = resolve_model(spec)
    if "image_size" in factories.lacking(factory) and "image_size" not in data.facts:
        raise RequestError(
            f"{spec.name} takes square images, but the samples have shape {data.input_shape}. "
            "Use model=mlp or a model of your own; for images, set dataset.size."
        )
    pretrained = False if spec.weights_file else spec.pretrained
    model = factories.call(spec, factory, **data.facts, pretrained=pretrained, freeze=spec.freeze)
    if not isinstance(model, nn.Module):
        raise factories.wrong_kind(spec, model, "a torch.nn.Module")
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        with torch.no_grad():  # Lazy layers take their shapes from a first batch.
            model.eval()(torch.zeros(2, *data.input_shape, dtype=data.input_dtype))
    model.train()

    classes, file = len(data.classes), spec.weights_file
    if spec.target == TORCHVISION and spec.pretrained:
        file = file or published.torchvision_file(spec)
        weights.load_weights(model, published.read_for_torchvision(file, model), classes, file)
    elif file:
        weights.load_weights(model, weights.read_weights(file), classes, file)
    if spec.freeze and not factories.takes(factory, "freeze"):
        weights.freeze(model, None if spec.freeze is True else spec.freeze, classes)
        if spec.target.startswith("runner.") and not spec.pretrained:
            warn("The frozen layers keep their random weights. Set model.pretrained.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise RequestError(f"{spec.name} has no weights to train. Give it some, or freeze fewer layers.")
    return model
