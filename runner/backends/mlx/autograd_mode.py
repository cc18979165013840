"""What a model tells autograd besides its operators. A graph would lose that without a word."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from runner.devices.torch_private import storage_id, tensor_version, tree_flatten, tree_map
from runner.errors import UnsupportedError

_DATA: Any = Tensor.data
HAS_HOOK = "has a hook on a gradient"


def lost(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"The model {what}, which its translation to MLX would lose. Use framework=torch."
    )


class ExplicitDetach(TorchFunctionMode):
    """While a graph is traced, `.data`, `no_grad` and `inference_mode` become calls of `detach`."""

    def __init__(self) -> None:
        super().__init__()
        # Those that had a gradient, by the storage that their views share. Keeping them keeps the ids apart.
        self._detached: dict[int, Tensor] = {}

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Collection[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function is Tensor.register_hook:
            raise lost(HAS_HOOK)
        if function in (Tensor.detach, _DATA.__get__):
            return self._detach(args[0])
        if function == _DATA.__set__:
            function, args = Tensor.copy_, tree_map(self._detach, args)
        elif not torch.is_grad_enabled():
            args, kwargs = tree_map(self._detach, (args, kwargs))

        # In torch a gradient passes straight through a write to a detached tensor. In a graph it would stop.
        watched = list(filter(self._is_detached, tree_flatten((args, kwargs))[0]))
        versions = list(map(tensor_version, watched))
        result = function(*args, **kwargs or {})
        if versions != list(map(tensor_version, watched)):
            raise lost("changes a weight or an activation behind autograd's back")
        return result

    def _detach(self, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            return value
        if value.requires_grad:
            self._detached[storage_id(value.untyped_storage())] = value
        return value.detach()

    def _is_detached(self, value: Any) -> bool:
        is_plain = isinstance(value, Tensor) and not value.requires_grad and value.layout == torch.strided
        return is_plain and storage_id(value.untyped_storage()) in self._detached
