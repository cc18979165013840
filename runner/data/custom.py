"""From what the user's factory returns to labelled parts for training, validation and the test."""

from collections.abc import Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from runner.data.loaders.samples import pair
from runner.data.sources.labelled import PARTS, check_class_count, divide, number_classes
from runner.errors import RequestError
from runner.spec import factories
from runner.spec.components import DatasetSpec

_PROBES = 16


@dataclass(frozen=True)
class CustomSplit:
    """Some rows of a Dataset."""

    dataset: Any
    rows: np.ndarray
    labels: Tensor
    # The class of each of the dataset's labels, unless they are the classes already.
    numbers: dict[int | str, int]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        row = int(self.rows[index])
        inputs, label = pair(self.dataset[row], row)
        return inputs, self.numbers.get(label, -1) if self.numbers or isinstance(label, str) else label


def call_factory(dataset: DatasetSpec, factory: partial[Any], offered: Mapping[str, Any]) -> Any:
    """Twice, if it takes `train` or `split` and the settings leave that open."""
    for key, values in (("train", (True, False)), ("split", ("train", dataset.val_split or "val"))):
        if factories.takes(factory, key) and key not in factory.keywords:
            return tuple(factories.call(dataset, factory, **offered, **{key: value}) for value in values)
    return factories.call(dataset, factory, **offered)


def probes(count: int) -> list[int]:
    """A few rows from all over a dataset."""
    return sorted({int(row) for row in np.linspace(0, count - 1, _PROBES)})


def split_datasets(made: Any, spec: DatasetSpec) -> tuple[dict[str, CustomSplit], list[str]]:
    datasets = _by_part(made, spec)
    own = {part: _labels(dataset) for part, dataset in datasets.items()}
    found = [label for part in own.values() for label in part]
    names = {part: _class_names(dataset) for part, dataset in datasets.items()}
    numbers: dict[str, dict[int | str, int]] = {part: {} for part in datasets}
    if any(isinstance(label, str) for label in found):
        labels, classes = number_classes(list(map(str, found)), by_value=True)
        by_name = dict(zip(found, labels.tolist(), strict=True))
        numbers = dict.fromkeys(datasets, by_name)
    elif len(set(names.values())) > 1 and all(int(max(own[part])) < len(names[part]) for part in own):
        # Each ImageFolder numbers the classes that it has, so a part that lacks one would be shifted.
        classes = list(dict.fromkeys(name for part in names.values() for name in part))
        place = {name: number for number, name in enumerate(classes)}
        numbers = {part: {label: place[name] for label, name in enumerate(names[part])} for part in own}
        labels = np.array([numbers[part].get(label, -1) for part in own for label in own[part]])
    else:
        labels = np.array(found, dtype=np.int64)
        classes = _classes(names["train"], int(labels.max()), spec.num_classes)

    # All rows are numbered through, as if the datasets were one.
    ends = np.cumsum([len(dataset) for dataset in datasets.values()])
    rows = dict(zip(datasets, np.split(np.arange(len(labels)), ends), strict=False))
    splits = {}
    for part, chosen in divide(rows, labels, classes, spec).items():
        source = list(datasets)[np.searchsorted(ends, chosen[0], side="right")]
        splits[part] = CustomSplit(
            datasets[source], chosen - rows[source][0], torch.from_numpy(labels[chosen]), numbers[source]
        )
    return splits, classes


def _by_part(made: Any, spec: DatasetSpec) -> dict[str, Any]:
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
            raise RequestError(
                f"'{spec.target}' gives an IterableDataset, but shuffling needs samples by number. "
                "Give it __len__ and __getitem__ as a Dataset or, if it is small, return list(dataset)."
            )
        if isinstance(dataset, DataLoader):
            raise factories.wrong_kind(spec, dataset, "a Dataset. Return the loader's .dataset")
        is_plain = isinstance(dataset, Tensor | np.ndarray | str | dict)
        if is_plain or not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
            raise factories.wrong_kind(spec, dataset, "a Dataset with __len__ and __getitem__")
        if len(dataset) == 0:
            raise RequestError(f"The {part} dataset of '{spec.target}' is empty. Check its arguments.")
    return datasets


def _labels(dataset: Any) -> list[int | str]:
    """From the dataset's own list of them where it has one that holds; else by reading every sample."""
    listed = _listed_labels(dataset)
    read = {row: pair(dataset[row], row)[1] for row in probes(len(dataset))}
    if listed is not None and len(listed) == len(dataset) and all(listed[row] == read[row] for row in read):
        with suppress(RequestError):
            return [pair((None, label), row)[1] for row, label in enumerate(listed)]
    return [pair(dataset[row], row)[1] for row in range(len(dataset))]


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


def _class_names(dataset: Any) -> tuple[str, ...]:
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
