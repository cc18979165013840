"""The typed records of a recipe: what its source published, and how a sweep compares with that."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from runner.old_paths import current_target
from runner.spec import Count, NonNegative, Settings

Verdict = Literal["matches", "differs", "not comparable"]
Unit = Literal["percent", "error_percent", "minutes", "GB"]


class Reference(Settings):
    """A published figure. Without a tolerance it is shown, but does not affect the verdict."""

    metric: str
    # With `metric: train_loss`, the loss of this one step.
    step: Count | None = None
    unit: Unit | None = None
    # The settings of the trials that it applies to. If empty, it applies to all.
    where: dict[str, Any] = Field(default_factory=dict)

    value: float | tuple[float, float] | None = None  # a figure, or a range
    hardware: str | None = None
    by_hardware: dict[str, float] = Field(default_factory=dict)

    tolerance: NonNegative | None = None  # in the figure's unit
    tolerance_share: NonNegative | None = None  # or as a share of the figure
    because: str

    @property
    def has_tolerance(self) -> bool:
        return self.tolerance is not None or self.tolerance_share is not None

    @property
    def figures(self) -> dict[str | None, tuple[float, float]]:
        """The lowest and highest published value, by hardware."""
        if self.value is None:
            return {name: (value, value) for name, value in self.by_hardware.items()}
        ends = self.value if isinstance(self.value, tuple) else (self.value, self.value)
        return {self.hardware: (min(ends), max(ends))}

    @model_validator(mode="after")
    def _one_of_each(self) -> Self:
        if (self.value is None) == (not self.by_hardware):
            raise ValueError("should have either value or by_hardware")
        if self.tolerance is not None and self.tolerance_share is not None:
            raise ValueError("should have tolerance or tolerance_share, not both")
        if self.step is not None and self.metric != "train_loss":
            raise ValueError("should have a step only with metric: train_loss")
        return self


class Published(Settings):
    """The `published` block of a recipe."""

    source: str
    cost: str | None = None
    deviations: list[str] = Field(default_factory=list)
    # The metrics of a table with one row per setting.
    show: list[str] = Field(default_factory=list)
    references: list[Reference] = Field(default_factory=list)

    @field_validator("deviations", mode="before")
    @classmethod
    def _sentences(cls, given: Any) -> Any:
        # YAML reads a sentence with a colon in it as a mapping.
        if isinstance(given, list):
            return [
                "; ".join(f"{key}: {value}" for key, value in item.items())
                if isinstance(item, dict)
                else item
                for item in given
            ]
        return given


class Protocol(Settings):
    """protocol.json: what the recipe prescribed when the sweep began."""

    name: str
    published: Published
    # The flat settings of each trial that the recipe itself asks for.
    trials: list[dict[str, Any]]

    @field_validator("trials")
    @classmethod
    def _current_targets(cls, trials: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [
            {
                key: current_target(str(value)) if key.endswith("._target_") else value
                for key, value in trial.items()
            }
            for trial in trials
        ]


class Check(Settings):
    """One reference beside one setting's figure."""

    reference: Reference
    setting: str
    trials: list[int]
    machine: str | None
    ours: float | None  # in the reference's unit
    verdict: Verdict
    why: str


class Reproduction(Settings):
    """`recipe` in sweep.json."""

    name: str
    source: str
    deviations: list[str]
    show: list[str]
    # The settings that differ from the protocol, as key=value.
    changes: list[str]
    checks: list[Check]
    verdict: Verdict
    why: str
