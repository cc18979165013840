"""The settings that decide where a trial computes, and how fast."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from runner.spec.inference import InferenceSpec
from runner.spec.memory import MemorySpec
from runner.spec.values import NUMBER, Count, Settings, usual_spelling

Precision = Literal["fp32", "bf16", "fp16"]

_DEVICE_MODULES = Path(__file__).parents[1] / "devices"


class Speedups(Settings):
    """True or false forces a speed-up. None leaves it to `engine` and the device."""

    resident_data: bool | None
    batched_transforms: bool | None
    fused_optimizer: bool | None
    deferred_loss: bool | None
    channels_last: bool | None
    cuda_graph: bool | None
    cudnn_benchmark: bool | None
    keep_freed_memory: bool | None
    flush_denormals: bool | None
    split_by_length: bool | None = None


class MpsSpec(Settings):
    memory_fraction: Annotated[float, Field(gt=0, le=2), NUMBER]
    fallback: bool


class ProfilerSpec(Settings):
    steps: Annotated[Count, Field(le=1000)]
    signposts: bool
    metal_capture: bool


class DeviceSpec(MemorySpec, InferenceSpec):
    device: str
    precision: Annotated[
        Precision | Literal["auto"],
        usual_spelling(
            fp32=["32", "32-true", "float32"],
            fp16=["16", "16-mixed", "float16", "half"],
            bf16=["bf16-mixed", "bfloat16"],
        ),
    ]
    tf32: bool
    engine: Annotated[Literal["fast", "plain"], usual_spelling()]
    compile: bool
    speedups: Speedups
    threads: Annotated[Count, Field(le=4096)] | None
    mps: MpsSpec
    profiler: ProfilerSpec

    @field_validator("device", mode="before")
    @classmethod
    def _check_device(cls, given: Any) -> str:
        """A device is a module in runner/devices. It is not imported here, because it imports torch."""
        name = str(given).lower()
        is_module = name.isalnum() and (_DEVICE_MODULES / f"{name}.py").exists()
        if not (is_module or re.fullmatch(r"auto|gpu|cuda:[0-9]{1,3}", name)):
            raise ValueError("should be auto, mps, cuda, cuda:N, gpu or cpu")
        return name
