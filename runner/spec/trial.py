"""The settings of one trial as a whole. Each part of the program takes only the base class that it needs."""

from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from runner.common.text import did_you_mean
from runner.spec.components import GROUPS, Component
from runner.spec.data import DataSpec
from runner.spec.device import DeviceSpec
from runner.spec.fine_tuning import AdapterSpec
from runner.spec.launch import LaunchSpec
from runner.spec.objective import ENERGY_OBJECTIVES, OBJECTIVES, ObjectiveName
from runner.spec.repeats import RepeatSpec
from runner.spec.scores import KNOWN_SCORES, ScoreName, unsuitable
from runner.spec.slurm import SlurmSpec
from runner.spec.task_traits import foreseen_kind
from runner.spec.training import LoopSpec, OptimSpec
from runner.spec.values import Count, Settings

# What `resume` may change: where things are and how long to wait. Nothing that changes what a trial learns.
CHANGEABLE = (
    *("data_dir", "dataset.path", "timeout", "stall_timeout", "checkpoint_every", "tracking.uri"),
    *("state_limit", "parallel", "streams", "launcher", "isolation", "keras.python"),
    *(f"slurm.{key}" for key in SlurmSpec.model_fields if key != "options"),
)
DEFAULT_LOSS = {"name": "cross_entropy", "_target_": "torch.nn.CrossEntropyLoss"}
_DEFAULT_TASK = {"name": "auto", "_target_": "runner.tasks.auto.choose"}
# Tables and config.yaml list the settings in this order, and then all others.
_FIRST_KEYS = ("framework", *GROUPS, "device", "precision", "tf32", "batch", "accumulation", "lr")


class TrackingSpec(Settings):
    uri: str | None
    experiment: str = Field(min_length=1, max_length=256)
    log_model: bool = False


class Spec(RepeatSpec, LaunchSpec, DeviceSpec, LoopSpec, OptimSpec, DataSpec):
    # Settings that were stored, or written by a user, before these existed lack them.
    loss: Component = Field(default=DEFAULT_LOSS, validate_default=True)
    task: Component = Field(default=_DEFAULT_TASK, validate_default=True)
    adapter: AdapterSpec = AdapterSpec()

    folds: Annotated[Count, Field(ge=2, le=1000)] | None = None
    # The overlay from conf/experiment/ that went into these settings.
    experiment: str | None = None
    # It belongs to the sweep, and is not stored with a trial, whose settings may be run again.
    name: str | None = Field(default=None, pattern=r"\S", max_length=200, exclude=True)
    objective: ObjectiveName = "loss"
    profile: bool
    verify: bool
    hooks: dict[str, Component]
    tracking: TrackingSpec

    def as_config(self) -> dict[str, Any]:
        """Plain values, as config.yaml and result.json hold them."""
        return dict.fromkeys(_FIRST_KEYS) | self.model_dump(mode="json")

    @field_validator("hooks", mode="before")
    @classmethod
    def _name_hooks(cls, hooks: Any) -> Any:
        if isinstance(hooks, dict):
            return {
                name: {"name": name, **hook} if isinstance(hook, dict) else hook
                for name, hook in hooks.items()
            }
        return hooks

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        for_one_process = {
            f"device={self.device}": self.device == "mps" or ":" in self.device,
            "shuffle=global": self.shuffle == "global",
            "profile=true": self.profile,
            f"objective={self.objective}": self.objective in ENERGY_OBJECTIVES,
        }
        for setting, is_set in for_one_process.items():
            if is_set and self.processes > 1:
                raise ValueError(f"{setting} is for one process. Change it, or use processes=1.")
        if self.adapter.is_lora and self.model.freeze is True:
            raise ValueError("model.freeze=true leaves no layer for the adapter. Leave one of the two out.")
        if self.objective == "time_to_target" and self.target_accuracy is None:
            raise ValueError("objective=time_to_target needs a target. Add target_accuracy=0.9, for example.")
        return self

    @model_validator(mode="after")
    def _check_scores(self) -> Self:
        """A trial checks the rest, once it knows its task."""
        is_built_in = self.task.target.startswith("runner.")
        kind = foreseen_kind(self.task.target, self.dataset.target)
        for name in self.named_metrics:
            if kind and not KNOWN_SCORES[name].suits(kind):
                raise ValueError(unsuitable(name, kind))
        if self.monitor is not None:
            self.check_score("monitor", self.monitor, kind, is_built_in)
        if self.objective not in OBJECTIVES:
            score = ScoreName.parse(self.objective)
            is_unknown = is_built_in and not (score.known or self.own_metrics)
            if is_unknown and (hint := did_you_mean(self.objective, OBJECTIVES)):
                raise ValueError(f"There is no objective={self.objective}.{hint}")
            self.check_score("objective", self.objective, kind, is_built_in)
            if score.higher_is_better is None:
                raise ValueError(
                    f"The search must know whether a higher {score.name} is better. "
                    f"Write objective=max:{score.name} or objective=min:{score.name}."
                )
        return self

    @model_validator(mode="after")
    def _check_mode(self) -> Self:
        if self.mode == "train":
            if self.trial is not None or self.objective == "latency":
                key = "objective=latency" if self.trial is None else "trial="
                raise ValueError(f"{key} is for mode=inference. Add that, or leave it out.")
            return self
        for_training = {
            f"framework={self.framework}": not self.computes_in_torch,
            f"processes={self.processes}": self.processes > 1,
            f"folds={self.folds}": self.folds,
            "hooks": self.hooks,
            "profile=true": self.profile,
            "verify=true": self.verify,
            "tracking.log_model=true": self.tracking.log_model,
        }
        for setting, is_set in for_training.items():
            if is_set:
                raise ValueError(
                    f"mode=inference times a PyTorch model in one process, and cannot honour {setting}."
                )
        return self
