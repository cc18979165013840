"""Turning the Datasets that a user's factory returns into training, validation and test sets."""

from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from runner.data.dataset_hashes import hash_dataset, hash_input
from runner.data.loaders.samples import pair
from runner.data.sources.labelled import (
    PARTS,
    Parts,
    check_class_count,
    has_unlabelled_test_set,
    number_classes,
    probes,
    split_rows,
)
from runner.data.sources.overlap import PART_NAMES, warn_of_overlap
from runner.data.sources.targets import guess_kind
from runner.errors import RequestError
from runner.records.targets import TargetInfo
from runner.spec import factories
from runner.spec.components import DatasetSpec

OVERLAP_ADVICE = (
    "Make all the samples first, then split them with a seeded generator: "
    "each call of the factory starts from the same random state."
)


@dataclass(frozen=True)
class CustomSplit:
    """Some rows of a Dataset."""

    dataset: Any
    rows: np.ndarray
    labels: Tensor
    # The class number of each of the dataset's labels. It is empty if they are class numbers already.
    numbers: dict[int | str, int]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        row = int(self.rows[index])
        inputs, label = pair(self.dataset[row], row)
        return inputs, self.numbers.get(label, -1) if self.numbers or isinstance(label, str) else label


@dataclass(frozen=True)
class _Numbering:
    """The classes of several datasets, whose rows are numbered through as if they were one."""

    rows: Parts
    labels: np.ndarray
    classes: list[str]
    # For each part, `CustomSplit.numbers`.
    numbers: dict[str, dict[int | str, int]]


class Chosen(NamedTuple):
    """One part's samples: which of the factory's datasets has them, their rows there and their labels."""

    source: str
    rows: np.ndarray
    labels: np.ndarray


def split_datasets(
    made: Any, spec: DatasetSpec, may_ask: bool = False
) -> tuple[dict[str, CustomSplit], TargetInfo]:
    datasets = by_part(made, spec)
    labels, content = {}, {}
    for part, dataset in datasets.items():
        labels[part], content[part] = _read_labels(dataset)
    if may_ask and not (spec.num_classes or class_names(datasets["train"])):
        guess_kind({"target": np.array(labels["train"])}, prefers_classes=True, may_ask=True)
    whole = _number(datasets, labels, spec.num_classes)
    if has_unlabelled_test_set(whole.rows, whole.labels, whole.classes):
        del datasets["test"], labels["test"]
        whole = _number(datasets, labels, spec.num_classes)

    hashes = {part: hash_dataset(dataset, content[part]) for part, dataset in datasets.items()}
    chosen = split_pooled(datasets, whole.labels, whole.classes, spec)
    warn_of_overlap({part: hashes[each.source][each.rows] for part, each in chosen.items()}, OVERLAP_ADVICE)
    splits = {
        part: CustomSplit(datasets[source], rows, torch.from_numpy(numbers), whole.numbers[source])
        for part, (source, rows, numbers) in chosen.items()
    }
    return splits, TargetInfo(kind="classes", names=whole.classes, reason="each sample has one class")


def split_pooled(
    datasets: dict[str, Any], labels: np.ndarray, classes: list[str], spec: DatasetSpec
) -> dict[str, Chosen]:
    """`labels` are those of all the datasets, one after another."""
    if spec.fold is not None and len(datasets) == len(PART_NAMES):
        raise RequestError("folds makes its own validation sets. Return only a training and a test dataset.")
    numbered, chosen = _numbered_through(datasets), {}
    for part, rows in split_rows(numbered, labels, classes, spec).items():
        source = next(name for name, own in numbered.items() if own[0] <= rows[0] <= own[-1])
        chosen[part] = Chosen(source, rows - numbered[source][0], labels[rows])
    return chosen


def _numbered_through(datasets: dict[str, Any]) -> Parts:
    ends = np.cumsum([len(dataset) for dataset in datasets.values()])
    return dict(zip(datasets, np.split(np.arange(ends[-1]), ends), strict=False))


