"""Splits a step's memory by its use. It adds up tensors, so the figures mean the same on every device."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from runner.backends.torch.step import Step
from runner.devices.base import MicroBatches
from runner.devices.torch_private import sparse_values, tree_map
from runner.tools.profiler.stepping import around_phases


def split_memory(step: Step, micro_batches: MicroBatches) -> dict[str, int]:
    # A batch can be a view of the whole epoch's rows, and would then count as all of them.
    micro_batches = tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, list(micro_batches))
    weights = _storages([*step.model.parameters(), *step.model.buffers()])
    split = {"weights": sum(weights.values()), "gradients": 0, "optimizer_state": 0, "activations": 0}
    saved: dict[int, int] = {}

    def save(tensor: Tensor) -> Tensor:
        saved.update(_storages([tensor]))
        return tensor.detach()

    @contextmanager
    def counting(phase: str) -> Iterator[None]:
        if phase == "optimizer":
            split["gradients"] = sum(_storages(p.grad for p in step.model.parameters()).values())
        saved.clear()
        yield
        if phase == "forward":
            kept = sum(size for address, size in saved.items() if address not in weights)
            split["activations"] = max(split["activations"], kept)

    with around_phases(step, counting), saved_tensors_hooks(save, lambda tensor: tensor):
        step(micro_batches)
    state = (value for values in step.optimizer.state.values() for value in values.values())
    # L-BFGS keeps its history in lists.
    items = (item for value in state for item in (value if isinstance(value, list) else [value]))
    split["optimizer_state"] = sum(_storages(items).values())
    return split


def _storages(values: Iterable[object]) -> dict[int, int]:
    """Sizes by address, so that views and tied weights count once."""
    tensors = (value for value in values if isinstance(value, Tensor))
    storages = ((sparse_values(each) if each.is_sparse else each).untyped_storage() for each in tensors)
    return {storage.data_ptr(): storage.nbytes() for storage in storages}
