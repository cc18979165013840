"""torchvision's classifiers, fitted to the dataset."""

from typing import Any

import torch
from torch import nn


def torchvision_classifier(
    architecture: str, in_channels: int, num_classes: int, image_size: int, **options: Any
) -> nn.Module:
    from torchvision.models import get_model  # Late: other models are spared seconds of importing.

    if architecture in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": True, **options}
    elif architecture.startswith("vit_"):
        options = {"image_size": image_size, **options}
    elif architecture.startswith("maxvit_"):
        options = {"input_size": (image_size, image_size), **options}
    model: nn.Module = get_model(architecture, num_classes=num_classes, **options)
    if in_channels != 3:
        _set_input_channels(model, in_channels)
    return model


def _set_input_channels(model: nn.Module, channels: int) -> None:
    first = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    rgb = first.weight.detach()
    # Either way the layer answers a grey image about as strongly as it did with three channels.
    weight = rgb.sum(1, keepdim=True) if channels == 1 else rgb[:, torch.arange(channels) % 3] * 3 / channels
    first.in_channels = channels
    first.weight = nn.Parameter(weight.contiguous())
