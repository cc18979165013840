"""A table's targets, and the rows that have them."""

import numpy as np

from runner.data.sources.tables.cached import ParsedTable
from runner.data.sources.tables.headings import quoted
from runner.data.sources.targets import guess_kind, read_targets
from runner.errors import RequestError, warn
from runner.records.table_encoding import ColumnEncoding
from runner.records.targets import TargetInfo
from runner.spec.task_traits import Wanted


def read_table_targets(table: ParsedTable, wanted: Wanted) -> tuple[np.ndarray, np.ndarray, TargetInfo]:
    """The rows that can be learned from, and their targets as `read_targets` gives them."""
    names = table.roles.targets
    if dated := [name for name in names if table.formats[name].kind == "dates"]:
        raise RequestError(
            f"The target {quoted(dated)} holds dates. Predict a number of days instead, "
            "or list it in dataset.categories."
        )
    values = {name: table.values(name) for name in names}
    columns = {name: each.as_target() for name, each in values.items()}
    is_complete = np.all([~np.isnan(each.numbers) for each in values.values()], axis=0)
    if not is_complete.any():
        raise RequestError(f"No row of {table.source} has a value in {quoted(names)}. Check dataset.target.")
    if len(names) == 1 and not is_complete.all() and _lists_labels(columns, is_complete, wanted):
        # An empty list of labels is an answer too.
        labels, info = read_targets(columns, "labels", table.place)
        if wanted != "labels":
            info = info.model_copy(update={"reason": f"'{names[0]}' lists several labels for a sample"})
        return np.arange(table.rows), labels, info
    if lacking := np.count_nonzero(~is_complete):
        name = next(name for name in names if name in table.first_gaps)
        warn(
            f"{lacking:,} of the {table.rows:,} rows are left out, as their target is missing. The first "
            f"without '{name}' is {table.first_gaps[name]}. dataset.missing lists what counts as missing."
        )
    rows = np.flatnonzero(is_complete)
    kept = {name: column[rows] for name, column in columns.items()}
    return rows, *read_targets(kept, wanted, lambda row: table.place(int(rows[row])))


def describe_targets(table: ParsedTable, info: TargetInfo) -> list[ColumnEncoding]:
    """What is needed to read the same columns of another table."""
    return [
        ColumnEncoding(
            **table.formats[name].model_dump(),
            categories=tuple(table.values(name).names if info.classes else ()),
        )
        for name in table.roles.targets
    ]


def _lists_labels(columns: dict[str, np.ndarray], is_complete: np.ndarray, wanted: Wanted) -> bool:
    filled = {name: column[is_complete] for name, column in columns.items()}
    is_open = wanted in ("auto", None)
    return wanted == "labels" or (is_open and guess_kind(filled, False, may_ask=False)[0] == "labels")
