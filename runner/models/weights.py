"""Starting from trained weights, and keeping some of them as they are."""

import importlib
import pickle
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.common.text import did_you_mean, first_line, some_of
from runner.errors import RequestError, warn

# Where training scripts keep the weights in a checkpoint, and what wrappers put before their names.
_HOLDERS = ("state_dict", "model_state_dict", "model", "weights")
_PREFIXES = ("module.", "_orig_mod.", "model.")


def read_weights(file: Path) -> dict[str, Any]:
    """Tensors only: nothing in the file is run."""
    try:
        if file.suffix == ".safetensors":
            content = importlib.import_module("safetensors.torch").load_file(file)
        else:
            content = torch.load(file, map_location="cpu", weights_only=True)
    except ImportError:
        raise RequestError(f"Reading {file} needs a package: pip install safetensors") from None
    except pickle.UnpicklingError:
        raise RequestError(
            f"{file} is not a file of plain weights, and loading anything else could run code. "
            "Save them with torch.save(model.state_dict(), ...)."
        ) from None
    except Exception as error:  # A damaged file raises whatever its bytes lead to.
        raise RequestError(
            f"Cannot read the weights in {file}: {first_line(error)[:100]}. Replace it."
        ) from None
    if isinstance(content, Mapping):
        content = next((content[key] for key in _HOLDERS if isinstance(content.get(key), Mapping)), content)
    if not isinstance(content, dict) or not any(isinstance(value, Tensor) for value in content.values()):
        raise RequestError(f"{file} holds no state_dict. Save one: torch.save(model.state_dict(), ...).")
    return content


def load_weights(model: nn.Module, weights: Mapping[str, Any], classes: int, source: object) -> None:
    """All of the model must be there, but for a last layer that was made for other classes."""
    own, head = model.state_dict(), _head(model, classes)
    state = OrderedDict(weights)
    for prefix in _PREFIXES * 2:
        if not state.keys() & own.keys():
            state = OrderedDict((str(key).removeprefix(prefix), value) for key, value in state.items())
    # Layers convert what their earlier versions saved by this.
    state._metadata = getattr(weights, "_metadata", getattr(own, "_metadata", None))  # type: ignore[attr-defined]

    stem = next((key for key, value in own.items() if getattr(value, "ndim", 0) == 4), "")
    if stem in state and state[stem].shape[1:2] == (3,) and own[stem].shape[1] != 3:
        state[stem] = for_channels(state[stem], own[stem].shape[1])
    for key in [key for key, value in own.items() if isinstance(value, Tensor) and key in state]:
        if (shape := getattr(state[key], "shape", ())) != own[key].shape:
            if key.rpartition(".")[0] != head:
                raise RequestError(
                    f"{source} does not fit this model: {key} is {tuple(shape)} there and "
                    f"{tuple(own[key].shape)} here. Use the model that the weights were saved from."
                )
            del state[key]

    missing, unused = model.load_state_dict(state, strict=False)
    new = [key for key in missing if key.rpartition(".")[0] == head]
    absent = [key for key in missing if key not in new and not key.endswith("num_batches_tracked")]
    if absent or len(missing) == len(own):
        raise RequestError(
            f"{source} does not fit this model: it lacks {some_of(absent or missing)}. "
            "Use the model that the weights were saved from."
        )
    if new:
        print(f"The last layer, {head}, starts afresh: {source} has none for {classes} classes.")
    if unused:
        warn(f"The model has no place for these weights of {source}: {some_of(unused)}.")


def for_channels(rgb: Tensor, channels: int) -> Tensor:
    """A first convolution's weight that answers a grey image about as strongly as `rgb` did."""
    weight = rgb.sum(1, keepdim=True) if channels == 1 else rgb[:, torch.arange(channels) % 3] * 3 / channels
    return weight.contiguous()


def freeze(model: nn.Module, layers: Sequence[str] | None, classes: int) -> None:
    """Freeze the named layers; without names, all but the last. Their running statistics stay too."""
    modules = dict(model.named_modules())
    for name in layers or ():
        if name not in modules:
            hint = did_you_mean(name, modules) or f" It has {some_of(list(model._modules), 12)}."
            raise RequestError(f"model.freeze: the model has no layer '{name}'.{hint}")
    if layers is None:
        frozen = set(modules.values()) - set(modules[_head(model, classes)].modules())
    else:
        frozen = {module for name in layers for module in modules[name].modules()}
    for module in frozen:
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)
        if getattr(module, "running_mean", None) is not None:
            module.training = False


def _head(model: nn.Module, classes: int) -> str:
    """The name of the layer that gives the scores."""
    kinds = nn.Linear | nn.modules.conv._ConvNd
    widths = {name: len(layer.weight) for name, layer in model.named_modules() if isinstance(layer, kinds)}
    fitting = [name for name, width in widths.items() if width == classes]
    return str((fitting or list(widths) or [""])[-1])
