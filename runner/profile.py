"""The typed record of profile/profile.json. Times are per optimizer step."""

from typing import Literal

from pydantic import Field

from runner.result import Record


class Layer(Record):
    name: str
    kind: str
    forward_ms: float
    backward_ms: float


class Operator(Record):
    name: str
    calls: float
    host_ms: float
    device_ms: float | None


class Diagnosis(Record):
    bound_by: Literal["data", "launch", "compute", "memory"]
    sentence: str
    # The overrides to try next.
    advice: list[str]


class Profile(Record):
    format: Literal[1] = 1
    steps: int
    # data, copy, forward, backward, optimizer
    phases_ms: dict[str, float]
    # weights, gradients, optimizer_state, activations
    memory_bytes: dict[str, int]
    layers: list[Layer]
    operators: list[Operator]
    diagnosis: Diagnosis
    notes: list[str] = Field(default_factory=list)
