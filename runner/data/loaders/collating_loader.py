"""Batches that are any nest of tensors, which a collate function makes from a Dataset's samples."""

from abc import ABC
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.data.loaders.collation import Collate
from runner.data.loaders.dataset_loader import SeededBatches, SeededLoader
from runner.data.loaders.loaders import Loader, LoaderOptions
from runner.data.loaders.sampler import INDEX, Sampler
from runner.data.loaders.samples import seed_generators
from runner.devices.base import Batch
from runner.devices.torch_private import tree_leaves, tree_map
from runner.errors import warn

__all__ = ["Collate", "CollatingLoader", "NestLoader"]


class NestLoader(Loader, ABC):
    """A batch is a tensor with a row for each sample, and then what the collate function made."""

    has_fixed_shapes = False
    _has_warned = False

    def prepare(self, batch: Batch, layout: torch.memory_format) -> Any:
        return batch[1]

    def _narrowed(self, nest: Any) -> Any:
        """NumPy's and Python's floats arrive as float64, which only a float64 model can take."""
        if self.float_type == torch.float64 or not any(map(_is_float64, tree_leaves(nest))):
            return nest
        if not self._has_warned:
            self._has_warned = True
            warn("The dataset's float64 values are rounded to float32. Convert them in the Dataset.")
        return tree_map(lambda leaf: leaf.float() if _is_float64(leaf) else leaf, nest)


class _CollatedBatches(SeededBatches):
    def __init__(self, dataset: Any, collate: Collate) -> None:
        self._dataset, self._collate = dataset, collate

    def read(self, rows: np.ndarray) -> Batch:
        samples = []
        for row in rows.tolist():
            seed_generators(row[-1])
            samples.append(self._dataset[row[INDEX]])
        return torch.from_numpy(rows.copy()), _Untouched(self._collate(samples))


class _Untouched:
    """A DataLoader would turn the tuples in a batch into lists, which mean something else here."""

    def __init__(self, nest: Any) -> None:
        self.nest = nest

    def pin_memory(self) -> "_Untouched":
        return _Untouched(tree_map(lambda x: x.pin_memory() if isinstance(x, Tensor) else x, self.nest))


class CollatingLoader(NestLoader, SeededLoader):
    def __init__(self, dataset: Any, sampler: Sampler, collate: Collate, options: LoaderOptions) -> None:
        self._batches = _CollatedBatches(dataset, collate)
        super().__init__(self._batches, sampler, options)

    def head(self, batch: Batch, samples: int) -> Batch:
        # Only `collate` knows which dimension of which tensor counts the samples.
        return self._checked(self._batches[batch[0][:samples].cpu().numpy()])

    def _checked(self, batch: Batch | Exception) -> Batch:
        rows, made = super()._checked(batch)
        return rows, self._narrowed(made.nest)


def _is_float64(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.dtype == torch.float64
