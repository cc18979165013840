"""Replaying work as CUDA graphs.

The first time a shape comes up it runs as usual; the second time it is captured, which runs nothing,
and then replayed. So every batch is trained on exactly once, and there are no updates to undo.
"""

import gc
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from runner.common.text import first_line
from runner.devices.base import Device, MicroBatches, Work
from runner.devices.host_random import HostRandomness
from runner.devices.torch_private import tree_leaves, tree_map


def is_capturing(device: Device) -> bool:
    """Whether work is being recorded rather than run, so that no value can be read back."""
    return device.kind == "cuda" and torch.cuda.is_current_stream_capturing()


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    # The tensors that the graph reads its batches from.
    inputs: list[Tensor]

    def replay(self, micro_batches: MicroBatches) -> None:
        for target, tensor in zip(self.inputs, _tensors(micro_batches), strict=True):
            target.copy_(tensor, non_blocking=True)
        self.graph.replay()


def _tensors(micro_batches: MicroBatches) -> list[Tensor]:
    parts = [part for batch in micro_batches for part in batch]
    if all(isinstance(part, Tensor) for part in parts):  # Much quicker than walking a nest.
        return parts
    return [leaf for leaf in tree_leaves(parts) if isinstance(leaf, Tensor)]


class Graphs:
    def __init__(
        self, device: torch.device, on_failure: Callable[[str], None], stream: torch.cuda.Stream | None = None
    ) -> None:
        self._device = device
        self._on_failure = on_failure
        self._tried: set[Hashable] = set()
        self._graphs: dict[Hashable, _Graph] = {}
        # Capture needs a stream other than the default. Using it for all work saves workspaces.
        torch.cuda.synchronize()
        self._stream = stream or torch.cuda.Stream()
        torch.cuda.set_stream(self._stream)

    def is_ready(self, key: Hashable) -> bool:
        return key in self._graphs

    def run(self, key: Hashable, work: Work, micro_batches: MicroBatches) -> None:
        if key in self._graphs:
            self._graphs[key].replay(micro_batches)
        elif key not in self._tried:
            # An eager run cannot use the graphs' memory pool, so keeping them would double the memory.
            self._release()
            work(micro_batches)
            self._tried.add(key)
        elif (obstacle := self._capture(key, work, micro_batches)) is None:
            self._graphs[key].replay(micro_batches)
        else:
            self._release()
            self._on_failure(obstacle)
            work(micro_batches)

    def forget(self) -> None:
        self._tried.clear()
        self._release()

    def _release(self) -> None:
        if self._graphs:
            torch.cuda.synchronize()
            self._graphs.clear()
            torch.cuda.empty_cache()

    def _capture(self, key: Hashable, work: Work, micro_batches: MicroBatches) -> str | None:
        """Returns the reason if the work cannot be captured."""
        inputs = tree_map(
            lambda x: torch.empty_like(x, device=self._device) if isinstance(x, Tensor) else x,
            list(micro_batches),
        )
        # The graphs can share memory, since none leaves a tensor in it for another to read.
        pool = next((held.graph.pool() for held in self._graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        host_random = HostRandomness()
        try:
            # Only this thread is restricted: a loader's pinning thread goes on calling CUDA.
            with (
                _keeping_garbage(),
                torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
            ):
                _without_waiting(work, inputs)
        except RuntimeError as error:
            host_random.restore()
            self._end_failed_capture()
            return f"the step cannot be captured ({first_line(_first_failure(error))})"
        if host_random.was_used():
            host_random.restore()
            return "the model draws random numbers on the CPU, which a graph would freeze"
        self._graphs[key] = _Graph(graph, _tensors(inputs))
        return None

    def _end_failed_capture(self) -> None:
        # A failed capture leaves CUDA's generator in capture mode. A successful one resets it.
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=self._stream, capture_error_mode="thread_local"):
            torch.zeros(1, device=self._device)


@contextmanager
def _keeping_garbage() -> Iterator[None]:
    """Garbage can hold an earlier graph or pinned memory, and freeing either spoils a capture."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def _first_failure(error: BaseException) -> BaseException:
    """After one failure, all that follows in a capture fails too, and names no cause."""
    while "previous error during capture" in str(error) and error.__context__:
        error = error.__context__
    return error


def _without_waiting(work: Work, micro_batches: MicroBatches) -> None:
    """Have torch raise at a read-back before CUDA sees it, which would spoil the whole capture."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        work(micro_batches)
    finally:
        torch.cuda.set_sync_debug_mode(before)
