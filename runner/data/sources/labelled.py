"""Numbering the classes of labelled samples, and splitting them into training, validation and test sets."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

import numpy as np

from runner.common.text import some_of
from runner.data.sources.cache import Samples
from runner.data.sources.overlap import PART_NAMES
from runner.errors import RequestError, warn
from runner.records.targets import TargetInfo
from runner.spec.components import DatasetSpec

MAX_CLASSES = 25_000
_DEFAULT_VAL_SHARE = 0.2
# The names that people give to the parts of a dataset.
PARTS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_PLACEHOLDERS = {"?", "-100", "n/a", "nan", "null", "unlabeled", "unlabelled"}
# With fewer samples than this, a part may well have a single class by chance.
_MIN_SUSPECT_SAMPLES = 10
_MAX_STRAY_LABELS = 3
_PROBES = 16

# Row numbers, by part.
Parts = dict[str, np.ndarray]


@dataclass(frozen=True)
class Labelled:
    samples: Samples
    # As `read_targets` gives them.
    labels: np.ndarray
    target_info: TargetInfo
    parts: Parts
    # How to refer to each sample, where there is a better way than its number.
    names: Sequence[str] = ()
    splitter: "Splitter | None" = None

    @property
    def classes(self) -> list[str]:
        return self.target_info.classes


class Splitter(Protocol):
    """Both methods return the rows to train on, and those that are kept out of training."""

    def set_aside(
        self, rows: np.ndarray, share: float, random: np.random.RandomState
    ) -> tuple[np.ndarray, np.ndarray]: ...

    def fold(
        self, rows: np.ndarray, dataset: DatasetSpec, random: np.random.RandomState
    ) -> tuple[np.ndarray, np.ndarray]: ...


def probes(count: int) -> list[int]:
    """A few rows from all over a dataset."""
    return sorted({int(row) for row in np.linspace(0, count - 1, _PROBES)})


def number_classes(names: Sequence[str], by_value: bool) -> tuple[np.ndarray, list[str]]:
    """Each label's class number, and the class names: alphabetical, or `by_value` if all are integers."""
    composed = {name: unicodedata.normalize("NFC", name) for name in set(names)}  # Macs decompose accents.
    classes = sorted(set(composed.values()))
    check_class_count(len(classes), classes)
    if by_value and all(name.removeprefix("-").isdecimal() and len(name) < 100 for name in classes):
        classes.sort(key=int)
    alike = defaultdict(list)
    for name in classes:
        alike[_loose_spelling(name)].append(f"'{name}'")
    if twins := [" and ".join(group) for group in alike.values() if len(group) > 1]:
        warn(f"These labels count as different classes: {some_of(twins)}. If they are one, spell them alike.")
    if strays := _stray_labels(Counter(map(composed.__getitem__, names))):
        warn(f"These labels are unlike the others, and may be mistakes: {some_of(strays)}. Each is a class.")
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([numbers[composed[name]] for name in names], dtype=np.int64), classes


def check_class_count(count: int, names: Sequence[str] = ()) -> None:
    if count > MAX_CLASSES:
        raise RequestError(f"There are {count:,} classes; the limit is {MAX_CLASSES:,}. Check the labels.")
    if count < 2:
        found = f"only the class '{names[0]}'" if names else "fewer than two classes"
        raise RequestError(f"The data has {found}. Check dataset.path and the labels: it needs two or more.")


def split_rows(
    parts: Parts, labels: np.ndarray, classes: Sequence[str], dataset: DatasetSpec, by: Splitter | None = None
) -> Parts:
    """The rows that a trial trains on, validates on and, if there is a test set, is scored on at the end.

    Unless `by` decides, the split is random, and each part has the classes in the same proportions.
    """
    if not classes:
        labels, classes = np.zeros(len(labels), np.int64), [""]
    by = by or _ByClass(labels)
    # Unlike default_rng, RandomState gives the same numbers in every version of NumPy.
    random = np.random.RandomState((dataset.split_seed or 0) % 2**32)
    if "train" not in parts:
        raise RequestError("No sample is marked for training. Name that part `train`.")
    _check_training_labels(parts["train"], labels, classes)
    if cause := _placeholders("val", parts, labels, classes):
        raise RequestError(
            f"{cause} Give them their classes (a folder for each, or a table for dataset=csv), "
            "or take the validation set away to have one split off the training set."
        )
    train, others = parts["train"], [parts[name] for name in ("val", "test") if name in parts]
    if len(others) == 2 and dataset.holdout:
        raise RequestError("The data has a validation and a test set already. Leave out dataset.holdout.")
    if not others and (dataset.fold is None or dataset.holdout):
        share = _DEFAULT_VAL_SHARE if dataset.val_share is None else dataset.val_share
        train, *others = by.set_aside(train, share, random)
    if dataset.fold is not None:
        pooled = np.concatenate([train, others.pop(0)]) if len(others) == 2 else train
        train, held_out = by.fold(pooled, dataset, random)
        others.insert(0, held_out)
    elif dataset.holdout:
        train, held_out = by.set_aside(train, dataset.holdout, random)
        others.insert(0, held_out)
    if unseen := np.setdiff1d(labels[np.concatenate(others)], labels[train]).tolist():
        names = [f"'{classes[label]}'" for label in unseen]
        warn(f"No training sample is of the class {some_of(names)}, so the model cannot learn it.")
    kept = [train, *others]
    if dataset.limit or dataset.val_limit:
        limits = [dataset.limit, *[dataset.val_limit] * len(others)]
        kept = [
            _stratified_limit(limit, rows, labels, random) for limit, rows in zip(limits, kept, strict=True)
        ]
    return dict(zip(("train", "val", "test"), kept, strict=False))


