"""torchvision's classifiers and segmentation models, fitted to the dataset."""

from typing import Any

from torch import nn

from runner.models.traits import built_in
from runner.models.weights import for_channels


@built_in(images="square")
def torchvision_classifier(
    architecture: str,
    in_channels: int,
    num_classes: int,
    image_size: int,
    pretrained: bool | str = False,
    **options: Any,
) -> nn.Module:
    """`pretrained` only prepares the model for its published weights, which are loaded afterwards."""
    from torchvision.models import get_model  # Late: other models are spared seconds of importing.

    if architecture in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": True, "transform_input": bool(pretrained), **options}
    elif architecture.startswith("vit_"):
        options = {"image_size": image_size, **options}
    elif architecture.startswith("maxvit_"):
        options = {"input_size": (image_size, image_size), **options}
    model: nn.Module = get_model(architecture, num_classes=num_classes, **options)
    if in_channels != 3:
        _set_input_channels(model, in_channels)
    return model


@built_in(images="any")
def torchvision_segmenter(
    architecture: str, in_channels: int, num_classes: int, pretrained: bool | str = False, **options: Any
) -> nn.Module:
    """Published weights are loaded afterwards. Left to itself, torchvision would download the backbone's."""
    from torchvision.models import get_model

    options = {"weights_backbone": None, **options}
    model: nn.Module = get_model(architecture, num_classes=num_classes, **options)
    if in_channels != 3:
        _set_input_channels(model, in_channels)
    return model


def _set_input_channels(model: nn.Module, channels: int) -> None:
    first = next(module for module in model.modules() if isinstance(module, nn.Conv2d))
    first.in_channels = channels
    first.weight = nn.Parameter(for_channels(first.weight.detach(), channels))
