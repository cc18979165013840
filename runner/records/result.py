"""The typed records that a sweep stores. docs/results.md defines each field."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator

from runner.old_paths import current_target
from runner.records.recipe import Reproduction, Verdict
from runner.spec.objective import ObjectiveName

Status = Literal["ok", "oom", "unsupported", "diverged", "timeout", "killed", "error", "interrupted"]
# These statuses have a cause outside the trial, so `resume` runs it again.
RESUMABLE: tuple[Status, ...] = ("interrupted", "killed", "timeout")


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


# For "val" and "test": the loss, the score that ranks trials, and then the others.
Scores = dict[str, dict[str, Annotated[float | None, AfterValidator(_finite)]]]


class Record(BaseModel):
    # Fields from a later version survive being read and written again.
    model_config = ConfigDict(extra="allow", validate_assignment=True, defer_build=True)

    @field_validator("*")
    @classmethod
    def _null_unless_finite(cls, value: Any) -> Any:
        return _finite(value)


class Environment(Record):
    device: str | None = None
    chip: str | None = None
    device_memory_bytes: int | None = None
    # Apple sells one chip with different numbers of GPU cores.
    gpu_cores: int | None = None
    cpu: str | None = None
    cpu_count: int | None = None
    memory_bytes: int | None = None
    os: str | None = None
    versions: dict[str, str] = Field(default_factory=dict)
    git_commit: str | None = None


class Applied(Record):
    """What the trial really did, where that can differ from what was asked."""

    # Why `task=auto` chose the task that it did.
    task_reason: str | None = None
    # The name of the `loss` option that was used, or None if the task computes its own.
    loss: str | None = None
    input_shape: tuple[int, ...] | None = None
    classes: int | None = None
    parameters: int | None = None
    trained_parameters: int | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    output_dtype: str | None = None
    loss_scaling: bool | None = None
    tf32: bool | None = None
    threads: int | None = None
    workers: int | None = None
    speedups: dict[str, bool] = Field(default_factory=dict)
    speedups_left_out: dict[str, str] = Field(default_factory=dict)
    compile_cache_hit: bool | None = None
    recomputed_blocks: list[str] | None = None
    spill_cache_bypass: str | None = None
    optimizer_state_spilled: bool | None = None
    releases_memory: bool | None = None
    rss_limit_bytes: int | None = None


class Metrics(Record):
    samples_per_second: float | None = None
    tokens_per_second: float | None = None
    step_ms: float | None = None
    timed_steps: int | None = None
    timed_seconds: float | None = None
    warmup_seconds: float | None = None
    compile_seconds: float | None = None
    first_epoch_seconds: float | None = None
    epoch_seconds: float | None = None
    mean_epoch_seconds: float | None = None
    mean_epoch_seconds_with_eval: float | None = None
    train_seconds: float | None = None
    eval_seconds: float | None = None
    total_seconds: float | None = None
    time_to_target_seconds: float | None = None
    steps_to_target: int | None = None

    # With `mode=inference`: one call on a batch, and how far the outputs lie from those of fp32.
    latency_ms_p50: float | None = None
    latency_ms_p95: float | None = None
    latency_ms_p99: float | None = None
    relative_error: float | None = None
    max_absolute_error: float | None = None
    same_predictions: float | None = None

    peak_memory_bytes: int | None = None
    peak_rss_bytes: int | None = None
    data_bytes: int | None = None
    swap_growth_bytes: int | None = None
    spill_bytes_per_step: int | None = None
    spill_bytes: int | None = None

    flops_per_sample: float | None = None
    flops_per_second: float | None = None
    ceiling_flops_per_second: float | None = None
    ceiling_share: float | None = None
    joules_per_sample: float | None = None
    mean_watts: float | None = None

    # The share of the timed steps' time that other programs took.
    cpu_contention: float | None = None
    gpu_contention: float | None = None

    train_loss: float | None = None
    val_loss: float | None = None
    val_accuracy: float | None = None
    val_perplexity: float | None = None
    best_val_loss: float | None = None
    best_val_accuracy: float | None = None
    test_loss: float | None = None
    test_accuracy: float | None = None
    first_gradient_norm: float | None = None
    steps: int | None = None
    samples_seen: int | None = None
    train_samples: int | None = None
    val_samples: int | None = None


class Monitor(Record):
    """The validation score that ranks trials and picks best.pt."""

    name: str
    higher_is_better: bool


class Best(Record):
    """The weights in best.pt."""

    steps: int
    scores: Scores


class Provenance(Record):
    """What a trial ran, so that two results can be told apart by more than their settings."""

    # The SHA-256 of each of the user's modules, by its path in the trial's code/.
    code: dict[str, str] = Field(default_factory=dict)
    # The version of each imported package, by the name under which it is imported.
    packages: dict[str, str] = Field(default_factory=dict)
    data: str | None = None


class Result(Record):
    """result.json: how one trial ended, and what it measured."""

    format: Literal[1] = 1
    status: Status
    reason: str | None = None
    config: dict[str, Any]
    environment: Environment = Field(default_factory=Environment)
    applied: Applied = Field(default_factory=Applied)
    provenance: Provenance | None = None
    metrics: Metrics = Field(default_factory=Metrics)
    task: str | None = None
    scores: Scores = Field(default_factory=dict)
    monitor: Monitor | None = None
    best: Best | None = None
    # Whether `patience` ended the training.
    stopped_early: bool = False
    memory_method: str | None = None
    memory_is_lower_bound: bool = False
    energy_method: str | None = None
    # The parts, such as "CPU", whose counters were missing or stalled. The energy is then a partial sum.
    energy_lacks: list[str] = Field(default_factory=list)
    # Whether other programs took enough of the CPU or the GPU to spoil the timings.
    busy: bool = False
    learned: bool | None = None
    verified: bool | None = None
    # With `parallel`: the GPUs that the trial was given, and whether another trial ran on its device too.
    gpus: list[str] | None = None
    shared_device: bool = False
    # Whether an earlier trial had warmed its process, which shortens its warm-up.
    warm_start: bool = False
    resumed_at_steps: list[int] = Field(default_factory=list)
    warnings: list[str] = Field(default_factory=list)

    @property
    def energy_basis(self) -> tuple[str, ...] | None:
        """Two trials' energy can be compared only if this is the same: the meter, and what it missed."""
        if self.metrics.joules_per_sample is None and self.metrics.mean_watts is None:
            return None
        return (self.energy_method or "NVML").partition(":")[0], *self.energy_lacks


