"""The targets of an .npz file."""

from collections.abc import Sequence

import numpy as np

from runner.data.sources.npz_file import StoredArray
from runner.data.sources.targets import read_targets
from runner.records.targets import TargetInfo
from runner.spec.task_traits import Wanted


def read_labels(arrays: Sequence[StoredArray], wanted: Wanted) -> tuple[np.ndarray, TargetInfo]:
    """Those of all parts, one after another."""
    tables = list(map(as_table, arrays))
    for array, table in zip(arrays, tables, strict=True):
        if table.shape[1] != tables[0].shape[1]:
            raise array.error(f"differs from '{arrays[0].key}' in shape. Save them alike")
    starts = np.cumsum([0, *map(len, tables)])

    def place(row: int) -> str:
        part = int(np.searchsorted(starts, row, side="right")) - 1
        return f"Row {row - starts[part]} of '{arrays[part].key}'"

    whole = np.concatenate(tables)
    names = [arrays[0].key] if whole.shape[1] == 1 else map(str, range(whole.shape[1]))
    return read_targets(dict(zip(names, whole.T, strict=True)), wanted, place, prefers_classes=True)


def with_names(
    labels: np.ndarray, info: TargetInfo, array: StoredArray
) -> tuple[np.ndarray, TargetInfo] | None:
    """Put the file's own names in the place of numbered outputs. None if they do not fit."""
    names = [str(name) for name in array.read_all().astype(str).ravel()]
    if info.kind != "classes":
        return (labels, info.model_copy(update={"names": names})) if len(names) == len(info.names) else None
    if not all(name.isdecimal() and int(name) < len(names) for name in info.names):
        return None
    return np.array(list(map(int, info.names)))[labels], info.model_copy(update={"names": names})


def as_table(array: StoredArray) -> np.ndarray:
    labels = array.read_all()
    if labels.ndim not in (1, 2) or labels.dtype.kind not in "biufSU":
        raise array.error(
            f"is {labels.dtype} of shape {labels.shape}. Give a name, a number or a row of numbers per sample"
        )
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, errors="replace")
    return labels.reshape(len(labels), -1)
