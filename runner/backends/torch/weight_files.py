"""Writing a module's weights: portably for the user, or quickly for the trial's own use."""

import pickle
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from runner.backends.torch import model_state
from runner.distributed.process_group import ProcessGroup
from runner.models import base_weights
from runner.records.files import replacing


def save(module: nn.Module, path: Path) -> None:
    trained = base_weights.trained_state(module)
    state = {name: _portable(x) if isinstance(x, Tensor) else x for name, x in trained.items()}
    with replacing(path) as scratch, scratch.open("wb") as file:
        torch.save(state, file)


def buffer_checksum(module: nn.Module) -> int:
    """Of the dense buffers that `save` writes."""
    saved, checksum = module.state_dict().keys(), 0
    for name, buffer in module.named_buffers():
        if name in saved and buffer.layout == torch.strided and not is_lazy(buffer):
            checksum = zlib.crc32(
                buffer.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data, checksum
            )
    return checksum


def _portable(tensor: Tensor) -> Tensor:
    """On the CPU and contiguous, so that its file loads on any machine."""
    return tensor.cpu().contiguous() if tensor.layout == torch.strided else tensor.cpu()


def stash(modules: Sequence[nn.Module], path: Path, may_thaw: bool = False) -> None:
    """The tensors are written as they lie, so the model is never held twice."""
    together = nn.ModuleList(modules)
    # Frozen weights are left out, unless a hook may train them later.
    base = [] if may_thaw else [f"0.{name}" for name in base_weights.probes_of(modules[0])]
    weights = together.state_dict()
    for name in base:
        del weights[name]
    content = {"weights": weights, "base": base, "buffers": [name for name, _ in together.named_buffers()]}
    with path.open("wb") as file:
        torch.save(content, file)


def unstash(modules: Sequence[nn.Module], path: Path, process_group: ProcessGroup) -> bool:
    together, content = nn.ModuleList(modules), None
    if process_group.is_leader:
        with suppress(pickle.UnpicklingError):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=process_group.size == 1)
    content = process_group.broadcast(content)
    if content is None:
        return False
    weights = base_weights.completed(together, content["weights"], content.get("base", ()))
    if not model_state.fits(together, weights, content["buffers"]):
        return False
    model_state.load_weights(together, weights)
    return True
