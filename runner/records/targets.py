"""What a dataset's targets mean."""

from typing import Literal

from runner.records.result import Record
from runner.spec.task_traits import TargetKind

# What a value in a mask's file is: a palette's index, a grey level, or a colour as 0xRRGGBB.
MaskEncoding = Literal["palette", "grey", "colour"]


class MaskInfo(Record):
    encoding: MaskEncoding
    # For each class: its value, which ascends, and the colour in which it is shown.
    values: list[int]
    colours: list[int]
    # The values of the pixels that do not count.
    ignored: list[int]


class TargetInfo(Record):
    kind: TargetKind
    # What each of the model's outputs stands for: a class, a label, a token or a column of numbers.
    names: list[str]
    # The columns that the targets were read from, if they have names.
    columns: list[str] = []  # noqa: RUF012 (pydantic copies it)
    # If these are set, the model learns (number - mean) / std.
    mean: list[float] | None = None
    std: list[float] | None = None
    masks: MaskInfo | None = None
    # Why the targets were taken to be of this kind, as in "'price' holds fractions".
    reason: str | None = None

    @property
    def classes(self) -> list[str]:
        """Empty unless each sample has exactly one."""
        return self.names if self.kind == "classes" else []
