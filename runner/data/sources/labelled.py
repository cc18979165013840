"""Labelled samples, and which of them are for training, validation and the test."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from runner.common.text import some_of
from runner.data.sources.cache import Samples
from runner.errors import RequestError, warn
from runner.spec.components import DatasetSpec

MAX_CLASSES = 25_000
_VAL_SHARE = 0.2
# What people call the parts of a dataset.
PARTS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}

# Row numbers, by part.
Parts = dict[str, np.ndarray]


@dataclass(frozen=True)
class Labelled:
    samples: Samples
    labels: np.ndarray
    classes: list[str]
    parts: Parts


def number_classes(names: Sequence[str], by_value: bool) -> tuple[np.ndarray, list[str]]:
    """Each name's class, and the classes: in alphabetical order, or `by_value` if all are whole numbers."""
    composed = {name: unicodedata.normalize("NFC", name) for name in set(names)}  # Macs decompose accents.
    classes = sorted(set(composed.values()))
    check_class_count(len(classes), classes)
    if by_value and all(name.removeprefix("-").isdecimal() and len(name) < 100 for name in classes):
        classes.sort(key=int)
    alike = defaultdict(list)
    for name in classes:
        alike[_loosely(name)].append(f"'{name}'")
    if twins := [" and ".join(group) for group in alike.values() if len(group) > 1]:
        warn(f"These labels count as different classes: {some_of(twins)}. If they are one, spell them alike.")
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([numbers[composed[name]] for name in names], dtype=np.int64), classes


def check_class_count(count: int, names: Sequence[str] = ()) -> None:
    if count > MAX_CLASSES:
        raise RequestError(f"There are {count:,} classes; the limit is {MAX_CLASSES:,}. Check the labels.")
    if count < 2:
        found = f"only the class '{names[0]}'" if names else "fewer than two classes"
        raise RequestError(f"The data has {found}. Check dataset.path and the labels: it needs two or more.")


def divide(parts: Parts, labels: np.ndarray, classes: Sequence[str], dataset: DatasetSpec) -> Parts:
    """The rows that a trial trains on, validates on and, if any, is scored on at the end."""
    random = np.random.RandomState((dataset.split_seed or 0) % 2**32)  # whose stream never changes
    train, others = parts.get("train"), [parts[name] for name in ("val", "test") if name in parts]
    if train is None:
        raise RequestError("No sample is marked for training. Name that part `train`.")
    if len(others) == 2 and dataset.holdout:
        raise RequestError("The data has a validation and a test set already. Leave out dataset.holdout.")
    if not others:
        share = _VAL_SHARE if dataset.val_share is None else dataset.val_share
        train, *others = _set_aside(train, labels, share, random)
    if dataset.holdout:
        train, held_out = _set_aside(train, labels, dataset.holdout, random)
        others.insert(0, held_out)
    if unseen := np.setdiff1d(labels[np.concatenate(others)], labels[train]).tolist():
        names = [f"'{classes[label]}'" for label in unseen]
        warn(f"No training sample is of the class {some_of(names)}, so the model cannot learn it.")
    kept = [_at_most(dataset.limit, train, labels, random)]
    kept += [_at_most(dataset.val_limit, rows, labels, random) for rows in others]
    return dict(zip(("train", "val", "test"), kept, strict=False))


def _set_aside(
    rows: np.ndarray, labels: np.ndarray, share: float, random: np.random.RandomState
) -> tuple[np.ndarray, np.ndarray]:
    """`share` of each class, but at least one sample and never the last."""
    rank, count = _ranks(labels[rows], random)
    aside = rank < np.minimum(np.maximum(np.floor(count * share + 0.5), share > 0), count - 1)
    if not aside.any():
        raise RequestError(
            "Nothing is left to validate on. dataset.val_share must be above 0, and some class must have "
            "two samples or more: check the labels."
        )
    return rows[~aside], rows[aside]


def _at_most(
    limit: int | None, rows: np.ndarray, labels: np.ndarray, random: np.random.RandomState
) -> np.ndarray:
    """In the classes' proportions: files come sorted by class, so the first rows would not do."""
    rank, count = _ranks(labels[rows], random)
    return rows[np.sort(np.argsort(rank / count, kind="stable")[:limit])]


def _ranks(labels: np.ndarray, random: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
    """For each sample, its place in a shuffle of its class, and the size of that class."""
    order = np.lexsort((random.permutation(len(labels)), labels))
    counts = np.bincount(labels)
    rank = np.empty_like(labels)
    rank[order] = np.arange(len(labels)) - (np.cumsum(counts) - counts)[labels[order]]
    return rank, counts[labels]


def _loosely(name: str) -> object:
    try:
        return float(name) if name[:1].isdigit() else " ".join(name.casefold().split())
    except ValueError:
        return name.casefold()
