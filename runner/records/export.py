"""The typed record of what `export` made. docs/export.md defines each field."""

from typing import Any, Literal

from pydantic import Field

from runner.records.preprocessing import Preprocessing
from runner.records.result import Record

Status = Literal["ok", "oom", "unsupported", "mismatch", "error"]


class Slot(Record):
    """An input or output of the program."""

    name: str
    # A name stands for a size that is free.
    shape: tuple[int | str, ...]
    dtype: str


class Sgd(Record):
    lr: float
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False


class Agreement(Record):
    """Steps in ExecuTorch's runtime, each compared with PyTorch."""

    losses: list[float] = Field(default_factory=list)
    torch_losses: list[float] = Field(default_factory=list)
    gradients: int = 0
    # The largest relative error of any gradient in any step.
    gradient_error: float = 0.0


class Export(Record):
    """The .json beside a .pte: what an app must know of the program."""

    format: Literal[1] = 1
    status: Status
    reason: str | None = None
    config: dict[str, Any]
    weights: str | None = None
    versions: dict[str, str] = Field(default_factory=dict)

    inputs: list[Slot] = Field(default_factory=list)
    outputs: list[Slot] = Field(default_factory=list)
    classes: list[str] = Field(default_factory=list)
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    sgd: Sgd | None = None
    operators: list[str] = Field(default_factory=list)

    planned_bytes: int | None = None
    trained_bytes: int | None = None
    file_bytes: int | None = None
    recomputed_blocks: list[str] = Field(default_factory=list)
    check: Agreement | None = None
    notes: list[str] = Field(default_factory=list)


class ExportedModel(Record):
    """The .json beside a model for inference: how to prepare its inputs, and how to read its outputs."""

    format: Literal[1] = 1
    weights: str
    versions: dict[str, str]
    model: dict[str, Any]
    inputs: list[Slot]
    outputs: list[Slot]
    reading: str
    preprocessing: Preprocessing
    checked_batches: list[int]
    # The largest relative error of any output, against the trial's own model.
    error: float
