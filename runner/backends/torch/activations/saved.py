"""What is left of a saved tensor once its values are elsewhere."""

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import saved_tensors_hooks

from runner.devices.torch_private import tensor_version


def is_plain(tensor: Tensor) -> bool:
    """Whether a storage and a `View` say all there is to say about it."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


class View:
    """How a tensor lies in its storage. Other strides would round differently in the backward pass."""

    def __init__(self, tensor: Tensor) -> None:
        self._dtype = tensor.dtype
        self._geometry = tensor.storage_offset(), tensor.shape, tensor.stride()

    def of(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, *self._geometry)


class Version:
    """Autograd's check that a saved tensor was not changed in place, which it skips under hooks."""

    def __init__(self, tensor: Tensor) -> None:
        self._shape, self._saved = list(tensor.shape), tensor_version(tensor)
        self._counter = tensor.detach()
        if is_plain(tensor):
            self._counter.data = tensor.new_empty(0)  # It goes on counting, but lets go of the memory.

    def check(self) -> None:
        if tensor_version(self._counter) != self._saved:
            raise RuntimeError(
                f"A tensor of shape {self._shape} that is needed for the gradients has been modified by an "
                "inplace operation. Write that operation out of place: x = x + y, not x += y."
            )


def shapes_only() -> saved_tensors_hooks:
    """Activations come back as zeros. The backward pass does the same work, and its result means nothing."""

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
