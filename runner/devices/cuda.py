"""NVIDIA's GPUs."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from runner.common import machine
from runner.common.text import first_line, format_bytes
from runner.devices.base import Device, Peak, Replayer
from runner.devices.cuda_graphs import Graphs
from runner.devices.energy import EnergyMeter
from runner.devices.nvml import Card
from runner.devices.torch_private import free_cublas_workspaces
from runner.errors import UnsupportedError, warn
from runner.records.result import Status
from runner.spec.device import DeviceSpec

T = TypeVar("T")

# Out-of-memory errors as the CUDA runtime, its libraries and Triton word them.
_OUT_OF_MEMORY = re.compile(r"(?i:cuda).{0,20}out of memory|_ALLOC_FAILED")
# The same from torch's default allocator and from cudaMallocAsync. Only these two enforce `memory_limit`.
_ALLOCATOR_FULL = re.compile(r"CUDA out of memory|Allocation on device|would exceed allowed memory")
_OTHER_BUILD = "install a build of torch for an older CUDA from pytorch.org"


class Cuda(Device):
    kind = "cuda"
    pins_memory = True

    def __init__(self, spec: DeviceSpec, index: int) -> None:
        super().__init__(spec, index)
        torch.cuda.set_device(self.torch)
        self._ampere_or_later = self.has_bf16(index)
        if self.dtype == torch.bfloat16 and not self._ampere_or_later:
            raise UnsupportedError(f"{self.chip()} has no bf16 arithmetic. Use precision=fp16.")
        # This is set even when off, because torch's default rounds fp32 convolutions to TF32.
        self.tf32 = spec.tf32 and self._ampere_or_later
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = self.tf32
        self._baseline = self._peak = self._first_run_peak = 0
        self._repeated = False
        self._own_stream: torch.cuda.Stream | None = None
        self._failed_readings: set[str] = set()
        self._is_capped = self.memory_budget() < self.total_memory()
        # This is set even without a limit, because the cap outlives a trial in the same process.
        torch.cuda.set_per_process_memory_fraction(self.memory_budget() / self.total_memory())

    @classmethod
    def why_missing(cls, index: int) -> str | None:
        if not torch.backends.cuda.is_built():
            return (
                "This build of torch has no CUDA. With an NVIDIA GPU, install a CUDA build from pytorch.org."
            )
        count = torch.cuda.device_count()
        if count == 0:
            return "torch finds no NVIDIA GPU. Check that nvidia-smi shows one, and CUDA_VISIBLE_DEVICES."
        if index >= count:
            return f"There is no cuda:{index}. This machine's last GPU is cuda:{count - 1}."
        return cls.why_unusable(index)

    @staticmethod
    def why_unusable(index: int) -> str | None:
        """Why torch cannot compute on a GPU that is there. None if it can, or if there is no such GPU."""
        # torch counts GPUs through NVML, which works even where CUDA cannot start.
        if index >= torch.cuda.device_count():
            return None
        try:
            capability = torch.cuda.get_device_capability(index)
        except (RuntimeError, AssertionError) as error:
            if "too old" in str(error):
                return (
                    f"The NVIDIA driver is too old for this torch, which needs CUDA {torch.version.cuda}. "
                    f"Update the driver, or {_OTHER_BUILD}."
                )
            return f"CUDA could not start: {first_line(error).rstrip('.')}. Check the NVIDIA driver."
        built_for = _built_for()
        # A kernel runs on later GPUs of its own generation, and PTX ("compute") runs on any later GPU.
        if not built_for or any(
            arch <= capability and (kind == "compute" or arch[0] == capability[0]) for kind, arch in built_for
        ):
            return None
        is_older = capability < max(arch for _, arch in built_for)
        return (
            f"This torch has no kernels for {torch.cuda.get_device_name(index)}, whose compute capability is "
            f"{capability[0]}.{capability[1]}. To use it, {_OTHER_BUILD if is_older else 'upgrade torch'}."
        )

    @classmethod
    def has_bf16(cls, index: int) -> bool:
        return torch.cuda.get_device_capability(index) >= (8, 0)

    def chip(self) -> str:
        return torch.cuda.get_device_name()

    def total_memory(self) -> int:
        return int(torch.cuda.get_device_properties().total_memory)

    def versions(self) -> dict[str, str]:
        return {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}

    def diagnose(self, error: BaseException) -> tuple[Status, str] | None:
        allocator_is_full = _ALLOCATOR_FULL.search(str(error))
        if allocator_is_full and self._is_capped and not self._others_took_the_budget():
            return self._passed_limit()
        if allocator_is_full or _OUT_OF_MEMORY.search(str(error)):
            return "oom", f"Out of memory on the GPU, which has {format_bytes(self.total_memory())}."
        return None

    def _others_took_the_budget(self) -> bool:
        """Whether other programs leave this process less than its `memory_limit`."""
        room = self._read("free memory", lambda: torch.cuda.memory_reserved() + torch.cuda.mem_get_info()[0])
        return room is not None and room < self.memory_budget()

    def synchronize(self) -> None:
        (self._own_stream or torch.cuda).synchronize()

    def receive(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.torch, non_blocking=True)

    def normalise(self, images: Tensor, scale: Tensor, shift: Tensor, layout: torch.memory_format) -> Tensor:
        # A single kernel converts the type, scales the values and sets the memory format.
        inputs = torch.empty(images.shape, device=self.torch, memory_format=layout)
        return torch.addcmul(shift, images, scale, out=inputs)

    def rng_state(self) -> list[Tensor]:
        return [*super().rng_state(), torch.cuda.get_rng_state()]

    def set_rng_state(self, state: list[Tensor]) -> None:
        super().set_rng_state(state)
        torch.cuda.set_rng_state(state[1])

    def take_own_stream(self) -> None:
        self._own_stream = torch.cuda.Stream()
        torch.cuda.set_stream(self._own_stream)
        # Graphs read their seed from the generator's state as they run, so no two streams may share one.
        self._generator.graphsafe_set_state(torch.Generator(self.torch))

    def is_idle(self) -> bool:
        return bool((self._own_stream or torch.cuda.current_stream()).query())

    def set_aside(self) -> Callable[[], None]:
        stream, state = torch.cuda.current_stream(), self._generator.graphsafe_get_state()
        benchmark = torch.backends.cudnn.benchmark

        def take_back() -> None:
            torch.cuda.set_stream(stream)
            self._generator.graphsafe_set_state(state)
            torch.backends.cudnn.benchmark = benchmark
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = self.tf32

        return take_back

    @property
    def _generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.torch.index]

    def fast_defaults(self) -> set[str]:
        defaults = super().fast_defaults() | {"cuda_graph", "cudnn_benchmark"}
        # channels_last is faster only on tensor cores, which fp32 without TF32 does not use.
        return defaults | {"channels_last"} if self.dtype != torch.float32 or self.tf32 else defaults

    def apply_speedups(self, on: dict[str, bool]) -> None:
        torch.backends.cudnn.benchmark = on["cudnn_benchmark"]

    def replayer(self, on_failure: Callable[[str], None]) -> Replayer:
        return Graphs(self.torch, on_failure, self._own_stream)

    def has_room_for(self, data_bytes: int) -> bool:
        free = self._read("free memory", lambda: torch.cuda.mem_get_info()[0])
        return free is not None and data_bytes <= min(free + self.held_bytes(), self.memory_budget()) / 4

    def start_peak(self) -> None:
        self._baseline = self._read("memory use", torch.cuda.memory_allocated) or 0
        self._read("memory use", torch.cuda.reset_peak_memory_stats)

    def sample_peak(self) -> None:
        self._repeated = True

    @contextmanager
    def first_run(self) -> Iterator[None]:
        # cuDNN and the compiler try out kernels in all free memory, which training does not need.
        if not (torch.backends.cudnn.benchmark or self.spec.compile):
            yield
            return
        self._peak, repeated = max(self._peak, self._max_allocated()), self._repeated
        yield
        self._first_run_peak = max(self._first_run_peak, self._max_allocated())
        self._repeated = repeated
        self._read("memory use", torch.cuda.reset_peak_memory_stats)

    def peak(self) -> Peak | None:
        peak, method = max(self._peak, self._max_allocated()), "torch.cuda.max_memory_allocated"
        if "memory use" in self._failed_readings:
            return None
        if not self._repeated:
            peak = max(peak, self._first_run_peak)
        elif self._first_run_peak:
            method += ", without the steps that tune kernels"
        return Peak(peak - self._baseline, method)

    def _max_allocated(self) -> int:
        return self._read("memory use", torch.cuda.max_memory_allocated) or 0

    def memory_now(self) -> dict[str, float]:
        counters = {
            "allocated_bytes": torch.cuda.memory_allocated,
            "reserved_bytes": torch.cuda.memory_reserved,
        }
        readings = {name: self._read("memory use", counter) for name, counter in counters.items()}
        return {name: value for name, value in readings.items() if value is not None}

    def release(self) -> bool:
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.default_stream())
        free_cublas_workspaces()  # They count in a fresh process's peak.
        torch.cuda.empty_cache()
        return self._holds_only_data()

    def energy_meter(self) -> EnergyMeter:
        card = self._card
        if machine.reading(card.end)() is None:
            raise UnsupportedError(f"NVML gives no energy for {self.chip()}. It does from Volta on.")
        return card

    def share_of_others(self, own: Collection[int]) -> float | None:
        return self._card.share_of_others(own)

    @cached_property
    def _card(self) -> Card:
        return Card(torch.cuda.get_device_properties().uuid)

    def _read(self, what: str, reading: Callable[[], T]) -> T | None:
        """A failed reading must not end the trial. It warns once, and is None from then on."""
        if what in self._failed_readings:
            return None
        try:
            return reading()
        except Exception as error:
            self._failed_readings.add(what)
            warn(f"The GPU's {what} could not be read: {first_line(error).rstrip('.')}.")
            return None

    # Profiling

    def traced_activities(self) -> list[torch.profiler.ProfilerActivity]:
        return [torch.profiler.ProfilerActivity.CUDA]


def _built_for() -> list[tuple[str, tuple[int, int]]]:
    """The architectures in this build of torch, such as ("sm", (7, 5)). A ROCm build has none."""
    found = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    return [(kind, divmod(int(number), 10)) for kind, number in found]
