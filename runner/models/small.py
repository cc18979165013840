"""Small classic networks. Each is a plain `nn.Sequential`, so its weights load without this package."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from runner.errors import RequestError
from runner.models.traits import built_in

_ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "sigmoid": nn.Sigmoid, "tanh": nn.Tanh}


@built_in(images="square", is_layer_stack=True)
def simplecnn(in_channels: int, num_classes: int, image_size: int, dropout: float = 0.0) -> nn.Module:
    return convnet(in_channels, num_classes, image_size, padding=1, pool_every=1, dropout=dropout)


@built_in(images="square", is_layer_stack=True)
def convnet(
    in_channels: int,
    num_classes: int,
    image_size: int,
    filters: Sequence[int] = (32, 64),
    kernel: int = 3,
    padding: int = 0,
    pool_every: int = 2,
    conv_dropout: float = 0.0,
    hidden: Sequence[int] = (128,),
    dropout: float = 0.0,
    init: str = "torch",
) -> nn.Module:
    channels, side = [in_channels, *filters], image_size
    layers: list[nn.Module] = []
    for number, (inputs, outputs) in enumerate(pairwise(channels), start=1):
        layers += [nn.Conv2d(inputs, outputs, kernel, padding=padding), nn.ReLU()]
        side += 2 * padding - kernel + 1
        if number % pool_every == 0:
            layers.append(nn.MaxPool2d(2))
            side //= 2
        if side < 1:
            raise RequestError(f"These layers leave nothing of {image_size} pixels. Raise dataset.size.")
    layers += [nn.Flatten(), *[nn.Dropout(conv_dropout)] * (conv_dropout > 0)]
    head = _dense([channels[-1] * side**2, *hidden], num_classes, "relu", dropout)
    return _initialised(nn.Sequential(*layers, *head), init)


@built_in(images="one_shape", is_layer_stack=True)
def mlp(
    in_features: int,
    num_classes: int,
    hidden: Sequence[int] = (256, 128),
    activation: str = "relu",
    dropout: float = 0.0,
    init: str = "torch",
) -> nn.Module:
    layers = _dense([in_features, *hidden], num_classes, activation, dropout)
    return _initialised(nn.Sequential(nn.Flatten(), *layers), init)


@built_in(images="square", is_layer_stack=True)
def lenet(in_channels: int, num_classes: int, image_size: int) -> nn.Module:
    side = ((image_size - 4) // 2 - 4) // 2
    return nn.Sequential(
        nn.Conv2d(in_channels, 6, 5),
        nn.Tanh(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5),
        nn.Tanh(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(16 * side**2, 120),
        nn.Tanh(),
        nn.Linear(120, 84),
        nn.Tanh(),
        nn.Linear(84, num_classes),
    )


def _dense(widths: Sequence[int], num_classes: int, activation: str, dropout: float) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), _ACTIVATIONS[activation](), nn.Dropout(dropout)]
    return [*layers, nn.Linear(widths[-1], num_classes)]


def _initialised(model: nn.Sequential, init: str) -> nn.Module:
    """`glorot` is what Keras and TensorFlow start from."""
    for layer in model:
        if init == "glorot" and isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return model
