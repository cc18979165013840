"""The typed record of profile/profile.json. Times are per optimizer step."""

from typing import Literal

from pydantic import Field

from runner.records.result import Record

# The line of trial.log after which a failure is the profiler's, not the trial's.
LOG_MARK = "Profiling, apart from the timed steps."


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
    bound_by: Literal["data", "launch", "compute", "memory", "hooks"]
    sentence: str
    # The overrides to try next.
    advice: list[str]


class Evidence(Record):
    """The measurements from which the diagnosis is made."""

    # The whole step, then the step with its batch preloaded, then that with only `tiny_batch` samples.
    step_ms: float
    preloaded_ms: float
    tiny_ms: float
    # Fetching and copying a batch, whether or not the device had to wait for it.
    loading_ms: float
    # The share of the device's work that turns a batch into inputs.
    transform_share: float
    operator_calls: float
    # The time of an operator that has next to nothing to compute.
    launch_ms: float
    # How many times faster than in fp32 matrices multiply, the safest precision first.
    precision_gains: dict[str, float]

    # The peak includes the resident dataset.
    peak_bytes: int
    budget_bytes: int
    swap_growth_bytes: int
    activation_bytes: int
    optimizer_state_bytes: int

    batch: int
    tiny_batch: int
    accumulation: int
    train_samples: int
    replayed: bool
    augmented: bool
    # The overrides that turn each augmentation off.
    without_augmentation: list[str] = Field(default_factory=lambda: ["augment=none"])
    can_drop_optimizer_state: bool
    # None if the data is resident.
    workers: int | None
    cores: int
    # Speed-ups that are off and could be on.
    untried: list[str]

    # Whether `budget_bytes` is memory_limit, and not the device's memory.
    budget_is_limit: bool = False
    # Whether activations are recomputed, and whether they are offloaded.
    recomputes: bool = False
    spills: bool = False
    # The trial's own step time includes these hooks, which the profiler does not call.
    trained_step_ms: float | None = None
    step_hooks: list[str] = Field(default_factory=list)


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
    evidence: Evidence | None = None
