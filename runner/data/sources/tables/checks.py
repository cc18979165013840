"""Warnings of what would make a table's scores look better than they are."""

import re
from collections.abc import Mapping

import numpy as np

from runner.data.sources.overlap import hash_rows, warn_of_overlap
from runner.data.sources.tables.headings import folded
from runner.errors import warn
from runner.records.table_encoding import ColumnFormat
from runner.records.targets import TargetInfo

_SAMPLE_ROWS = 3000
_MIN_ROWS = 20
# A column gives the target away if it leaves less than this share of the target's variation unexplained.
_MAX_UNEXPLAINED = 0.01
_ID_HEADING = re.compile(r"(.*[\W_])?(id|uuid|key|index|idx|no\.?|nr\.?|#)|id[\W_].*")


class Checks:
    """They look at a sample of the training rows, column by column."""

    def __init__(self, train_rows: np.ndarray, labels: np.ndarray, info: TargetInfo) -> None:
        self._rows = np.random.RandomState(0).permutation(train_rows)[:_SAMPLE_ROWS]
        self._trained = len(train_rows)
        outputs = labels[self._rows].reshape(len(self._rows), -1).T
        names = info.columns[:1] if info.classes else info.names
        self._targets = dict(zip(names[:_MIN_ROWS], outputs, strict=False))
        self._are_numbers = info.kind == "numbers"
        # The chance that two rows agree in all columns so far, if the columns were independent.
        self._chance_of_twins = 1.0

    def look_at(self, column: ColumnFormat, numbers: np.ndarray, is_time: bool) -> None:
        some = numbers[self._rows]
        uses = np.unique(some, return_counts=True)[1]
        self._chance_of_twins *= float((uses * (uses - 1)).sum() / max(1, len(some) * (len(some) - 1)))
        if len(some) < _MIN_ROWS:
            return
        is_whole = column.kind == "numbers" and not (some % 1).any()
        if is_whole and not is_time and uses.max() == 1 and _is_id(column.name, numbers):
            warn(
                f"'{column.name}' looks like an ID, from which a model can only learn rows by heart. "
                "To leave it out, list it in dataset.ignore."
            )
        order = np.argsort(some, kind="stable")
        for name, target in self._targets.items():
            if _unexplained(target[order], self._are_numbers) < _MAX_UNEXPLAINED:
                warn(
                    f"'{column.name}' alone gives away the target '{name}'. If it is not known at the time "
                    "of a prediction, list it in dataset.ignore."
                )
                break

    def compare_parts(self, inputs: Mapping[str, np.ndarray]) -> None:
        """A table with only a few kinds of row has equal ones by chance."""
        if self._chance_of_twins * self._trained < 0.05:
            hashes = {part: hash_rows(rows) for part, rows in inputs.items()}
            warn_of_overlap(hashes, "Remove the duplicates, or keep them together with dataset.group.")


def are_row_numbers(numbers: np.ndarray) -> bool:
    """Whole numbers, each in one row, with few gaps between them."""
    is_dense = np.ptp(numbers) < 1.5 * len(numbers)
    return bool(is_dense and not (numbers % 1).any() and len(np.unique(numbers)) == len(numbers))


def _is_id(name: str, numbers: np.ndarray) -> bool:
    words = folded(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    return bool(_ID_HEADING.fullmatch(words)) or are_row_numbers(numbers)


def _unexplained(target: np.ndarray, are_numbers: bool) -> float:
    """How much neighbours differ, in the order of a column, against how much any two rows do."""
    _, ranks, uses = np.unique(target, return_inverse=True, return_counts=True)
    if len(target) - uses.max() < _MIN_ROWS / 2:
        return 1.0
    if are_numbers:
        return float(np.mean(np.diff(ranks) ** 2) / (2 * ranks.var()))
    # Even in perfect order, the class changes from each to the next.
    changes = np.count_nonzero(np.diff(ranks)) - (len(uses) - 1)
    by_chance = len(target) * (1 - ((uses / len(target)) ** 2).sum()) - (len(uses) - 1)
    return float(changes / by_chance) if by_chance >= _MIN_ROWS / 2 else 1.0
