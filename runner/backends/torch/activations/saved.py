"""What stays in memory of a saved tensor whose values have been written to disk or dropped."""

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import saved_tensors_hooks

from runner.devices.torch_private import tensor_version


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor can be rebuilt from its storage and a `View`."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


class View:
    """A tensor's dtype, offset, shape and strides. Other strides would change the gradients' rounding."""

    def __init__(self, tensor: Tensor) -> None:
        self._dtype = tensor.dtype
        self._geometry = tensor.storage_offset(), tensor.shape, tensor.stride()

    def of(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, *self._geometry)


class VersionCheck:
    """Autograd's check that a saved tensor was not changed in place, which saved-tensor hooks turn off."""

    def __init__(self, tensor: Tensor) -> None:
        self._shape, self._saved = list(tensor.shape), tensor_version(tensor)
        self._counter = tensor.detach()
        if is_plain(tensor):
            # The detached tensor still shares the version counter, but no longer holds the memory.
            self._counter.data = tensor.new_empty(0)

    def check(self) -> None:
        if tensor_version(self._counter) != self._saved:
            raise RuntimeError(
                f"A tensor of shape {self._shape} that is needed for the gradients has been modified by an "
                "inplace operation. Write that operation out of place: x = x + y, not x += y."
            )


def shapes_only() -> saved_tensors_hooks:
    """Hooks that keep no activations and return zeros for them, for a pass that is only counted."""

    def pack(tensor: Tensor) -> Tensor | tuple[View, int, torch.device]:
        if not (is_plain(tensor) and tensor.is_floating_point()):
            return tensor.detach()
        return View(tensor), tensor.untyped_storage().nbytes(), tensor.device

    def unpack(packed: Tensor | tuple[View, int, torch.device]) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        view, size, device = packed
        return view.of(torch.zeros(size, dtype=torch.uint8, device=device).untyped_storage())

    return saved_tensors_hooks(pack, unpack)
