"""The settings of what a `_target_` builds: the model, the dataset and so on."""

from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, Field, field_validator, model_validator

from runner.spec.values import BelowOne, Count, NonNegative, Positive, Settings, Share, Whole, absolute

Task = Literal["images", "text"]

GROUPS = ("model", "dataset", "optimizer", "scheduler", "loss")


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
        return None if given is None else absolute(given)
