"""What a forward pass saves for the backward pass: kept, recomputed, or moved to the host or the disk."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch import nn

from runner.backends.torch.activations.blocks import Block, find_blocks, named_blocks
from runner.backends.torch.activations.compiling import CannotCompileError, compile_each_block, compile_whole
from runner.backends.torch.activations.host_memory import HostMemory
from runner.backends.torch.activations.optimizer_state import OffloadedOptimizerState
from runner.backends.torch.activations.recompute import Recomputation
from runner.backends.torch.activations.saved import shapes_only
from runner.backends.torch.activations.spill import Spill
from runner.backends.torch.activations.spill_file import SpillFile
from runner.backends.torch.activations.staged_file import StagedSpillFile
from runner.backends.torch.activations.store import Store
from runner.backends.torch.activations.wrapping import Forward
from runner.common.text import some_of
from runner.devices import Device
from runner.devices.cuda_copies import CopyStream
from runner.devices.speedups import SpeedupFlags
from runner.errors import UnsupportedError, warn
from runner.records.metrics_log import MetricsLog
from runner.records.result import Result
from runner.spec.advice import FASTEST_DISK_BYTES_PER_SECOND, wear
from runner.spec.memory import MemorySpec, no_host_memory

__all__ = ["Activations", "CannotCompileError", "manage_activations"]

_WEARING_BYTES = 300e9


class Activations:
    def __init__(
        self,
        spec: MemorySpec,
        blocks: Sequence[Block],
        recomputation: Recomputation | None,
        spill: Spill | None,
        max_seconds: float | None,
    ) -> None:
        self.recomputation, self.spill = recomputation, spill
        self._blocks = blocks
        # Unasked, it would cost activations=host its CUDA graphs.
        moves_state = spec.offload.optimizer_state
        if spec.activations == "host":
            moves_state = bool(moves_state)
        self.offloaded = OffloadedOptimizerState(spill, moves_state) if spill else None
        self._max_seconds = max_seconds or math.inf

    def state_dict(self) -> dict[str, int]:
        return {"written_bytes": self.spill.store.total_bytes() if self.spill else 0}

    def load_state_dict(self, state: dict[str, int]) -> None:
        if self.spill:
            self.spill.store.written_bytes = state["written_bytes"]

    def compile(self, forward: Forward, dynamic: bool | None, apart: Sequence[Block] = ()) -> Forward:
        """`torch.compile` for a forward pass that runs within `saving`, or only for its blocks `apart`."""
        if self.spill or apart:
            return compile_each_block(forward, self._blocks or apart, self.recomputation, dynamic)
        if self.recomputation:
            return compile_whole(forward, self.recomputation, dynamic)
        return torch.compile(forward, dynamic=dynamic)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Wraps a training forward pass. Outside it, the model is as it was built."""
        with ExitStack() as stack:
            for method in (self.recomputation, self.spill):
                if method:
                    stack.enter_context(method.active())
            yield

    @contextmanager
    def passes(self, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        """Wraps all the forward and backward passes of a step."""
        with ExitStack() as stack:
            if self.spill and self.offloaded:
                stack.callback(self.spill.store.end_step)
                stack.enter_context(self.offloaded.away(optimizer))
            yield

    def counting(self) -> AbstractContextManager[object]:
        """Wraps a pass that is only counted: it recomputes nothing, yet fits where training does."""
        return shapes_only() if self.recomputation or self.spill else nullcontext()

    def report(self, result: Result) -> None:
        applied, metrics = result.applied, result.metrics
        applied.recomputed_blocks = self.recomputation.names if self.recomputation else None
        if self.spill and self.offloaded:
            store = self.spill.store
            applied.spill_cache_bypass = store.cache_bypass if isinstance(store, SpillFile) else None
            applied.optimizer_state_spilled = self.offloaded.was_spilled
            if metrics.steps:
                metrics.spill_bytes = store.total_bytes()
                metrics.spill_bytes_per_step = metrics.spill_bytes // metrics.steps

    def warn_of_ssd_wear(self, total_steps: int, metrics_log: MetricsLog) -> None:
        """Call it after the first step, while stopping still spares the disk."""
        if not (self.spill and self.offloaded and isinstance(self.spill.store, SpillFile)):
            return
        # The first step had no optimizer state to write.
        planned: float = (self.spill.store.written_bytes + self.offloaded.bytes_per_step()) * total_steps
        planned = min(planned, self._max_seconds * FASTEST_DISK_BYTES_PER_SECOND)
        if planned >= _WEARING_BYTES:
            metrics_log.add("wear", 1, {"planned_bytes": planned})
            warn(wear(planned))


def manage_activations(
    model: nn.Module, spec: MemorySpec, device: Device, flags: SpeedupFlags, max_seconds: float | None = None
) -> Activations:
    """`max_seconds` is the training's time limit, which bounds how much can be written to the disk."""
    recomputes = spec.activations in ("recompute", "both")
    store = _store(spec, device, flags)
    blocks: list[Block] = []
    if recomputes or store:
        blocks = named_blocks(model, spec.offload.blocks) if spec.offload.blocks else find_blocks(model)
    if recomputes:
        blocks = _recomputable(blocks, device)
    if store and not blocks:
        flags.leave_out("compile", f"activations={spec.activations} compiles block by block, and found none")
    recomputation = Recomputation(blocks, device) if recomputes and blocks else None
    return Activations(spec, blocks, recomputation, Spill(store) if store else None, max_seconds)


def _store(spec: MemorySpec, device: Device, flags: SpeedupFlags) -> Store | None:
    if spec.activations == "host":
        if device.kind != "cuda":
            raise UnsupportedError(no_host_memory(device.kind))
        if spec.offload.optimizer_state:
            flags.leave_out("cuda_graph", "offload.optimizer_state moves tensors that a graph needs in place")
        return HostMemory(CopyStream(device.torch))
    if spec.activations in ("disk", "both"):
        flags.leave_out("cuda_graph", f"a graph cannot wait for the disk of activations={spec.activations}")
        if device.kind == "cuda":
            return StagedSpillFile(spec.offload.folder, CopyStream(device.torch))
        return SpillFile(spec.offload.folder)
    return None


def _recomputable(blocks: list[Block], device: Device) -> list[Block]:
    if not blocks:
        warn(
            "Nothing was recomputed: the model has no blocks of layers. "
            "Group its layers in modules or an nn.Sequential, or use activations=disk."
        )
    kept = [block.name for block in blocks if device.kind == "cuda" and _has_recurrent_dropout(block)]
    if kept:
        warn(
            f"These blocks were not recomputed, since cuDNN cannot repeat a recurrent layer's dropout: "
            f"{some_of(kept)}. activations=host works for them."
        )
    return [block for block in blocks if block.name not in kept]


def _has_recurrent_dropout(block: Block) -> bool:
    return any(
        isinstance(part, nn.RNNBase) and part.dropout and part.num_layers > 1 for part in block.modules()
    )
