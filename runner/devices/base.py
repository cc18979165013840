"""The interface that each device fills in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch as pytorch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from runner.devices.energy import EnergyMeter
from runner.devices.torch_private import tree_flatten, tree_map
from runner.errors import UnsupportedError
from runner.records.result import Environment, Status
from runner.spec.device import DeviceSpec

DTYPES = {"fp32": pytorch.float32, "bf16": pytorch.bfloat16, "fp16": pytorch.float16}
_ONLY_ON = {
    "cuda_graph": "cuda",
    "cudnn_benchmark": "cuda",
    "keep_freed_memory": "cpu",
    "flush_denormals": "cpu",
    "split_by_length": "cpu",
}
# A process that holds more than this on the device after a trial, besides the data, trains no other.
_MAX_LEFTOVER_BYTES = 4e6
# The copy on the device of each resident tensor, for as long as the process keeps the original.
_resident = WeakTensorKeyDictionary()

# A batch begins with a tensor that has a row per sample. Its other parts are tensors, or nests of them.
Batch = tuple[Any, ...]
MicroBatches = Sequence[Batch]
Work = Callable[[MicroBatches], None]


def shapes_of(micro_batches: MicroBatches) -> Hashable:
    """What a CUDA graph or a tuned kernel depends on: each tensor's shape and type, and all else's value."""
    leaves, structure = tree_flatten(list(micro_batches))
    return str(structure), *((x.shape, x.dtype) if isinstance(x, Tensor) else _value_of(x) for x in leaves)


def _value_of(leaf: object) -> Hashable:
    """An object of another kind may hold tensors that a graph would not refresh, so it equals nothing."""
    return leaf if leaf is None or isinstance(leaf, int | float | str) else object()


@dataclass(frozen=True)
class Peak:
    bytes: int
    method: str
    is_lower_bound: bool = False


class Replayer(Protocol):
    """Records work once and replays it. `key` names the work and its shapes."""

    def is_ready(self, key: Hashable) -> bool: ...

    def run(self, key: Hashable, work: Work, micro_batches: MicroBatches) -> None: ...

    def forget(self) -> None:
        """Drop all recordings."""


class Device(ABC):
    kind: ClassVar[str]
    pins_memory: ClassVar[bool] = False
    tf32 = False
    # If no allocator can enforce `memory_limit`, the supervisor stops the trial at this RSS.
    rss_limit: int | None = None
    # Whether freed tensors go straight back to the system, where that is a choice.
    releases_memory: bool | None = None
    # Stands in for the peak where only a fresh process can measure it.
    known_peak: Peak | None = None

    def __init__(self, spec: DeviceSpec, index: int) -> None:
        self.spec = spec
        self.dtype = DTYPES[spec.precision]
        self.torch = pytorch.device(self.kind) if self.kind == "cpu" else pytorch.device(self.kind, index)

    # What it is

    @classmethod
    @abstractmethod
    def why_missing(cls, index: int) -> str | None: ...

    @classmethod
    def has_bf16(cls, index: int) -> bool:
        """Whether `precision=auto` takes bf16. Most CPUs only emulate it."""
        return False

    @abstractmethod
    def chip(self) -> str: ...

    @abstractmethod
    def total_memory(self) -> int: ...

    def gpu_cores(self) -> int | None:
        return None

    def versions(self) -> dict[str, str]:
        return {}

    def describe(self, environment: Environment) -> None:
        environment.device, environment.chip = self.kind, self.chip()
        environment.device_memory_bytes, environment.gpu_cores = self.total_memory(), self.gpu_cores()
        environment.versions |= self.versions()

    def diagnose(self, error: BaseException) -> tuple[Status, str] | None:
        """The status and advice for a failure that is the device's own."""
        return None

    # Computing

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until all queued work is done."""

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.dtype == pytorch.float32 else pytorch.autocast(self.kind, self.dtype)

    def scaler(self) -> pytorch.amp.GradScaler:
        needed = self.dtype == pytorch.float16
        scaler = pytorch.amp.GradScaler(self.kind, enabled=needed)
        if needed and not scaler.is_enabled():
            raise UnsupportedError(f"This torch has no loss scaler for {self.kind}. Use precision=bf16.")
        return scaler

    def place(self, model: nn.Module) -> None:
        model.to(self.torch)

    def receive(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.torch)

    def hold(self, data: Tensor) -> Tensor:
        """Data that stays on the device, and is only read. A warm process sends it once."""
        if data.device == self.torch:
            return data
        if data not in _resident:
            _resident[data] = data.to(self.torch)
        held: Tensor = _resident[data]
        return held

    def held_bytes(self) -> int:
        return sum(copy.nbytes for copy in _resident.values())

    def receive_batch(self, batch: Batch) -> Batch:
        # Most batches hold only tensors, and walking a nest costs microseconds in every step.
        return tuple(self.receive(x) if isinstance(x, Tensor) else self._receive_nest(x) for x in batch)

    def _receive_nest(self, nest: Any) -> Any:
        """Objects such as PackedSequence move themselves, since they know what must stay on the CPU."""

        def receive(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return self.receive(leaf)
            return leaf.to(self.torch) if hasattr(leaf, "to") else leaf

        return tree_map(receive, nest, is_leaf=lambda node: hasattr(node, "to"))

    def normalise(
        self, images: Tensor, scale: Tensor, shift: Tensor, layout: pytorch.memory_format
    ) -> Tensor:
        """`images * scale + shift` as float32. May overwrite `images`."""
        return images.to(pytorch.float32, memory_format=layout).mul_(scale).add_(shift)

    def rng_state(self) -> list[Tensor]:
        return [pytorch.get_rng_state()]

    def set_rng_state(self, state: list[Tensor]) -> None:
        pytorch.set_rng_state(state[0])

    # Trials that share a process

    def take_own_stream(self) -> None:  # noqa: B027
        """From now on, queue work and draw random numbers apart from the other trials."""

    def is_idle(self) -> bool:
        """Whether `synchronize` would return at once. True where that cannot be asked."""
        return True

    def set_aside(self) -> Callable[[], None]:
        """Another trial is about to run. Returns the function that gives the device back to this one."""
        return partial(self.set_rng_state, self.rng_state())

    # Speed-ups

    def fast_defaults(self) -> set[str]:
        """What `engine=fast` turns on."""
        return {"resident_data", "batched_transforms", "fused_optimizer", "deferred_loss"}

    def refused_speedups(self) -> dict[str, str]:
        """The speed-ups that this device cannot use, each with the reason."""
        others = {name: kind for name, kind in _ONLY_ON.items() if kind != self.kind}
        return {name: f"it exists only on {kind.upper()}" for name, kind in others.items()}

    def apply_speedups(self, on: dict[str, bool]) -> None:  # noqa: B027
        """Set the process-wide options among the speed-ups."""

    def replayer(self, on_failure: Callable[[str], None]) -> Replayer | None:
        return None

    @abstractmethod
    def has_room_for(self, data_bytes: int) -> bool:
        """Whether a dataset can stay on the device and leave most of it to training."""

    # Memory, energy and contention

    @abstractmethod
    def start_peak(self) -> None:
        """Measure the peak above what is held now."""

    @abstractmethod
    def peak(self) -> Peak | None:
        """None where it cannot be read."""

    def sample_peak(self) -> None:  # noqa: B027
        """Called after each forward pass, for devices that keep no peak themselves."""

    def check_limit(self) -> None:  # noqa: B027
        """Raise if `memory_limit` was passed, for devices whose allocator does not."""

    @contextmanager
    def first_run(self) -> Iterator[None]:
        """Wraps the first run of each new shape."""
        yield

    def after_compiling(self) -> None:  # noqa: B027
        """Called once the compiler has run."""

    def memory_now(self) -> dict[str, float]:
        return {}

    def release(self) -> bool:
        """Free what a finished trial has left. Returns whether another would measure what it does alone."""
        return False

    def _holds_only_data(self) -> bool:
        allocated = self.memory_now().get("allocated_bytes")
        return allocated is not None and allocated - self.held_bytes() <= _MAX_LEFTOVER_BYTES

    def energy_meter(self) -> EnergyMeter:
        """Raises `UnsupportedError` with the reason where there is none."""
        raise UnsupportedError(f"No energy counter is known for {self.kind}.")

    def share_of_others(self, own: Collection[int]) -> float | None:
        """The share of a GPU's time that processes other than `own` took since the last call."""
        return None

    # Profiling

    def traced_activities(self) -> list[pytorch.profiler.ProfilerActivity]:
        """What torch.profiler can see besides the host."""
        return []

    def run_native_profilers(self, step: Callable[[], None], folder: Path) -> list[str]:
        """Run `step` under the vendor's own tools, as `profiler.*` asks. Returns notes for the profile."""
        asked = [key for key in ("signposts", "metal_capture") if getattr(self.spec.profiler, key)]
        return [f"profiler.{key} did nothing: it exists only on MPS." for key in asked]

    def advisable_speedups(self) -> set[str]:
        return (self.fast_defaults() | {"compile"}) - self.refused_speedups().keys()

    def memory_budget(self) -> int:
        """What a trial can use before it fails or swaps."""
        total = self.total_memory()
        return min(total, self.spec.memory_limit_bytes or total)

    def _passed_limit(self) -> tuple[Status, str]:
        return "oom", f"Out of memory: the trial passed memory_limit={self.spec.memory_limit}."
