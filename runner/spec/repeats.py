"""The settings that decide how often each setting of a sweep runs, and which differences matter."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from runner.spec.values import BelowOne, Count, Settings

DEFAULT_MARGIN = 0.05
FIRST_REPEATS = 3
_MOST_REPEATS = 1000


class RepeatSpec(Settings):
    repeats: Count | Literal["auto"]
    max_repeats: Annotated[Count, Field(ge=FIRST_REPEATS, le=_MOST_REPEATS)] = 15
    margin: BelowOne = DEFAULT_MARGIN

    @property
    def planned_repeats(self) -> int:
        """Those that are known before any trial has run."""
        return FIRST_REPEATS if self.repeats == "auto" else self.repeats

    @field_validator("repeats", mode="wrap")
    @classmethod
    def _one_message(cls, given: Any, validate: Any) -> Any:
        """pydantic would give one for each side of the union."""
        try:
            if (repeats := validate(given)) == "auto" or repeats <= _MOST_REPEATS:
                return repeats
        except ValueError:
            pass
        raise ValueError(f"should be auto, or a whole number from 1 to {_MOST_REPEATS}")


def stages(max_repeats: int) -> list[int]:
    """After how many repeats `repeats=auto` judges: 3, 5, 9 and so on. An even step can balance a drift."""
    counts = [FIRST_REPEATS]
    while counts[-1] < max_repeats:
        counts.append(min(2 * counts[-1] - 1, max_repeats))
    return counts
