"""The settings of one trial as a whole."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from runner.spec.components import Component, DatasetSpec, ModelSpec
from runner.spec.framework import FrameworkSpec
from runner.spec.memory import MemorySpec
from runner.spec.objective import ObjectiveName
from runner.spec.slurm import SlurmSpec
from runner.spec.torchrun import world_size
from runner.spec.values import NUMBER, Count, NonNegative, Positive, Settings, Share, Whole, absolute

Precision = Literal["fp32", "bf16", "fp16"]
Shuffle = Literal[True, False, "global"]

# What `resume` may change: where things are and how long to wait. Nothing that changes what a trial learns.
CHANGEABLE = (
    *("data_dir", "dataset.path", "timeout", "stall_timeout", "checkpoint_every", "tracking.uri"),
    *("parallel", "launcher", "keras.python"),
    *(f"slurm.{key}" for key in SlurmSpec.model_fields if key != "options"),
)

_SPELLINGS = {
    "precision": {
        **dict.fromkeys(("32", "32-true", "float32"), "fp32"),
        **dict.fromkeys(("16", "16-mixed", "float16", "half"), "fp16"),
        **dict.fromkeys(("bf16-mixed", "bfloat16"), "bf16"),
    },
    "augment": {"true": "crop_flip", "false": "none"},
}


class Speedups(Settings):
    """True or false forces a speed-up; None leaves it to `engine` and the device."""

    resident_data: bool | None
    batched_transforms: bool | None
    fused_optimizer: bool | None
    deferred_loss: bool | None
    channels_last: bool | None
    cuda_graph: bool | None
    cudnn_benchmark: bool | None
    keep_freed_memory: bool | None
    flush_denormals: bool | None


class MpsSpec(Settings):
    memory_fraction: Annotated[float, Field(gt=0, le=2), NUMBER]
    fallback: bool


class ProfilerSpec(Settings):
    steps: Annotated[Count, Field(le=1000)]
    signposts: bool
    metal_capture: bool


class TrackingSpec(Settings):
    uri: str | None
    experiment: str = Field(min_length=1, max_length=256)


class Spec(MemorySpec, FrameworkSpec):
    model: ModelSpec
    dataset: DatasetSpec
    optimizer: Component
    scheduler: Component
    # Settings that were stored, or written by a user, before there was a choice have no loss.
    loss: Component = Field(
        default={"name": "cross_entropy", "_target_": "torch.nn.CrossEntropyLoss"}, validate_default=True
    )

    device: str
    precision: Precision
    tf32: bool
    batch: Count
    accumulation: Count

    lr: NonNegative
    decay: Literal["all", "matrices"]
    clip: Positive | None
    augment: Literal["none", "crop", "flip", "crop_flip"]
    epochs: Count
    steps: Count | None
    stop_after: Positive | None = None
    seed: Whole
    shuffle: Shuffle
    drop_last: bool
    data_dir: Path

    eval_every: Count | None
    log_every: Count | None
    target_accuracy: Share | None
    stop_at_target: bool
    untimed_steps: Count

    engine: Literal["fast", "plain"]
    compile: bool
    speedups: Speedups
    workers: Annotated[Whole, Field(le=4096)] | Literal["all"] | None
    persistent_workers: bool
    threads: Annotated[Count, Field(le=4096)] | None

    repeats: Annotated[Count, Field(le=1000)]
    objective: ObjectiveName = "loss"
    profile: bool
    profiler: ProfilerSpec
    verify: bool
    hooks: dict[str, Component]

    parallel: Annotated[Count, Field(le=256)] = 1
    processes: Annotated[Count, Field(le=4096)] = 1
    launcher: Literal["local", "slurm"] = "local"
    slurm: SlurmSpec = Field(default_factory=SlurmSpec)

    timeout: Positive | None
    stall_timeout: Positive | None
    checkpoint_every: Positive | None
    mps: MpsSpec
    tracking: TrackingSpec

    def as_config(self) -> dict[str, Any]:
        """Plain values, as config.yaml and result.json hold them."""
        return self.model_dump(mode="json")

    @field_validator("device", "precision", "augment", "engine", mode="before")
    @classmethod
    def _usual_spelling(cls, value: Any, info: Any) -> str:
        word = str(value).lower()
        return _SPELLINGS.get(info.field_name, {}).get(word, word)

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|gpu|mps|cpu|cuda(:[0-9]{1,3})?", device):
            raise ValueError("should be auto, mps, cuda, cuda:N, gpu or cpu")
        return device

    @field_validator("optimizer", mode="before")
    @classmethod
    def _one_rate(cls, optimizer: Any) -> Any:
        # An optimizer's `lr` is only the default of the top-level one, which is the rate used.
        if isinstance(optimizer, dict):
            return {key: value for key, value in optimizer.items() if key != "lr"}
        return optimizer

    @field_validator("hooks", mode="before")
    @classmethod
    def _named_hooks(cls, hooks: Any) -> Any:
        if isinstance(hooks, dict):
            return {
                name: {"name": name, **hook} if isinstance(hook, dict) else hook
                for name, hook in hooks.items()
            }
        return hooks

    @field_validator("data_dir", mode="before")
    @classmethod
    def _absolute_data_dir(cls, given: Any) -> Path:
        return absolute(given or os.environ.get("RUNNER_DATA") or _user_cache() / "runner")

    @field_validator("processes", mode="before")
    @classmethod
    def _as_many_as_started(cls, given: Any) -> Any:
        return (world_size() or 1) if given is None else given

    @model_validator(mode="after")
    def _can_be_shared(self) -> Self:
        obstacles = {
            f"device={self.device}": self.device == "mps" or ":" in self.device,
            "shuffle=global": self.shuffle == "global",
            "profile=true": self.profile,
        }
        for setting, is_there in obstacles.items():
            if is_there and self.processes > 1:
                raise ValueError(f"{setting} is for one process. Change it, or use processes=1.")
        if self.launcher == "slurm" and self.parallel > 1:
            raise ValueError("parallel is for this machine. With launcher=slurm, use slurm.at_once.")
        return self

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        model, dataset = self.model, self.dataset
        if model.task != dataset.task:
            fix = "dataset=shakespeare or dataset=text" if model.task == "text" else "model=gpt"
            raise ValueError(
                f"{model.name} takes {model.task}, but {dataset.name} holds {dataset.task}. Use {fix}."
            )
        for key in dataset.unused_keys:
            fix = (
                "For your own data, add dataset=folder, csv, npz or text" if key == "path" else "Leave it out"
            )
            raise ValueError(f"dataset={dataset.name} has no use for dataset.{key}. {fix}.")
        if dataset.task == "text" and self.augment != "none":
            raise ValueError("Text cannot be cropped or flipped. Use augment=none.")
        size = dataset.size
        if dataset.resize is not None and (size is None or size > dataset.resize):
            raise ValueError(
                f"dataset.resize={dataset.resize} is cropped to dataset.size. Set a size no larger."
            )
        if size is not None and self.model.least_size(size) != size:
            raise ValueError(
                f"{self.model.name} cannot take {size}-pixel images. "
                f"Use dataset.size={self.model.least_size(size)}, or leave it out."
            )
        if self.stop_at_target and self.target_accuracy is None:
            raise ValueError("stop_at_target=true needs a target. Add target_accuracy=0.99, for example.")
        if self.objective == "time_to_target" and self.target_accuracy is None:
            raise ValueError("objective=time_to_target needs a target. Add target_accuracy=0.9, for example.")
        return self


def _user_cache() -> Path:
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
