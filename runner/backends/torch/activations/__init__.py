"""What a forward pass saves for the backward pass: kept, recomputed, or written to disk."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
from torch import nn

from runner.backends.torch.activations.blocks import find_blocks, named_blocks
from runner.backends.torch.activations.optimizer_state import OffloadedOptimizerState
from runner.backends.torch.activations.recompute import Recomputation
from runner.backends.torch.activations.saved import shapes_only
from runner.backends.torch.activations.spill import Spill
from runner.backends.torch.activations.spill_file import SpillFile
from runner.devices import Device
from runner.devices.speedups import SpeedupFlags
from runner.errors import warn
from runner.records.metrics_log import MetricsLog
from runner.records.result import Result
from runner.spec.advice import FASTEST_DISK_BYTES_PER_SECOND, wear
from runner.spec.memory import MemorySpec

__all__ = ["Activations", "manage_activations"]

_WEARING_BYTES = 300e9


class Activations:
    def __init__(
        self,
        spec: MemorySpec,
        recomputation: Recomputation | None,
        spill: Spill | None,
        max_seconds: float | None,
    ) -> None:
        self.recomputation, self.spill = recomputation, spill
        self.offloaded = OffloadedOptimizerState(spill, spec.offload.optimizer_state) if spill else None
        self._max_seconds = max_seconds or math.inf

    def state_dict(self) -> dict[str, int]:
        return {"written_bytes": self.spill.file.written_bytes if self.spill else 0}

    def load_state_dict(self, state: dict[str, int]) -> None:
        if self.spill:
            self.spill.file.written_bytes = state["written_bytes"]

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Wraps a training forward pass. Outside it, the model is as it was built."""
        with ExitStack() as stack:
            for method in (self.recomputation, self.spill):
                if method:
                    stack.enter_context(method.active())
            yield

    def passes(self, optimizer: torch.optim.Optimizer) -> AbstractContextManager[object]:
        """Wraps all the forward and backward passes of a step."""
        return self.offloaded.on_disk(optimizer) if self.offloaded else nullcontext()

    def counting(self) -> AbstractContextManager[object]:
        """Wraps a pass that is only counted: it recomputes nothing, yet fits where training does."""
        return shapes_only() if self.recomputation or self.spill else nullcontext()

    def report(self, result: Result) -> None:
        applied, metrics = result.applied, result.metrics
        applied.recomputed_blocks = self.recomputation.names if self.recomputation else None
        if self.spill and self.offloaded:
            applied.spill_cache_bypass = self.spill.file.cache_bypass
            applied.optimizer_state_spilled = self.offloaded.was_spilled
            if metrics.steps:
                metrics.spill_bytes = self.spill.file.written_bytes
                metrics.spill_bytes_per_step = self.spill.file.written_bytes // metrics.steps

    def warn_of_ssd_wear(self, total_steps: int, metrics_log: MetricsLog) -> None:
        """Call it after the first step, while stopping still spares the disk."""
        if not (self.spill and self.offloaded):
            return
        # The first step had no optimizer state to write.
        planned: float = (self.spill.file.written_bytes + self.offloaded.bytes_per_step()) * total_steps
        planned = min(planned, self._max_seconds * FASTEST_DISK_BYTES_PER_SECOND)
        if planned >= _WEARING_BYTES:
            metrics_log.add("wear", 1, {"planned_bytes": planned})
            warn(wear(planned))


def manage_activations(
    model: nn.Module, spec: MemorySpec, device: Device, flags: SpeedupFlags, max_seconds: float | None = None
) -> Activations:
    """`max_seconds` is the training's time limit, which bounds how much can be written to the disk."""
    recomputation = _recomputation(model, spec, device) if spec.activations in ("recompute", "both") else None
    spill = Spill(SpillFile(spec.offload.folder)) if spec.activations in ("disk", "both") else None
    if recomputation or spill:
        setting = f"activations={spec.activations}"
        flags.leave_out("cuda_graph", f"{setting} works on the host, which a graph does not replay")
        flags.leave_out("compile", f"{setting} acts between layers, which the compiler joins into one")
    return Activations(spec, recomputation, spill, max_seconds)


def _recomputation(model: nn.Module, spec: MemorySpec, device: Device) -> Recomputation | None:
    names = spec.offload.blocks
    blocks = named_blocks(model, names) if names else find_blocks(model)
    if not blocks:
        warn(
            "Nothing was recomputed: the model has no blocks of layers. "
            "Group its layers in modules or an nn.Sequential, or use activations=disk."
        )
        return None
    return Recomputation(blocks, device)
