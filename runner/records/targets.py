"""What a dataset's targets mean."""

from runner.records.result import Record
from runner.spec.task_traits import TargetKind


class TargetInfo(Record):
    kind: TargetKind
    # What each of the model's outputs stands for: a class, a label, a token or a column of numbers.
    names: list[str]
    # The columns that the targets were read from, if they have names.
    columns: list[str] = []  # noqa: RUF012 (pydantic copies it)
    # If these are set, the model learns (number - mean) / std.
    mean: list[float] | None = None
    std: list[float] | None = None
    # Why the targets were taken to be of this kind, as in "'price' holds fractions".
    reason: str | None = None

    @property
    def classes(self) -> list[str]:
        """Empty unless each sample has exactly one."""
        return self.names if self.kind == "classes" else []
