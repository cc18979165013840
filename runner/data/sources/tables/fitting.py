"""Fitting a column's encoding on the training rows."""

import numpy as np

from runner.data.sources.tables.features import OTHER, SECONDS, Values
from runner.errors import warn
from runner.records.table_encoding import ColumnEncoding, ColumnFormat, Cycle

_MIN_USES = 2


def fit_column(column: ColumnFormat, trained: Values, max_categories: int) -> ColumnEncoding | None:
    """None if the column is the same in every row, or if it is a name that no two rows share."""
    present = trained.numbers[~np.isnan(trained.numbers)]
    if not present.size:
        return None
    fitted = ColumnEncoding(**column.model_dump(), marks_missing=len(present) < len(trained.numbers))
    if column.kind == "categories":
        _fit_categories(fitted, present.astype(np.int64), trained, max_categories)
        return fitted if fitted.width > 1 else None
    if not np.ptp(present):
        fitted.mean = float(present[0])
        return fitted if fitted.marks_missing else None
    fitted.mean, fitted.std = float(present.mean()), float(present.std())
    if column.kind == "dates":
        fitted.cycles = tuple(cycle for cycle in SECONDS if _goes_round(present, cycle))
    return fitted


def _fit_categories(fitted: ColumnEncoding, numbers: np.ndarray, trained: Values, most: int) -> None:
    uses = np.bincount(numbers[numbers != OTHER])
    common = np.argsort(-uses, kind="stable")[: np.count_nonzero(uses >= _MIN_USES)]
    kept = np.sort(common[:most])
    others = len(numbers) - int(uses[kept].sum())
    fitted.categories, fitted.has_other = tuple(trained.names[number] for number in kept), others > 0
    if len(common) > most:
        warn(
            f"'{fitted.name}' has many categories. The {most:,} most common have an input each, and the "
            f"others, in {others / len(numbers):.0%} of the rows, share one. See dataset.max_categories."
        )
    elif kept.size and 2 * others > len(numbers):
        warn(
            f"'{fitted.name}' looks like an ID: in {others / len(numbers):.0%} of the rows it has a value "
            "that no other row has. These share one input. To leave it out, list it in dataset.ignore."
        )


def _goes_round(seconds: np.ndarray, cycle: Cycle) -> bool:
    """Whether the training rows lie at different places of a cycle, and cover most of one."""
    return bool(np.ptp(seconds % SECONDS[cycle]) and np.ptp(seconds) >= SECONDS[cycle] / 2)
