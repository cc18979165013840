"""A model's state besides its weights: buffers, and the plain attributes that `forward` may change."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from runner.devices.torch_private import buffer_table


class Snapshot:
    """Taken before a step, to undo it or to see what it changed."""

    def __init__(self, model: nn.Module, others: Iterable[object] = ()) -> None:
        """The tensors among `others` are restored too."""
        self._model = model
        self._buffers = {module: dict(buffer_table(module)) for module in model.modules()}
        tensors = (each for each in (*model.buffers(), *others) if isinstance(each, Tensor))
        self._values = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors]
        self._attributes = {module: dict(_plain_attributes(module)) for module in model.modules()}

    @torch.no_grad()
    def restore(self) -> None:
        for module, buffers in self._buffers.items():
            buffer_table(module).clear()
            buffer_table(module).update(buffers)
            vars(module).update(self._attributes[module])
        for tensor, value in self._values:
            with suppress(RuntimeError):  # An expanded tensor cannot be written, so it has not changed.
                tensor.copy_(value)

    def reassigned(self) -> str | None:
        """The name of a number or tensor that was replaced. Filling in a None does not count."""
        for prefix, module in self._model.named_modules():
            now = vars(module) | buffer_table(module)
            for name, value in (self._attributes.get(module, {}) | self._buffers.get(module, {})).items():
                is_same = now.get(name) is value or (
                    isinstance(value, int | float) and now.get(name) == value
                )
                if value is not None and not is_same:
                    return f"{prefix}.{name}".lstrip(".")
        return None


def _plain_attributes(module: nn.Module) -> Iterator[tuple[str, Any]]:
    for name, value in vars(module).items():
        # A flag is usually set once, by a first step that initialises something.
        is_single = value is None or (isinstance(value, int | float | Tensor) and not isinstance(value, bool))
        if is_single or (isinstance(value, tuple) and any(isinstance(each, Tensor) for each in value)):
            yield name, value


def unsaved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Those that `state_dict` leaves out."""
    saved = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name not in saved}


def fits(model: nn.Module, weights: Mapping[str, Any], buffers: Collection[str]) -> bool:
    """Whether these are this model's weights. Buffers may differ, since `forward` can make or resize them."""
    modules = dict(model.named_modules(remove_duplicate=False))
    declared = {
        f"{path}.{name}".lstrip(".") for path, module in modules.items() for name in buffer_table(module)
    }
    free = declared | {name for name in buffers if name.rpartition(".")[0] in modules}

    def shapes(state: Mapping[str, Any]) -> dict[str, Any]:
        return {name: getattr(value, "shape", None) for name, value in state.items() if name not in free}

    own = model.state_dict()
    return own.keys() <= weights.keys() and shapes(weights) == shapes(own)


def load_weights(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Like `load_state_dict`, but it also takes buffers that `forward` has made or resized."""
    own = model.state_dict()
    for name, value in weights.items():
        if isinstance(value, Tensor) and (name not in own or own[name].shape != value.shape):
            load_buffer(model, name, value, persistent=True)
    model.load_state_dict(weights)


def load_buffer(model: nn.Module, name: str, value: Tensor, persistent: bool) -> None:
    """In place if possible, since other layers may share the tensor."""
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    own = buffer_table(module).get(attribute)
    if own is not None and own.shape == value.shape:
        own.copy_(value)
    else:
        module.register_buffer(attribute, value.to(next(model.parameters()).device), persistent)
