"""Batches that are any nest of tensors, which the task's `collate` makes from a Dataset's samples."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.data.loaders.dataset_loader import SeededBatches, SeededLoader
from runner.data.loaders.loaders import LoaderOptions
from runner.data.loaders.sampler import INDEX, Sampler
from runner.data.loaders.samples import seed_generators
from runner.devices.base import Batch
from runner.devices.torch_private import tree_leaves, tree_map
from runner.errors import warn

Collate = Callable[[list[Any]], Any]


class _CollatedBatches(SeededBatches):
    def __init__(self, dataset: Any, collate: Collate) -> None:
        self._dataset, self._collate = dataset, collate

    def read(self, rows: np.ndarray) -> Batch:
        samples = []
        for row in rows.tolist():
            seed_generators(row[-1])
            samples.append(self._dataset[row[INDEX]])
        return torch.from_numpy(rows.copy()), self._collate(samples)


class CollatingLoader(SeededLoader):
    """A batch is the sampler's rows, and then what `collate` made of them."""

    has_fixed_shapes = False

    def __init__(self, dataset: Any, sampler: Sampler, collate: Collate, options: LoaderOptions) -> None:
        self._batches = _CollatedBatches(dataset, collate)
        self._has_warned = False
        super().__init__(self._batches, sampler, options)

    def head(self, batch: Batch, samples: int) -> Batch:
        # Only `collate` knows which dimension of which tensor counts the samples.
        return self._checked(self._batches[batch[0][:samples].cpu().numpy()])

    def prepare(self, batch: Batch, layout: torch.memory_format) -> Any:
        return batch[1]

    def _checked(self, batch: Batch | Exception) -> Batch:
        """NumPy's and Python's floats arrive as float64, which only a float64 model can take."""
        rows, nest = super()._checked(batch)
        if self.float_type == torch.float64 or not any(map(_is_float64, tree_leaves(nest))):
            return rows, nest
        if not self._has_warned:
            self._has_warned = True
            warn("The dataset's float64 values are rounded to float32. Convert them in the Dataset.")
        return rows, tree_map(lambda leaf: leaf.float() if _is_float64(leaf) else leaf, nest)


def _is_float64(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.dtype == torch.float64
