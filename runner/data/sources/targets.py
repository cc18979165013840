"""Reading columns of targets as classes, numbers or labels, and telling which they are."""

import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from runner.common.text import some_of
from runner.data.sources.labelled import number_classes
from runner.errors import RequestError
from runner.records.targets import TargetInfo
from runner.spec.task_traits import TargetKind, Wanted

# Each column's name, and its numbers or its text.
Columns = Mapping[str, np.ndarray]
# How a message refers to a row, as in "houses.csv, line 7".
Place = Callable[[int], str]

# So few different numbers may well be the names of classes.
_FEW_VALUES = 20
_MIN_SAMPLES_PER_CLASS = 5
_CLASS_HEADING = re.compile(
    r"(.*[\W_])?(label|class|category|digit|species|type)(e?s|[\W_]?id)?", re.IGNORECASE
)
_SEPARATORS = ";|,"
_NUMBER_LIKE, _MOSTLY = re.compile(r"[-+]?\d[\d., ]*"), 0.9
MARKS = {**dict.fromkeys(("true", "yes", "y"), 1.0), **dict.fromkeys(("false", "no", "n"), 0.0)}


def read_targets(
    columns: Columns, wanted: Wanted, place: Place, prefers_classes: bool = False
) -> tuple[np.ndarray, TargetInfo]:
    """Class numbers of shape (samples,), or else numbers or zeros and ones of shape (samples, outputs).

    `prefers_classes` is for sources in which whole numbers usually name classes.
    """
    if len(columns) > 1:
        columns = {name: as_marks(column) for name, column in columns.items()}
    elif wanted != "classes":
        _refuse_vectors(columns)
    kind, reason = wanted, None
    if kind is None or kind == "auto":
        kind, reason = guess_kind(columns, prefers_classes, may_ask=wanted == "auto")
    if kind not in _READERS:
        raise RequestError(f"The task learns from {kind}, which this dataset does not hold. Use task=auto.")
    values, names = _READERS[kind](columns, place)
    return values, TargetInfo(kind=kind, names=names, columns=list(columns), reason=reason)


def guess_kind(columns: Columns, prefers_classes: bool, may_ask: bool) -> tuple[TargetKind, str]:
    """The kind, and the reason for it."""
    if len(columns) > 1:
        return _guess_from_several(columns)
    ((name, column),) = columns.items()
    if (numbers := _as_numbers(column)) is None:
        if _separator(column, _SEPARATORS):
            return "labels", f"'{name}' lists several labels for a sample"
        cells = set(column.tolist())
        if sum(map(bool, map(_NUMBER_LIKE.fullmatch, cells))) > max(_FEW_VALUES, _MOSTLY * len(cells)):
            return "numbers", f"'{name}' holds numbers"  # Reading them will name the cell that is none.
        return "classes", f"'{name}' holds names"
    values = np.unique(numbers)
    if len(values) <= 2:
        return "classes", f"'{name}' has two values"
    are_few, are_repeated = len(values) <= _FEW_VALUES, len(numbers) >= _MIN_SAMPLES_PER_CLASS * len(values)
    if (values % 1).any():
        if prefers_classes and are_few and are_repeated and column.dtype.kind != "f":
            return "classes", f"'{name}' has only {len(values)} values"
        return "numbers", f"'{name}' holds fractions"

    holds = (
        f"'{name}' holds {len(values):,} different whole numbers, from {values[0]:.0f} to {values[-1]:.0f}"
    )
    are_numbering = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
    may_be_classes = are_few or are_numbering
    if (
        (may_be_classes or are_repeated)
        if prefers_classes
        else (may_be_classes and _CLASS_HEADING.fullmatch(name))
    ):
        return "classes", holds
    if not (may_be_classes or prefers_classes):
        return "numbers", holds
    if may_ask:
        raise RequestError(
            f"{holds}, which could be classes or amounts. Add task=classification or task=regression."
        )
    return "classes", holds


def standardise(
    values: np.ndarray, info: TargetInfo, train_rows: np.ndarray
) -> tuple[np.ndarray, TargetInfo]:
    """Numbers get the training set's mean of 0 and deviation of 1, in float32. Other targets stay."""
    if info.kind != "numbers":
        return values, info
    trained = values[train_rows]
    if constant := [
        f"'{name}'" for name, span in zip(info.names, np.ptp(trained, 0), strict=True) if not span
    ]:
        raise RequestError(
            f"{some_of(constant)} is the same in every training sample, so there is nothing to learn. "
            "Choose another target."
        )
    mean, std = trained.mean(0), trained.std(0)
    scaled = info.model_copy(update={"mean": mean.tolist(), "std": std.tolist()})
    return ((values - mean) / std).astype(np.float32), scaled


def as_names(column: np.ndarray) -> list[str]:
    """Each value as the name of a class, so that 3.0 and 3 are one."""
    if column.dtype.kind in "OU":
        return list(map(str, column.tolist()))
    values, positions = np.unique(column, return_inverse=True)
    names = [
        str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
        for value in values.tolist()
    ]
    return list(np.array(names, object)[positions])


def as_marks(column: np.ndarray) -> np.ndarray:
    """Yes and no, or true and false, as 1 and 0. Any other column stays as it is."""
    if column.dtype.kind not in "OU" or not all(cell.lower() in MARKS for cell in set(column.tolist())):
        return column
    return np.array([MARKS[cell.lower()] for cell in column.tolist()])


