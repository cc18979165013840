"""A user's Datasets whose targets are numbers, or rows of zeros and ones. The values stay as they are."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from runner.data.custom import OVERLAP_ADVICE, by_part, split_pooled
from runner.data.dataset_hashes import hash_dataset
from runner.data.sources.labelled import probes
from runner.data.sources.overlap import warn_of_overlap
from runner.data.sources.targets import read_targets
from runner.errors import RequestError
from runner.records.targets import TargetInfo
from runner.spec.components import DatasetSpec
from runner.spec.task_traits import Wanted


@dataclass(frozen=True)
class NumericSplit:
    """Some rows of a Dataset. Each target is read with its input, since a transform may change both."""

    dataset: Any
    rows: np.ndarray
    labels: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Any, Tensor]:
        row = int(self.rows[index])
        sample = self.dataset[row]
        target = torch.from_numpy(_target(sample, row)).float()
        return sample[0], target if self.labels.is_floating_point() else target.argmax()


def has_them(made: Any, spec: DatasetSpec) -> bool:
    """Whether the targets are fractions or rows of numbers, which no class number is."""
    train = by_part(made, spec)["train"]
    try:
        targets = np.stack([_target(train[row], row) for row in probes(len(train))])
    except (RequestError, ValueError):
        return False
    return targets.shape[1] > 1 or bool((targets % 1).any())


def split_datasets(
    made: Any, spec: DatasetSpec, wanted: Wanted
) -> tuple[dict[str, NumericSplit], TargetInfo]:
    datasets = by_part(made, spec)
    targets = [target for dataset in datasets.values() for target in _all_targets(dataset)]
    if len(widths := sorted({len(target) for target in targets})) > 1:
        raise RequestError(
            f"The dataset's targets have from {widths[0]} to {widths[-1]} values. Give each as many: "
            "for labels, a 0 or 1 for every label."
        )
    names = ["target"] if widths == [1] else _names(datasets["train"], widths[0])
    columns = dict(zip(names, np.stack(targets).T, strict=True))
    labels, info = read_targets(columns, wanted, "The dataset's sample {}".format)
    if info.kind == "classes":  # One-hot rows, whose order the samples keep.
        labels, info = np.argmax(targets, 1), info.model_copy(update={"names": names})
    elif info.kind == "labels" and widths == [1]:
        raise RequestError("task=multilabel needs a 0 or 1 for every label. For one class, use task=auto.")
    else:
        labels = labels.astype(np.float32)

    hashes = {part: hash_dataset(dataset, None) for part, dataset in datasets.items()}
    chosen = split_pooled(datasets, labels, info.classes, spec)
    warn_of_overlap({part: hashes[each.source][each.rows] for part, each in chosen.items()}, OVERLAP_ADVICE)
    splits = {
        part: NumericSplit(datasets[each.source], each.rows, torch.from_numpy(each.labels))
        for part, each in chosen.items()
    }
    return splits, info


def _all_targets(dataset: Any) -> list[np.ndarray]:
    if type(dataset) is TensorDataset and len(dataset.tensors) == 2 and dataset.tensors[1].ndim <= 2:
        return list(dataset.tensors[1].reshape(len(dataset), -1).double().numpy(force=True))
    return [_target(dataset[row], row) for row in range(len(dataset))]


def _target(sample: Any, row: int) -> np.ndarray:
    if isinstance(sample, tuple | list) and len(sample) == 2:
        given = sample[1].double().numpy(force=True) if isinstance(sample[1], Tensor) else sample[1]
        if (target := np.asarray(given)).dtype.kind in "biuf" and target.ndim <= 1 and target.size:
            return target.astype(np.float64).reshape(-1)
    raise RequestError(
        f"The dataset's sample {row} is not a pair of an input and a number, or a row of numbers. "
        "Return such pairs, or write a task of your own."
    )


def _names(dataset: Any, count: int) -> list[str]:
    own = list(map(str, getattr(dataset, "classes", ())))
    return own if len(set(own)) == len(own) == count else list(map(str, range(count)))
