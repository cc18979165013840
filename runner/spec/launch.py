"""The settings that decide where a trial's processes run, and how long they may take."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from runner.spec.memory import parse_size
from runner.spec.slurm import SlurmSpec
from runner.spec.torchrun import world_size
from runner.spec.values import Count, Positive, Settings

MAX_STREAMS = 16


class LaunchSpec(Settings):
    parallel: Annotated[Count, Field(le=256)] = 1
    streams: Annotated[Count, Field(le=MAX_STREAMS)] | Literal["auto"] = "auto"
    processes: Annotated[Count, Field(le=4096)] = 1
    launcher: Literal["local", "slurm"] = "local"
    isolation: Literal["auto", "process"] = "auto"
    slurm: SlurmSpec = Field(default_factory=SlurmSpec)
    timeout: Positive | None
    stall_timeout: Positive | None
    checkpoint_every: Positive | None
    state_limit: str | None = "2GB"

    @property
    def state_limit_bytes(self) -> int:
        return parse_size(self.state_limit) if self.state_limit else 0

    @property
    def at_once(self) -> int | None:
        """How many trials the user has asked to run at a time. None leaves it to the cluster."""
        if self.launcher == "slurm":
            return self.slurm.at_once
        return self.parallel if self.streams == "auto" else max(self.parallel, self.streams)

    @field_validator("streams", mode="wrap")
    @classmethod
    def _one_message_for_streams(cls, given: Any, validate: Any) -> Any:
        try:
            return validate(given)
        except ValueError:
            raise ValueError(f"should be auto, or a whole number from 1 to {MAX_STREAMS}") from None

    @field_validator("state_limit", mode="before")
    @classmethod
    def _check_state_limit(cls, limit: Any) -> str | None:
        return str(limit) if limit and parse_size(str(limit)) else None

    @field_validator("processes", mode="before")
    @classmethod
    def _as_many_as_torchrun_started(cls, given: Any) -> Any:
        return (world_size() or 1) if given is None else given

    @model_validator(mode="after")
    def _check_launcher(self) -> Self:
        if self.launcher == "slurm" and self.parallel > 1:
            raise ValueError("parallel is for this machine. With launcher=slurm, use slurm.at_once.")
        if self.streams not in ("auto", 1) and (self.launcher == "slurm" or self.parallel > 1):
            other = "launcher=slurm" if self.launcher == "slurm" else "parallel"
            raise ValueError(
                f"streams trains trials in one process, and {other} in several. Keep one of them."
            )
        return self