class Event(Record):
    """A line of metrics.jsonl."""

    kind: str
    step: int
    time: float
    values: dict[str, float | None]


class Confusion(Record):
    """confusion.json: the last evaluation, as (true class, predicted class, count) for counts above 0."""

    classes: list[str]
    counts: list[tuple[int, int, int]]


class SearchRecord(Record):
    objective: ObjectiveName
    # The total number of trials, if `resume` was given a new one.
    trials: int | None = None
    # Trials that were reported to the sweeper as failed, even if `resume` has finished them since.
    written_off: list[int] = Field(default_factory=list)


class Origin(Record):
    """The stored trial that `rerun` or `continue` made a sweep from."""

    command: Literal["rerun", "continue"]
    trial: str
    # They apply to the trial's settings, which the sweep keeps in its conf/.
    overrides: list[str]


class Sweep(Record):
    """sweep.json: what was asked for, and how the whole command went."""

    format: Literal[1] = 1
    name: str = Field(pattern=r"^[^'\\]+$")  # It goes into MLflow's filters, which have no escapes.
    # What the user gave as `name=`, which may be any text.
    label: str | None = None
    arguments: list[str]
    started: float
    keys: list[str]
    trials: int | None
    status: Literal["running", "finished", "interrupted"] = "running"
    wall_seconds: float | None = None
    tracking_uri: str | None = None
    experiment: str
    experiment_id: str | None = None
    search: SearchRecord | None = None
    # The settings that `resume` changed.
    changes: dict[str, Any] = Field(default_factory=dict)
    origin: Origin | None = None
    # The overrides of each `extend`.
    extensions: list[list[str]] = Field(default_factory=list)
    verdict: Verdict | None = None
    recipe: Reproduction | None = None

    @property
    def title(self) -> str:
        return self.label or self.name


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Settings as today's overrides spell them: dotted keys, and a group's choice as in `model=mlp`."""
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        elif key == "_target_":
            flat[f"{prefix}{key}"] = current_target(str(value))
        else:
            flat[prefix[:-1] if key == "name" and prefix else f"{prefix}{key}"] = value
    return flat


def spell(value: Any) -> str:
    """A setting's value as it is typed on the command line."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(spell, value))}]"
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{key}:{spell(each)}' for key, each in value.items())}}}"
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)
