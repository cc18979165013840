"""What training changes in the model and the task that `load_state_dict` would not bring back.

Examples are a counter that fades a loss in, a recurrent state, and the layers that a hook has thawed.
"""

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from runner.backends.torch.model_state import load_buffer
from runner.devices.torch_private import tensor_version, tree_leaves, tree_map

_TORCHS_OWN = vars(nn.Module()).keys() - {"training"}


class MutatedState:
    """Make it before the first step. It saves only the attributes that differ from what they were then."""

    def __init__(self, model: nn.Module, task: nn.Module, device: torch.device) -> None:
        self._modules, self._device = nn.ModuleDict({"model": model, "task": task}), device
        self._first = {key: _versions(value) for key, value in self._attributes()}

    def state_dict(self) -> dict[str, Any]:
        task = self._modules["task"]
        saved = task.state_dict().keys()
        return {
            "attributes": [
                self._pack(key, value)
                for key, value in self._attributes()
                if _versions(value) != self._first.get(key)
            ],
            "task_buffers": [(name, buffer, name in saved) for name, buffer in task.named_buffers()],
            "requires_grad": {name: p.requires_grad for name, p in self._modules.named_parameters()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        modules = dict(self._modules.named_modules())
        for (path, name), value, was_written_in_place, stays_on_cpu in state["attributes"]:
            if path not in modules:
                continue
            own = vars(modules[path])
            if was_written_in_place and getattr(own.get(name), "shape", None) == value.shape:
                own[name].detach().copy_(value)  # Other layers may share the tensor.
            else:
                own[name] = value if stays_on_cpu else tree_map(self._to_device, value)
        for name, value, is_persistent in state["task_buffers"]:
            load_buffer(self._modules, f"task.{name}", value, is_persistent)
        for name, parameter in self._modules.named_parameters():
            parameter.requires_grad_(state["requires_grad"].get(name, parameter.requires_grad))

    def _attributes(self) -> Iterator[tuple[tuple[str, str], Any]]:
        for path, module in self._modules.named_modules():
            for name, value in vars(module).items():
                if name not in _TORCHS_OWN and _is_plain(value):
                    yield (path, name), value

    def _pack(self, key: tuple[str, str], value: Any) -> tuple[Any, ...]:
        first = self._first.get(key, [])
        was_written_in_place = isinstance(value, Tensor) and [identity for identity, _ in first] == [
            _TensorIdentity(value)
        ]
        is_on_cpu = all(leaf.is_cpu for leaf in tree_leaves(value) if isinstance(leaf, Tensor))
        detached = tree_map(lambda leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf, value)
        return key, detached, was_written_in_place, is_on_cpu and self._device.type != "cpu"

    def _to_device(self, leaf: Any) -> Any:
        return leaf.to(self._device) if isinstance(leaf, Tensor) else leaf


class _TensorIdentity:
    """Compares tensors by identity, and does not keep them alive."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = weakref.ref(tensor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _TensorIdentity) and self._tensor() is other._tensor()


def _versions(value: Any) -> list[tuple[Any, int]]:
    """They are equal for as long as no part of the value is replaced or written to."""
    return [
        (_TensorIdentity(leaf), tensor_version(leaf)) if isinstance(leaf, Tensor) else (leaf, 0)
        for leaf in tree_leaves(value)
    ]


def _is_plain(value: Any) -> bool:
    """Whether it loads with `weights_only`. A Parameter does not count, since it must not be replaced."""
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(type(key) in (str, int) and _is_plain(each) for key, each in value.items())
    if type(value) is Tensor:
        return not value.is_inference()
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, np.number)
