"""How a table's rows become a model's inputs. It is fitted on the training rows, and stored with a trial."""

from typing import Literal

from runner.records.result import Record

ColumnKind = Literal["numbers", "dates", "categories"]
# Whether 1,234 is above a thousand ("point"), and whether 01/02/2024 is in February ("day_first").
Spelling = Literal["point", "comma", "day_first", "month_first"]
Cycle = Literal["year", "week", "day"]


class ColumnFormat(Record):
    name: str
    kind: ColumnKind
    # None if no cell depended on it.
    spelling: Spelling | None = None
    # What stands beside the numbers, such as "$" or "%". It does not scale them: 12% is 12.
    unit: str = ""


class ColumnEncoding(ColumnFormat):
    # A number, or a date's seconds since 1970, becomes (value - mean) / std. A missing one becomes 0.
    mean: float = 0.0
    std: float = 1.0
    # A date also gets the sine and cosine of its place in each of these.
    cycles: tuple[Cycle, ...] = ()
    # Each has an input that is 0 or 1. If `has_other`, so have all other categories together.
    categories: tuple[str, ...] = ()
    has_other: bool = False
    # Whether a last input is 1 where the cell is missing.
    marks_missing: bool = False

    @property
    def width(self) -> int:
        if self.kind == "categories":
            return len(self.categories) + self.has_other + self.marks_missing
        return 1 + 2 * len(self.cycles) + self.marks_missing


class TableEncoding(Record):
    # In the order of the model's inputs.
    columns: list[ColumnEncoding]
    targets: list[ColumnEncoding]
    # The cells that stand for a missing value, besides empty ones. None for the usual ones, such as NA.
    missing: tuple[str, ...] | None = None

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)
