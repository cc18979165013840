"""What each Slurm job asks for."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field, field_validator

from runner.spec.values import Count, Settings, Whole

# The launcher sets these itself, or could not follow a job that had them.
_RESERVED_OPTIONS = ("job-name", "array", "output", "error", "nodes", "ntasks", "clusters")


def _one_line(text: str) -> str:
    if not text.isprintable():  # It goes into a line of the job's script.
        raise ValueError("should be one line of text")
    return text


Line = Annotated[str, AfterValidator(_one_line)]


class SlurmSpec(Settings):
    partition: Line | None = None
    account: Line | None = None
    gpus: Whole | None = None
    cpus: Count | None = None
    memory: str | None = None
    time: str | None = None
    at_once: Count | None = None
    options: dict[str, bool | int | Line] = Field(default_factory=dict)

    @field_validator("time")
    @classmethod
    def _check_time(cls, time: str | None) -> str | None:
        if time is not None and not re.fullmatch(r"([0-9]+-)?[0-9]+(:[0-9]+){0,2}", time):
            raise ValueError("should be minutes, as 90, or as Slurm writes it: 1:30:00, 2-00:00:00")
        return time

    @field_validator("memory")
    @classmethod
    def _check_memory(cls, memory: str | None) -> str | None:
        if memory is not None and not re.fullmatch(r"0|[0-9]+[KMGT]B?", memory.upper()):
            raise ValueError("should be a whole number with a unit, as 32G")
        return memory

    @field_validator("options")
    @classmethod
    def _check_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        for name in options:
            if not re.fullmatch(r"[a-z][a-z_-]*", name):
                raise ValueError("should name sbatch's long options, without the dashes")
            if name.replace("_", "-") in _RESERVED_OPTIONS:
                raise ValueError(f"should leave {name} to runner")
        return options