def _number(datasets: dict[str, Any], given: dict[str, list[int | str]], count: int | None) -> _Numbering:
    found = [label for part in given.values() for label in part]
    names = {part: class_names(dataset) for part, dataset in datasets.items()}
    numbers: dict[str, dict[int | str, int]] = {part: {} for part in datasets}
    if any(isinstance(label, str) for label in found):
        labels, classes = number_classes(list(map(str, found)), by_value=True)
        numbers = {part: dict(zip(found, labels.tolist(), strict=True)) for part in datasets}
    elif len(set(names.values())) > 1 and all(int(max(given[part])) < len(names[part]) for part in given):
        # Each ImageFolder numbers only the classes that it has, so a part that lacks one would be shifted.
        classes = list(dict.fromkeys(name for part in names.values() for name in part))
        place = {name: number for number, name in enumerate(classes)}
        numbers = {part: {label: place[name] for label, name in enumerate(names[part])} for part in given}
        labels = np.array([numbers[part].get(label, -1) for part in given for label in given[part]])
    else:
        labels = np.array(found, dtype=np.int64)
        classes = _classes(names["train"], int(labels.max()), count)
    return _Numbering(_numbered_through(datasets), labels, classes, numbers)


def by_part(made: Any, spec: DatasetSpec) -> dict[str, Any]:
    if isinstance(made, Mapping) and all(str(key).lower() in PARTS for key in made):
        datasets = {PARTS[key.lower()]: dataset for key, dataset in made.items()}
    elif isinstance(made, tuple | list) and len(made) in (2, 3):
        datasets = dict(zip(("train", "val", "test"), made, strict=False))
    else:
        datasets = {"train": made}
    if "train" not in datasets:
        raise factories.wrong_kind(spec, made, "a mapping with the key 'train'")
    for part, dataset in datasets.items():
        if isinstance(dataset, IterableDataset):
            continue
        if isinstance(dataset, Iterator):
            raise factories.wrong_kind(
                spec, dataset, "a Dataset. It can be read only once: yield from an IterableDataset's __iter__"
            )
        if isinstance(dataset, DataLoader):
            raise factories.wrong_kind(spec, dataset, "a Dataset. Return the loader's .dataset")
        is_plain = isinstance(dataset, Tensor | np.ndarray | str | dict)
        if is_plain or not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
            raise factories.wrong_kind(spec, dataset, "a Dataset with __len__ and __getitem__")
        if len(dataset) == 0:
            raise RequestError(f"The {part} dataset of '{spec.target}' is empty. Check its arguments.")
    return datasets


def _read_labels(dataset: Any) -> tuple[list[int | str], list[int] | None]:
    """Use the dataset's own list of labels if it is right. Otherwise read, and also hash, every sample."""
    listed = _listed_labels(dataset)
    read = {row: pair(dataset[row], row)[1] for row in probes(len(dataset))}
    if listed is not None and len(listed) == len(dataset) and all(listed[row] == read[row] for row in read):
        with suppress(RequestError):
            return [pair((None, label), row)[1] for row, label in enumerate(listed)], None
    labels, hashes = [], []
    for row in range(len(dataset)):
        inputs, label = pair(dataset[row], row)
        labels.append(label)
        hashes.append(hash_input(inputs))
    return labels, hashes


def _listed_labels(dataset: Any) -> list[Any] | None:
    if isinstance(dataset, Subset):
        whole = _listed_labels(dataset.dataset)
        fits = whole is not None and len(whole) == len(dataset.dataset)  # type: ignore[arg-type]
        return [whole[int(row)] for row in dataset.indices] if whole and fits else None
    if getattr(dataset, "target_transform", None):
        return None
    lists = [getattr(dataset, name, None) for name in ("targets", "labels", "_labels")]
    for listed in [dataset.tensors[-1]] if isinstance(dataset, TensorDataset) else lists:
        if isinstance(listed, list) and all(isinstance(label, int | str | np.generic) for label in listed):
            return listed
        if isinstance(listed, Tensor | np.ndarray):
            return list(listed.reshape(-1).tolist())
    return None


def class_names(dataset: Any) -> tuple[str, ...]:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    names = None if getattr(dataset, "target_transform", None) else getattr(dataset, "classes", None)
    return tuple(map(str, names)) if isinstance(names, list | tuple) else ()


def _classes(names: tuple[str, ...], highest: int, count: int | None) -> list[str]:
    if count is not None and highest >= count:
        raise RequestError(f"The dataset has the label {highest}. Raise dataset.num_classes={count}.")
    if len(names) > highest and count in (None, len(names)):
        return list(names)
    check_class_count(count or highest + 1)
    return [str(number) for number in range(count or highest + 1)]
