"""The validated settings of one trial. Their defaults are in conf/config.yaml."""

import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_serializer,
    field_validator,
    model_validator,
)

from runner.text import hide_passwords


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


_NUMBER = BeforeValidator(_no_bool)
Count = Annotated[int, Field(ge=1, le=10**12), _NUMBER]
Whole = Annotated[int, Field(ge=0, lt=2**63), _NUMBER]
Positive = Annotated[float, Field(gt=0), _NUMBER]
NonNegative = Annotated[float, Field(ge=0), _NUMBER]
BelowOne = Annotated[float, Field(ge=0, lt=1), _NUMBER]
Share = Annotated[float, Field(gt=0, le=1), _NUMBER]
Precision = Literal["fp32", "bf16", "fp16"]
Shuffle = Literal[True, False, "global"]
Task = Literal["images", "text"]

GROUPS = ("model", "dataset", "optimizer", "scheduler")

_SPELLINGS = {
    "precision": {
        **dict.fromkeys(("32", "32-true", "float32"), "fp32"),
        **dict.fromkeys(("16", "16-mixed", "float16", "half"), "fp16"),
        **dict.fromkeys(("bf16-mixed", "bfloat16"), "bf16"),
    },
    "augment": {"true": "crop_flip", "false": "none"},
}


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        serialize_by_alias=True,
        defer_build=True,
    )


class _BuiltInArguments(Settings):
    """What the built-in factories take, so that a wrong value stops the sweep before it starts."""

    model_config = ConfigDict(extra="allow")

    activation: Literal["relu", "gelu", "sigmoid", "tanh"] = "relu"
    betas: tuple[BelowOne, BelowOne] = (0, 0)
    bias: bool = False
    channels: Count = 1
    classes: Count = 1
    conv_dropout: BelowOne = 0
    depth: Count = 1
    dropout: BelowOne = 0
    eps: Positive = 1
    every: Count | None = None
    filters: tuple[Count, ...] = ()
    gamma: Positive = 1
    heads: Count = 1
    hidden: tuple[Count, ...] = ()
    init: Literal["torch", "glorot"] = "torch"
    kernel: Count = 1
    layers: Count = 1
    milestones: tuple[Count, ...] | None = None
    min_lr: NonNegative = 0
    momentum: BelowOne = 0
    nesterov: bool = False
    padding: Whole = 0
    pct_start: Share = 1
    pool_every: Count = 1
    rho: Share = 1
    unit: Literal["epochs", "steps"] = "epochs"
    val_share: BelowOne = 0
    warmup_steps: Whole = 0
    weight_decay: NonNegative = 0
    width: Count = 1


class Component(Settings):
    """A factory named by `_target_`. Keys that are not fields here are its arguments."""

    model_config = ConfigDict(extra="allow")

    name: str
    target: str = Field(alias="_target_")

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @model_validator(mode="before")
    @classmethod
    def _check_built_in(cls, given: Any) -> Any:
        if isinstance(given, dict) and str(given.get("_target_")).startswith(("runner.", "torch.optim.")):
            return _BuiltInArguments.model_validate(given).model_dump(mode="json", exclude_unset=True)
        return given


class ModelSpec(Component):
    task: Task = "images"
    min_size: Count = 1
    size_multiple: Count = 1

    def least_size(self, at_least: int) -> int:
        """The smallest side of `at_least` pixels or more that the model takes."""
        return -(-max(at_least, self.min_size) // self.size_multiple) * self.size_multiple


class Download(Settings):
    """Published files: each is at `<mirror><name>`, with `.gz` if gzipped, or in `<mirror><archive>`."""

    mirrors: tuple[str, ...] = Field(min_length=1)
    folder: str
    files: dict[str, str]
    gzipped: bool = True
    archive: str | None = None


class DatasetSpec(Component):
    task: Task = "images"
    path: Path | None = None
    context: Count | None = None
    size: Count | None = None
    resize: Count | None = None
    holdout: BelowOne | None = None
    limit: Count | None = None
    val_limit: Count | None = None
    mean: tuple[float, ...] = Field(default=(0.5,), min_length=1)
    std: tuple[Positive, ...] = Field(default=(0.5,), min_length=1)
    download: Download | None = None

    @field_validator("path", mode="before")
    @classmethod
    def _absolute_path(cls, given: Any) -> Path | None:
        return None if given is None else _absolute(given)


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
    memory_fraction: Annotated[float, Field(gt=0, le=2), _NUMBER]
    fallback: bool


class ProfilerSpec(Settings):
    steps: Annotated[Count, Field(le=1000)]
    signposts: bool
    metal_capture: bool


class TrackingSpec(Settings):
    uri: str | None
    experiment: str = Field(min_length=1, max_length=256)

    @field_serializer("uri")
    def _without_password(self, uri: str | None) -> str | None:
        return uri and hide_passwords(uri)


class Spec(Settings):
    model: ModelSpec
    dataset: DatasetSpec
    optimizer: Component
    scheduler: Component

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
    profile: bool
    profiler: ProfilerSpec
    verify: bool
    hooks: dict[str, Component]

    timeout: Positive | None
    stall_timeout: Positive | None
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
        return _absolute(given or os.environ.get("RUNNER_DATA") or _user_cache() / "runner")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        model, dataset = self.model, self.dataset
        if model.task != dataset.task:
            fix = "dataset=shakespeare or dataset=text" if model.task == "text" else "model=gpt"
            raise ValueError(
                f"{model.name} takes {model.task}, but {dataset.name} holds {dataset.task}. Use {fix}."
            )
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
        return self


def _absolute(path: object) -> Path:
    return Path(os.path.expanduser(str(path))).absolute()  # noqa: PTH111 (pathlib raises on `~nobody`)


def _user_cache() -> Path:
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Caches"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
