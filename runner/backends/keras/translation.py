"""The model and the optimizer in Keras's terms."""

from typing import Any

import numpy as np
import torch
from torch import nn

from runner.backends.torch.building import build_model
from runner.data.loaded import Data
from runner.devices import Device
from runner.errors import UnsupportedError, warn
from runner.models.traits import traits_of
from runner.spec.components import TORCHVISION, ModelSpec
from runner.spec.training import OptimSpec
from runner.tasks import Task

Layer = tuple[str, dict[str, Any]]

# For each optimizer, Keras's names for its arguments. The optimizers themselves have the same names.
_ADAM = {"betas": ("beta_1", "beta_2"), "eps": ("epsilon",), "amsgrad": ("amsgrad",)}
OPTIMIZERS: dict[str, dict[str, tuple[str, ...]]] = {
    "torch.optim.SGD": {"momentum": ("momentum",), "nesterov": ("nesterov",)},
    "torch.optim.Adam": _ADAM,
    "torch.optim.AdamW": _ADAM,
    "torch.optim.Adadelta": {"rho": ("rho",), "eps": ("epsilon",)},
}
_ACTIVATIONS = {nn.ReLU: "relu", nn.GELU: "gelu", nn.Sigmoid: "sigmoid", nn.Tanh: "tanh"}
_ZERO_INIT = {"kernel_initializer": "zeros"}  # PyTorch's first weights are copied in afterwards.
_RESNET50 = "runner.backends.keras.worker.models.resnet50"


def describe_optimizer(spec: OptimSpec, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """The values come from torch's optimizer, so that omitted arguments have torch's defaults."""
    options: dict[str, Any] = {"learning_rate": float(spec.lr)}
    for key, names in OPTIMIZERS[spec.optimizer.target].items():
        value = optimizer.defaults[key]
        values = value if len(names) > 1 else [value]
        options |= {
            name: each if isinstance(each, bool) else float(each)
            for name, each in zip(names, values, strict=True)
        }
    name, penalty = spec.optimizer.target.rpartition(".")[2], float(optimizer.defaults["weight_decay"])
    if name == "AdamW":
        options["weight_decay"], penalty = penalty, 0.0
    return {"optimizer": (name, options), "penalty": penalty, "decays_vectors": spec.decay == "all"}


def refuse_other_models(model: ModelSpec) -> None:
    traits = traits_of(model.target)
    is_torch_module = traits.is_built_in or model.target.partition(".")[0] in ("torch", "torchvision", "timm")
    if is_torch_module and not (traits.is_layer_stack or _is_resnet50(model)):
        raise UnsupportedError(
            f"{model.name}, as it is set here, does not exist in Keras. Use model=mlp, simplecnn, convnet, "
            "lenet or resnet50, or a _target_ that returns a keras.Model."
        )


def describe_model(spec: ModelSpec, seed: int, data: Data, task: Task, cpu: Device) -> dict[str, Any]:
    shape = data.input_shape
    shape = (*shape[1:], shape[0]) if is_images(data) else shape
    if traits_of(spec.target).is_layer_stack:
        model = build_model(spec, seed, data, task, cpu)
        assert isinstance(model, nn.Sequential)
        return {"input_shape": shape, "layers": _layers(model), "weights": _weights(model, data)}
    facts = data.facts | {"input_shape": shape}
    if not _is_resnet50(spec):
        return {"target": spec.target, "arguments": spec.arguments, "facts": facts}
    warn(
        "Keras's ResNet50 is not torchvision's: its convolutions have biases, it strides in the first "
        "convolution of a block and so computes less, and it starts from other weights."
    )
    return {"target": _RESNET50, "arguments": {}, "facts": facts}


def is_images(data: Data) -> bool:
    """Images are sent to Keras with their channels last."""
    return len(data.input_shape) == 3


def _is_resnet50(spec: ModelSpec) -> bool:
    return spec.target == TORCHVISION and spec.arguments == {"architecture": "resnet50"}


def _layers(model: nn.Sequential) -> list[Layer]:
    layers: list[Layer] = []
    for layer in model:
        if isinstance(layer, nn.Linear):
            layers.append(("Dense", {"units": layer.out_features, **_ZERO_INIT}))
        elif isinstance(layer, nn.Conv2d):
            same = layer.padding == tuple((size - 1) / 2 for size in layer.kernel_size)
            if not same and any(layer.padding):
                layers.append(("ZeroPadding2D", {"padding": layer.padding}))
            options = {"filters": layer.out_channels, "kernel_size": layer.kernel_size, **_ZERO_INIT}
            layers.append(("Conv2D", options | {"padding": "same" if same else "valid"}))
        elif isinstance(layer, nn.MaxPool2d):
            layers.append(("MaxPooling2D", {"pool_size": layer.kernel_size}))
        elif isinstance(layer, nn.Dropout):
            layers += [("Dropout", {"rate": layer.p})] * (layer.p > 0)
        elif isinstance(layer, nn.Flatten):
            layers.append(("Flatten", {}))
        else:
            layers[-1][1]["activation"] = _ACTIVATIONS[type(layer)]
    return layers


@torch.no_grad()
def _weights(model: nn.Sequential, data: Data) -> list[np.ndarray]:
    """The same first weights as in PyTorch, laid out for channels that come last."""
    flatten = next(place for place, layer in enumerate(model) if isinstance(layer, nn.Flatten))
    maps = model[:flatten](torch.zeros(1, *data.input_shape)).shape[1:] if is_images(data) else None
    weights = []
    for layer in model:
        if isinstance(layer, nn.Conv2d):
            weights += [layer.weight.permute(2, 3, 1, 0), layer.bias]
        elif isinstance(layer, nn.Linear):
            matrix = layer.weight.unflatten(1, maps).permute(0, 2, 3, 1).flatten(1) if maps else layer.weight
            weights += [matrix.T, layer.bias]
            maps = None
    return [weight.detach().numpy() for weight in weights if weight is not None]
