"""The typed records of what `doctor` and `verify=true` find."""

from typing import Literal

from pydantic import Field

from runner.records.result import Environment, Record

Stage = Literal["forward", "loss", "backward", "update", "buffers"]

ADDITIONS, ADDITION_SIDE, PRODUCT_SIDE = 200, 4000, 2000


class Speed(Record):
    additions_seconds: float
    product_seconds: float


class Survey(Record):
    """What one device is, and whether it works."""

    environment: Environment
    precisions: list[str] = Field(default_factory=list)
    # Why each of the other precisions cannot be used.
    refused: dict[str, str] = Field(default_factory=dict)
    speed: Speed | None = None
    # The name of its energy meter, or why it has none.
    energy_meter: str | None = None
    no_energy: str | None = None
    problem: str | None = None


class TensorFlowSurvey(Record):
    """The versions and GPUs that the Python named by `keras.python` has."""

    python: str
    versions: dict[str, str] = Field(default_factory=dict)
    gpus: list[str] = Field(default_factory=list)
    problem: str | None = None
    advice: str | None = None


class MlxSurvey(Record):
    version: str | None = None
    # torch's name for the GPU that it sees.
    gpu: str | None = None
    problem: str | None = None


class Difference(Record):
    """A tensor on the device compared with the CPU's. Both figures are relative to the CPU's norm."""

    stage: Stage
    layer: str
    what: str
    # None if it is not finite.
    error: float | None
    tolerance: float

    @property
    def excess(self) -> float:
        """The difference divided by the tolerance. Above 1, the two disagree."""
        return float("inf") if self.error is None else self.error / self.tolerance

    def __str__(self) -> str:
        if self.error is None:
            return f"{self.layer}: {self.what} is not finite"
        return f"{self.layer}: {self.what} is off by {self.error:.2g}, where {self.tolerance:.2g} is allowed"


class StepCheck(Record):
    """check.json: one training step on the device, compared with the CPU."""

    format: Literal[1] = 1
    environment: Environment = Field(default_factory=Environment)
    # Why the two could not be compared.
    problem: str | None = None
    speedups: list[str] = Field(default_factory=list)
    loss: float | None = None
    cpu_loss: float | None = None
    tensors: int = 0
    # For each stage, the tensor that comes closest to its tolerance.
    worst: list[Difference] = Field(default_factory=list)
    disagreement: Difference | None = None
    # The operators that MPS lacks, or None if that was not checked.
    missing_on_mps: list[str] | None = None
    warnings: list[str] = Field(default_factory=list)

    @property
    def passed(self) -> bool:
        return self.problem is None and self.disagreement is None

    @property
    def verdict(self) -> str:
        if self.problem:
            return f"The step could not be checked. {self.problem}"
        subject = f"The step on {self.environment.device}"
        if self.disagreement:
            return f"{subject} disagrees with the CPU reference, first in layer {self.disagreement}."
        return f"{subject} agrees with the CPU reference in all {self.tensors:,} tensors."