def split_fold(labels: np.ndarray, dataset: DatasetSpec) -> tuple[np.ndarray, np.ndarray]:
    """The training and validation rows of `dataset.fold`. They are scikit-learn's, for users to repeat."""
    from sklearn.model_selection import KFold, StratifiedKFold  # Imported here because it takes a second.

    assert dataset.fold is not None
    kind = StratifiedKFold if labels.any() else KFold
    folds = kind(dataset.folds, shuffle=True, random_state=(dataset.split_seed or 0) % 2**32)
    try:
        return next(islice(folds.split(labels, labels), dataset.fold, None))  # type: ignore[no-any-return]
    except ValueError:
        raise RequestError(f"There are too few samples for {dataset.folds} folds. Lower folds.") from None


def has_unlabelled_test_set(parts: Parts, labels: np.ndarray, classes: Sequence[str]) -> bool:
    """If so, this warns that the test set is left out, which the caller then does."""
    if cause := _placeholders("test", parts, labels, classes) if classes else None:
        warn(f"{cause} The test set is left out.")
    return cause is not None


def _check_training_labels(rows: np.ndarray, labels: np.ndarray, classes: Sequence[str]) -> None:
    counts = {classes[label]: count for label, count in enumerate(np.bincount(labels[rows])) if count}
    for name, count in counts.items():
        # Beside 1 alone, -1 is the usual name of a negative class.
        if name.casefold() in _PLACEHOLDERS or (name == "-1" and "0" in counts):
            warn(
                f"{count:,} training samples have the label '{name}', which is learned as a class. "
                "If it stands for a missing label, remove them."
            )


def _placeholders(part: str, parts: Parts, labels: np.ndarray, classes: Sequence[str]) -> str | None:
    """Says so if no sample of this part is of a trained class. Competitions publish such placeholders."""
    if part not in parts or "train" not in parts:
        return None
    trained, present = np.unique(labels[parts["train"]]), np.unique(labels[parts[part]])
    names = some_of([f"'{classes[label]}'" for label in present])
    if not np.isin(present, trained).any():
        return (
            f"No {PART_NAMES[part]} sample is of a class that is trained: they are labelled {names}, "
            "which looks like a placeholder, or a folder that is not a class."
        )
    if len(present) == 1 < len(trained) and len(parts[part]) >= _MIN_SUSPECT_SAMPLES:
        warn(
            f"All {len(parts[part]):,} {PART_NAMES[part]} samples have the label {names}. "
            "If it is a placeholder, their scores mean nothing."
        )
    return None


@dataclass(frozen=True)
class _ByClass:
    labels: np.ndarray

    def set_aside(
        self, rows: np.ndarray, share: float, random: np.random.RandomState
    ) -> tuple[np.ndarray, np.ndarray]:
        """`share` of each class: at least one sample, but never its last."""
        rank, count = _shuffled_ranks(self.labels[rows], random)
        aside = rank < np.minimum(np.maximum(np.floor(count * share + 0.5), share > 0), count - 1)
        if not aside.any():
            raise RequestError(
                "Nothing is left to validate on. dataset.val_share must be above 0, and some class must have "
                "two samples or more: check the labels."
            )
        return rows[~aside], rows[aside]

    def fold(
        self, rows: np.ndarray, dataset: DatasetSpec, random: np.random.RandomState
    ) -> tuple[np.ndarray, np.ndarray]:
        train, val = split_fold(self.labels[rows], dataset)
        return rows[train], rows[val]


def _stratified_limit(
    limit: int | None, rows: np.ndarray, labels: np.ndarray, random: np.random.RandomState
) -> np.ndarray:
    """Keep the classes' proportions. The first rows would not do, since files come sorted by class."""
    rank, count = _shuffled_ranks(labels[rows], random)
    return rows[np.sort(np.argsort(rank / count, kind="stable")[:limit])]


def _shuffled_ranks(labels: np.ndarray, random: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's position in a shuffle of its class, and the size of that class."""
    order = np.lexsort((random.permutation(len(labels)), labels))
    counts = np.bincount(labels)
    rank = np.empty_like(labels)
    rank[order] = np.arange(len(labels)) - (np.cumsum(counts) - counts)[labels[order]]
    return rank, counts[labels]


def _stray_labels(counts: Counter[str]) -> list[str]:
    """A few words among numbers, or a few labels used only once among common ones: typos, usually."""
    words = [name for name in counts if not isinstance(_loose_spelling(name.removeprefix("-")), float)]
    single = [name for name, count in counts.items() if count == 1]
    if 0 < len(words) <= _MAX_STRAY_LABELS and 2 * len(words) < len(counts):
        return list(map(repr, words))
    if len(single) <= _MAX_STRAY_LABELS and counts.total() >= _MIN_SUSPECT_SAMPLES * len(counts):
        return list(map(repr, single))
    return []


def _loose_spelling(name: str) -> object:
    try:
        return float(name) if name[:1].isdigit() else " ".join(name.casefold().split())
    except ValueError:
        return name.casefold()
