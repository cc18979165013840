"""The value types and the base class that all settings share."""

import os
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _no_bool(value: Any) -> Any:
    """pydantic would otherwise accept `true` as the number 1."""
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


NUMBER = BeforeValidator(_no_bool)
Count = Annotated[int, Field(ge=1, le=10**12), NUMBER]
Whole = Annotated[int, Field(ge=0, lt=2**63), NUMBER]
Positive = Annotated[float, Field(gt=0), NUMBER]
NonNegative = Annotated[float, Field(ge=0), NUMBER]
BelowOne = Annotated[float, Field(ge=0, lt=1), NUMBER]
Share = Annotated[float, Field(gt=0, le=1), NUMBER]


def usual_spelling(**synonyms: list[str]) -> BeforeValidator:
    """Accepts a word in any letter case, and by any of its synonyms."""
    usual = {synonym: word for word, others in synonyms.items() for synonym in others}
    return BeforeValidator(lambda given: usual.get(str(given).lower(), str(given).lower()))


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        serialize_by_alias=True,
        defer_build=True,
    )


def absolute(path: object) -> Path:
    return Path(os.path.expanduser(str(path))).absolute()  # noqa: PTH111 (pathlib raises on `~nobody`)