def split_labels(column: np.ndarray) -> list[list[str]]:
    """The labels that each cell lists. Spaces part them only where that explains the cells better."""
    cells = as_names(column)
    separator = next((mark for mark in _SEPARATORS if any(mark in cell for cell in cells)), None)
    return [_parts(cell, separator or _separator(column, " ")) for cell in cells]


def _refuse_vectors(columns: Columns) -> None:
    """A list such as [0, 1, 1] or [0.2, 0.5] has a value for each target, and does not name labels."""
    ((name, column),) = columns.items()
    lists = (
        [re.split("[;, ]+", cell.strip("[] ")) for cell in column[:1000]] if column.dtype.kind in "OU" else []
    )
    if not lists or len(set(map(len, lists))) > 1 or not re.search(r";|^\[.*[, ]", column[0]):
        return
    numbers = _as_numbers(np.array(lists))
    if numbers is not None and (np.isin(numbers, (0, 1)).all() or (numbers % 1).any()):
        raise RequestError(
            f"'{name}' holds a list of {len(lists[0])} numbers in each row. Give each number a column, and "
            "list those columns as the target."
        )


def _guess_from_several(columns: Columns) -> tuple[TargetKind, str]:
    table = [_as_numbers(column) for column in columns.values()]
    if any(numbers is None or not np.isin(numbers, (0, 1)).all() for numbers in table):
        return "numbers", f"there are {len(columns):,} targets"
    if (np.sum(np.array(table), 0) == 1).all():
        return "classes", "the targets are one-hot"
    return "labels", f"there are {len(columns):,} targets of 0 or 1"


def _read_classes(columns: Columns, place: Place) -> tuple[np.ndarray, list[str]]:
    if len(columns) > 1:
        marks = _read_labels(columns, place)[0]
        if (odd := np.flatnonzero(marks.sum(1) != 1)).size:
            raise RequestError(
                f"{place(odd[0])} has {marks[odd[0]].sum():.0f} labels, and task=classification takes one. "
                "Use task=multilabel."
            )
        return number_classes(np.array(list(columns))[marks.argmax(1)].tolist(), by_value=True)
    ((name, column),) = columns.items()
    if column.dtype.kind == "f":
        _refuse_cells(~np.isfinite(column), name, column, place, "a class")
        if len(np.unique(column)) > _FEW_VALUES:
            _refuse_cells(column % 1 != 0, name, column, place, "a class", "For amounts, use task=regression")
    return number_classes(as_names(column), by_value=True)


def _read_numbers(columns: Columns, place: Place) -> tuple[np.ndarray, list[str]]:
    table = []
    for name, column in columns.items():
        if (numbers := _as_numbers(column)) is None:
            numbers = np.array([_number_or_nan(cell) for cell in column])
        _refuse_cells(
            ~np.isfinite(numbers),
            name,
            column,
            place,
            "a number",
            "Correct it or, for codes, use task=classification",
        )
        table.append(numbers)
    return np.stack(table, axis=1), list(columns)


def _read_labels(columns: Columns, place: Place) -> tuple[np.ndarray, list[str]]:
    if len(columns) > 1:
        marks, names = _read_numbers(columns, place)
        for name, column in zip(names, marks.T, strict=True):
            _refuse_cells(~np.isin(column, (0, 1)), name, columns[name], place, "0 or 1")
        return marks.astype(np.float32), names
    listed = split_labels(*columns.values())
    numbers, names = number_classes([label for labels in listed for label in labels], by_value=True)
    marks = np.zeros((len(listed), len(names)), np.float32)
    marks[np.repeat(np.arange(len(listed)), list(map(len, listed))), numbers] = 1
    return marks, names


_READERS = {"classes": _read_classes, "numbers": _read_numbers, "labels": _read_labels}


def _refuse_cells(
    is_wrong: np.ndarray, name: str, column: np.ndarray, place: Place, expected: str, fix: str = "Correct it"
) -> None:
    if (rows := np.flatnonzero(is_wrong)).size:
        others = f" So are {len(rows) - 1:,} more." if len(rows) > 1 else ""
        raise RequestError(
            f"{place(rows[0])}: the target '{name}' is '{str(column[rows[0]])[:60]}', "
            f"not {expected}.{others} {fix}."
        )


def _as_numbers(column: np.ndarray) -> np.ndarray | None:
    try:
        return column.astype(np.float64)
    except ValueError:
        return None


def _number_or_nan(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return np.nan


def _separator(column: np.ndarray, candidates: str) -> str | None:
    """The mark that shows the cells to be combinations of fewer labels, unlike "Paris, France"."""
    cells = set(as_names(column))
    for mark in candidates:
        if any(mark in cell for cell in cells):
            labels = [label for cell in cells for label in _parts(cell, mark)]
            if len(set(labels)) < len(cells) or (mark in ";|" and len(set(labels)) < len(labels)):
                return mark
    return None


def _parts(cell: str, separator: str | None) -> list[str]:
    is_list = cell.startswith("[") and cell.endswith("]")  # As pandas saves one: ['a', 'b'].
    inside, around = (cell[1:-1], " '\"") if is_list else (cell, None)
    parts: Sequence[str] = inside.split(separator) if separator else [inside]
    return [part.strip(around) for part in parts if part.strip(around)]
