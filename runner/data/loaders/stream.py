"""Reading an IterableDataset so that it gives the same samples each time, in any process."""

import copy
import pickle
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from runner.data.loaders.samples import keeping_generators, seed_generators
from runner.devices.torch_private import tree_map

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


def fresh_copy(dataset: Any) -> Any:
    """Reading the copy leaves the original's counters and generators as they are. The data is shared."""
    made = copy.copy(dataset)
    for name, value in vars(dataset).items():
        if isinstance(value, _GENERATORS):
            setattr(made, name, copy.deepcopy(value))
    return made


def kept(sample: Any) -> Any:
    """A copy that outlives a buffer which the stream fills again, and holds no larger tensor alive."""
    return tree_map(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else copy.copy(leaf), sample)


@dataclass(frozen=True)
class Pass:
    """One reading of a stream from its start, with global generators of its own."""

    dataset: Any
    seed: tuple[int, ...]
    chunk: int = 1

    def chunks(self) -> Iterator[list[Any]]:
        with keeping_generators():
            seed_generators(int(np.random.default_rng(self.seed).integers(2**32)))
            samples, states = iter(self.dataset), _states()
        while True:
            with keeping_generators():
                random.setstate(states[0])
                np.random.set_state(states[1])
                torch.set_rng_state(states[2])
                chunk, states = list(islice(samples, self.chunk)), _states()
            if not chunk:
                return
            yield chunk

    def samples(self, workers: int = 0) -> Iterator[Any]:
        """Each worker reads the stream, and they take turns."""
        if not workers:
            return (sample for chunk in self.chunks() for sample in chunk)
        # The stream may seed itself from the workers' seed, which the loader draws from this.
        generator = torch.Generator().manual_seed(int(np.random.default_rng(self.seed).integers(2**32)))
        loader = DataLoader(_Pickled(self), batch_size=None, num_workers=workers, generator=generator)
        return (sample for chunk in loader for sample in pickle.loads(chunk))


class _Pickled(IterableDataset[bytes]):
    """Sent as tensors, each sample would hold a file open."""

    def __init__(self, reading: Pass) -> None:
        self._reading = reading

    def __iter__(self) -> Iterator[bytes]:
        return (pickle.dumps(kept(chunk)) for chunk in self._reading.chunks())


def _states() -> tuple[Any, Any, Tensor]:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()
