"""NVIDIA's GPUs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from runner.common.text import format_bytes
from runner.devices.base import Device, Peak, Replayer
from runner.devices.cuda_graphs import Graphs
from runner.errors import UnsupportedError
from runner.records.result import Status
from runner.spec import Spec


class Cuda(Device):
    kind = "cuda"
    pins_memory = True

    def __init__(self, spec: Spec, index: int) -> None:
        super().__init__(spec, index)
        torch.cuda.set_device(self.torch)
        self._ampere_or_later = torch.cuda.get_device_capability() >= (8, 0)
        if self.dtype == torch.bfloat16 and not self._ampere_or_later:
            raise UnsupportedError(f"{self.chip()} has no bf16 arithmetic. Use precision=fp16.")
        # Set either way: torch's default quietly rounds fp32 convolutions to TF32.
        self.tf32 = spec.tf32 and self._ampere_or_later
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = self.tf32
        self._baseline = self._peak = self._first_run_peak = 0
        self._repeated = False
        self._is_capped = self.memory_budget() < self.total_memory()
        # Set either way: the cap belongs to the process.
        torch.cuda.set_per_process_memory_fraction(self.memory_budget() / self.total_memory())

    @classmethod
    def why_missing(cls, index: int) -> str | None:
        if not torch.backends.cuda.is_built():
            return (
                "This build of torch has no CUDA. With an NVIDIA GPU, install a CUDA build from pytorch.org."
            )
        if not torch.cuda.is_available():
            return "torch finds no NVIDIA GPU. Check that nvidia-smi shows one, and CUDA_VISIBLE_DEVICES."
        count = torch.cuda.device_count()
        if index >= count:
            return f"There is no cuda:{index}. This machine's last GPU is cuda:{count - 1}."
        return None

    def chip(self) -> str:
        return torch.cuda.get_device_name()

    def total_memory(self) -> int:
        return int(torch.cuda.get_device_properties().total_memory)

    def versions(self) -> dict[str, str]:
        return {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}

    def diagnose(self, error: BaseException) -> tuple[Status, str] | None:
        if self._is_capped and "CUDA out of memory" in str(error) and self._has_free(self.memory_budget()):
            return self._passed_limit()
        signs = ("CUDA out of memory", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
        if any(sign in str(error) for sign in signs):
            return "oom", f"Out of memory on the GPU, which has {format_bytes(self.total_memory())}."
        return None

    def _has_free(self, size: int) -> bool:
        """Whether other programs leave this process so much."""
        return torch.cuda.memory_reserved() + torch.cuda.mem_get_info()[0] >= size

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def receive(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.torch, non_blocking=True)

    def normalise(self, images: Tensor, scale: Tensor, shift: Tensor, layout: torch.memory_format) -> Tensor:
        # One kernel converts, scales and lays out.
        inputs = torch.empty(images.shape, device=self.torch, memory_format=layout)
        return torch.addcmul(shift, images, scale, out=inputs)

    def rng_state(self) -> list[Tensor]:
        return [*super().rng_state(), torch.cuda.get_rng_state()]

    def set_rng_state(self, state: list[Tensor]) -> None:
        super().set_rng_state(state)
        torch.cuda.set_rng_state(state[1])

    def fast_defaults(self) -> set[str]:
        defaults = super().fast_defaults() | {"cuda_graph", "cudnn_benchmark"}
        # The layout pays on tensor cores, which true fp32 does not use.
        return defaults | {"channels_last"} if self.dtype != torch.float32 or self.tf32 else defaults

    def apply_speedups(self, on: dict[str, bool]) -> None:
        torch.backends.cudnn.benchmark = on["cudnn_benchmark"]

    def replayer(self, on_failure: Callable[[str], None]) -> Replayer:
        return Graphs(self.torch, on_failure)

    def has_room_for(self, data_bytes: int) -> bool:
        return data_bytes <= min(torch.cuda.mem_get_info()[0], self.memory_budget()) / 4

    def start_peak(self) -> None:
        self._baseline = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()

    def sample_peak(self) -> None:
        self._repeated = True

    @contextmanager
    def first_run(self) -> Iterator[None]:
        # cuDNN and the compiler try out kernels in all free memory, which training does not need.
        if not (torch.backends.cudnn.benchmark or self.spec.compile):
            yield
            return
        self._peak, repeated = max(self._peak, torch.cuda.max_memory_allocated()), self._repeated
        yield
        self._first_run_peak = max(self._first_run_peak, torch.cuda.max_memory_allocated())
        self._repeated = repeated
        torch.cuda.reset_peak_memory_stats()

    def peak(self) -> Peak:
        peak, method = max(self._peak, torch.cuda.max_memory_allocated()), "torch.cuda.max_memory_allocated"
        if not self._repeated:
            peak = max(peak, self._first_run_peak)
        elif self._first_run_peak:
            method += ", without the steps that tune kernels"
        return Peak(peak - self._baseline, method)

    def memory_now(self) -> dict[str, float]:
        return {
            "allocated_bytes": torch.cuda.memory_allocated(),
            "reserved_bytes": torch.cuda.memory_reserved(),
        }

    def joules(self) -> float | None:
        return self._millijoules() / 1000 if self._millijoules else None

    @cached_property
    def _millijoules(self) -> Callable[[], Any] | None:
        try:
            import pynvml
        except ImportError:
            return None
        try:
            pynvml.nvmlInit()
            # By UUID, because NVML numbers the cards without regard to CUDA_VISIBLE_DEVICES.
            card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties().uuid}")
            pynvml.nvmlDeviceGetTotalEnergyConsumption(card)
        except pynvml.NVMLError:
            return None
        return lambda: pynvml.nvmlDeviceGetTotalEnergyConsumption(card)

    # Profiling

    def traced_activities(self) -> list[torch.profiler.ProfilerActivity]:
        return [torch.profiler.ProfilerActivity.CUDA]
