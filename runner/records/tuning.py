"""What `tune` chooses from, and the record of what it found."""

from collections.abc import Sized
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pydantic import Field

from runner.records.result import Record

# The share of the memory that a recommended setting leaves unused.
HEADROOM = 0.1


class Mode(NamedTuple):
    precision: str
    activations: str


class Setting(NamedTuple):
    batch: int
    accumulation: int
    precision: str
    activations: str

    @property
    def mode(self) -> Mode:
        return Mode(self.precision, self.activations)

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={value}" for key, value in self._asdict().items()]


@dataclass(frozen=True)
class Space:
    """The values of each key, the plainest first."""

    batches: list[int]
    accumulations: list[int]
    precisions: list[str]
    activations: list[str]
    # If this is set, the accumulation follows from the batch.
    effective_batch: int | None = None

    @property
    def free_keys(self) -> list[str]:
        choices: tuple[Sized, ...] = (self.batches, self.accumulations, self.precisions, self.activations)
        return [key for key, values in zip(Setting._fields, choices, strict=True) if len(values) > 1]

    def setting(self, batch: int, mode: Mode) -> Setting:
        accumulation = self.effective_batch // batch if self.effective_batch else self.accumulations[0]
        return Setting(batch, accumulation, *mode)


class Tuning(Record):
    """tuning.json. Trials are named by their numbers."""

    format: Literal[1] = 1
    time_budget: float
    effective_batch: int | None = None
    objective: str = Field(default="speed", pattern="^(speed|energy|power)$")
    # `memory_limit`, or what the device had room for. The trials ran under this, less the headroom.
    memory_bytes: int
    confirmations: list[int] = Field(default_factory=list)
    # No other setting was both faster and smaller than these. The smallest comes first.
    front: list[int] = Field(default_factory=list)
    winner: int | None = None
    command: str | None = None
    # The trial with the largest batch that fitted, and one that shows that the next batch does not.
    largest: int | None = None
    too_large: int | None = None
    ran_out_of_time: bool = False

    @property
    def allowed_bytes(self) -> int:
        return max(1, round(self.memory_bytes * (1 - HEADROOM)) // 10**6) * 10**6

    def place(self, number: int) -> str | None:
        return "best" if number == self.winner else "front" if number in self.front else None

    def tags(self, number: int) -> dict[str, str | None]:
        return {
            "tune": self.place(number) or "probe",
            "tune.largest_batch": str(number == self.largest).lower(),
            "tune.command": self.command,
        }
