"""A team of several processes. Gradients travel by the device's own backend, and all else by gloo."""

import io
import os
from collections.abc import Iterator
from datetime import timedelta
from itertools import islice
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch._C._distributed_c10d import Store

from runner.backends.torch.closures import ClosureStep
from runner.backends.torch.distributed.step import SharedStep
from runner.backends.torch.process_group import ProcessGroup, T
from runner.backends.torch.step import Step
from runner.data.loaders.loaders import Batch
from runner.data.loaders.sampler import Sizes
from runner.data.loaders.samples import seed_generators
from runner.devices import Device, why_missing
from runner.devices.base import MicroBatches
from runner.devices.speedups import SpeedupFlags
from runner.errors import UnsupportedError
from runner.records.result import Status
from runner.spec import Spec
from runner.trial.stopwatch import Stopwatch, Window

_BACKENDS = {"cuda": "nccl", "cpu": "gloo"}
_WITHOUT_LIMIT = timedelta(days=365)


class DistributedGroup(ProcessGroup):
    def __init__(self, spec: Spec, store: Store, rank: int) -> None:
        self.rank, self.size, self._seed = rank, spec.processes, spec.seed
        # A little longer than the supervisor's patience, so that it is the supervisor who reports a stall.
        self._patience = timedelta(seconds=spec.stall_timeout + 60) if spec.stall_timeout else _WITHOUT_LIMIT
        distributed.init_process_group(
            "gloo", store=store, rank=rank, world_size=self.size, timeout=self._patience
        )

    def place(self, spec: Spec) -> Spec:
        if spec.device in ("cpu", "mps") or why_missing("cuda"):
            return spec
        return spec.model_copy(update={"device": f"cuda:{os.environ['LOCAL_RANK']}"})

    def share_step(self, step: Step, flags: SpeedupFlags) -> Step:
        if step.device.kind not in _BACKENDS:
            raise UnsupportedError(f"Processes cannot share a trial on {step.device.kind}. Use processes=1.")
        if isinstance(step, ClosureStep):
            raise UnsupportedError(f"{type(step.optimizer).__name__} needs processes=1.")
        flags.leave_out("cuda_graph", "the step is shared among processes")
        if not self.leads:  # Or each would drop out the same units.
            seed_generators((self._seed + 1_000_003 * self.rank) % 2**32)
        group = distributed.new_group(backend=_BACKENDS[step.device.kind], timeout=self._patience)
        self._step = SharedStep(step, group)
        return self._step

    def stopwatch(self, device: Device) -> Stopwatch:
        return _SharedStopwatch(self, device)

    def take(self, batches: Iterator[Batch], sizes: Sizes) -> MicroBatches:
        own = sizes[self.rank :: self.size]
        self._step.sizes, self._step.is_idle = sizes, not own
        return list(islice(batches, len(own) or 1))

    def add_up(self, own: Tensor) -> Tensor:
        total = own.to("cpu", copy=True)
        distributed.all_reduce(total)
        return total

    def gather(self, own: T) -> list[T]:
        # Saved by torch, since a plain pickle would bring a tensor back on the GPU that it came from.
        torch.save(own, packed := io.BytesIO())
        everyones: list[Any] = [None] * self.size
        distributed.all_gather_object(everyones, packed.getvalue())
        # These are the trial's own processes, and the state of a user's hook may be any object.
        return [torch.load(io.BytesIO(one), map_location="cpu", weights_only=False) for one in everyones]

    def of_leader(self, own: T) -> T:
        distributed.broadcast_object_list(box := [own], src=0)
        return box[0]

    def wait(self) -> None:
        distributed.all_reduce(torch.zeros(1))

    def share_buffers(self, model: nn.Module) -> None:
        leaders = self.of_leader([buffer.detach().cpu() for buffer in model.buffers()] if self.leads else [])
        for buffer, value in zip(() if self.leads else model.buffers(), leaders, strict=not self.leads):
            buffer.copy_(value)

    def diagnose(self, error: BaseException) -> tuple[Status, str] | None:
        if isinstance(error, distributed.DistError) or "gloo/transport" in str(error):
            return "killed", "Lost contact with another of the trial's processes. trial.log says how."
        return None


class _SharedStopwatch(Stopwatch):
    """All close a window after the same step, so it is the leader's clock that sets a window's length."""

    def __init__(self, process_group: DistributedGroup, device: Device) -> None:
        def synchronize() -> None:
            device.synchronize()
            process_group.wait()

        super().__init__(synchronize)  # Without joules, which would be those of one GPU.
        self._process_group, self._window_steps = process_group, 1

    def count(self, samples: int) -> bool:
        super().count(samples)
        assert self.open
        return self.open.steps >= self._window_steps or not self.open.warm

    def stop(self) -> Window:
        window = super().stop()
        state = (self.steady, self.warmup, self._window_steps)
        self.steady, self.warmup, self._window_steps = self._process_group.of_leader(state)
        return window
