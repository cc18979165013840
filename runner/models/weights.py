"""Starting from trained weights, and keeping some of them as they are."""

import importlib
import pickle
from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.common.text import did_you_mean, first_line, some_of
from runner.devices.torch_private import buffer_table, copy_layer_versions
from runner.errors import RequestError, warn
from runner.models.heads import find_heads

# Where training scripts keep the weights in a checkpoint, and what wrappers put before their names.
_HOLDERS = ("state_dict", "model_state_dict", "model", "weights")
_PREFIXES = ("module.", "_orig_mod.", "model.")


def read_weights(file: Path) -> dict[str, Any]:
    """Reads only tensors, so that nothing in the file can run as code."""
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
    except Exception as error:  # A damaged file can raise any kind of error.
        raise RequestError(
            f"Cannot read the weights in {file}: {first_line(error)[:100]}. Replace it."
        ) from None
    if isinstance(content, Mapping):
        content = next((content[key] for key in _HOLDERS if isinstance(content.get(key), Mapping)), content)
    if not isinstance(content, dict) or not any(isinstance(value, Tensor) for value in content.values()):
        raise RequestError(f"{file} holds no state_dict. Save one: torch.save(model.state_dict(), ...).")
    return content


def load_into(model: nn.Module, weights: Mapping[str, Any], heads: Collection[str], source: object) -> None:
    """All of the model must be there, except for heads that were made for other classes."""
    own = model.state_dict()
    state = OrderedDict(weights)
    for prefix in _PREFIXES * 2:
        if not state.keys() & own.keys():
            state = OrderedDict((str(key).removeprefix(prefix), value) for key, value in state.items())
    copy_layer_versions(state, weights, own)
    _fill_empty_buffers(model, state)
    own = model.state_dict()

    stem = next((key for key, value in own.items() if getattr(value, "ndim", 0) == 4), "")
    if stem in state and state[stem].shape[1:2] == (3,) and own[stem].shape[1] != 3:
        state[stem] = for_channels(state[stem], own[stem].shape[1])
    for key in [key for key, value in own.items() if isinstance(value, Tensor) and key in state]:
        if (shape := getattr(state[key], "shape", ())) != own[key].shape:
            if key.rpartition(".")[0] not in heads:
                raise RequestError(
                    f"{source} does not fit this model: {key} is {tuple(shape)} there and "
                    f"{tuple(own[key].shape)} here. Use the model that the weights were saved from."
                )
            del state[key]

    missing, unused = model.load_state_dict(state, strict=False)
    new = [key for key in missing if key.rpartition(".")[0] in heads]
    absent = [key for key in missing if key not in new and not key.endswith("num_batches_tracked")]
    if absent or len(missing) == len(own):
        raise RequestError(
            f"{source} does not fit this model: it lacks {some_of(absent or missing)}. "
            "Use the model that the weights were saved from."
        )
    if new:
        fresh = ", ".join(dict.fromkeys(key.rpartition(".")[0] for key in new))
        print(f"The last layer, {fresh}, starts afresh: {source} has none of its size.")
    if unused:
        warn(f"The model has no place for these weights of {source}: {some_of(unused)}.")


def _fill_empty_buffers(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Make room for buffers that `forward` fills in, which a new model holds as None or empty."""
    for path, module in model.named_modules():
        for name, own in buffer_table(module).items():
            saved = state.get(f"{path}.{name}".lstrip("."))
            # A norm layer holds None for the running statistics that it was told not to keep.
            is_unwanted = getattr(module, "track_running_stats", True) is False
            if isinstance(saved, Tensor) and (own is None or own.numel() == 0) and not is_unwanted:
                setattr(module, name, saved.clone())


def for_channels(rgb: Tensor, channels: int) -> Tensor:
    """Adapt a first convolution's RGB weight to other channels, keeping the scale of its output."""
    weight = rgb.sum(1, keepdim=True) if channels == 1 else rgb[:, torch.arange(channels) % 3] * 3 / channels
    return weight.contiguous()


def freeze_layers(model: nn.Module, layers: Sequence[str] | None, heads: Collection[str]) -> None:
    """Freeze the named layers or, without names, all but the heads. Their running statistics stay too."""
    modules = dict(model.named_modules())
    for name in layers or ():
        if name not in modules:
            hint = (
                did_you_mean(name, modules) or f" It has {some_of(list(dict(model.named_children())), 12)}."
            )
            raise RequestError(f"model.freeze: the model has no layer '{name}'.{hint}")
    if layers is None:
        frozen = set(modules.values()) - {module for name in heads for module in modules[name].modules()}
    else:
        frozen = {module for name in layers for module in modules[name].modules()}
    tied_to_heads = {p for name in heads for p in modules[name].parameters()} if layers is None else set()
    for module in frozen:
        for parameter in set(module.parameters(recurse=False)) - tied_to_heads:
            parameter.requires_grad_(False)
        if getattr(module, "running_mean", None) is not None:
            module.training = False


def load_weights(model: nn.Module, weights: Mapping[str, Any], classes: int, source: object) -> None:
    """`load_into` for users' scripts, which have no data to find several heads with."""
    load_into(model, weights, find_heads(model, classes), source)


def freeze(model: nn.Module, layers: Sequence[str] | None, classes: int) -> None:
    """`freeze_layers` for users' scripts, likewise."""
    freeze_layers(model, layers, find_heads(model, classes))
