"""Training batches from an IterableDataset."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import torch

from runner.data.loaders.collating_loader import NestLoader
from runner.data.loaders.collation import Collate
from runner.data.loaders.sampler import Sampler
from runner.data.loaders.samples import keeping_generators, seed_generators
from runner.data.loaders.stream import Pass, fresh_copy, kept
from runner.devices.base import Batch
from runner.errors import RequestError, warn


@dataclass(frozen=True)
class Stream:
    dataset: Any
    # Its first samples, which stand in for it wherever the data is inspected.
    head: list[Any]
    seed: int
    limit: int | None
    # The samples of a pass, if it has a length. Or else one epoch is the whole training.
    length: int | None
    # The positions of the samples that validate. Every pass must then be the same.
    held_out: frozenset[int]
    # Whether a pass depends on those before it, through a counter or a generator of its own.
    keeps_state: bool
    # Whether each worker reads a part of its own.
    shards_itself: bool


class StreamLoader(NestLoader):
    """Every process reads the whole stream and keeps its own batches, so together they do what one would."""

    def __init__(self, stream: Stream, sampler: Sampler, collate: Collate, workers: int) -> None:
        self.sampler, self._stream, self._collate = sampler, stream, collate
        if workers > 1 and not stream.shards_itself:
            warn(
                f"Loaded with 1 worker instead of {workers}, which would each give the same samples. "
                "For more, return a validation set too, and split the stream by get_worker_info()."
            )
            workers = 1
        self.workers, self.prefetched = workers, 2 * workers
        self.length, self.is_endless = stream.length, stream.length is None
        # The copy that is being read, and the epochs that it has been through.
        self._dataset, self._epochs_read = None, 0

    def batches(self, epoch: int) -> Iterator[Batch]:
        sampler = self.sampler
        samples = self._endless() if self.length is None else self._epoch(epoch)
        for number, start in enumerate(range(0, sampler.used, sampler.batch)):
            size = min(sampler.batch, sampler.used - start)
            taken = list(islice(samples, size))
            if start + size == sampler.used and self.length is not None:
                for _ in samples:  # The stream may do something as it ends, such as count its passes.
                    pass
            if number % sampler.processes == sampler.rank:
                yield self._batch(taken, seed=hash((sampler.seed, epoch if self.length else 0, number)))
        if len(sampler.sizes(sampler.steps - 1)) <= sampler.rank:
            yield self.head((), 2)  # A process without a batch in the last step needs a dummy one.

    def head(self, batch: Batch, samples: int) -> Batch:
        return self._batch(kept(self._stream.head[: min(samples, self.sampler.batch)]), seed=0)

    def _batch(self, samples: list[Any], seed: int) -> Batch:
        with keeping_generators():
            seed_generators(seed % 2**32)
            return torch.arange(len(samples)), self._narrowed(self._collate(samples))

    def _endless(self) -> Iterator[Any]:
        dataset = fresh_copy(self._stream.dataset)
        for number in count():
            is_empty = True
            for sample in self._pass(dataset, number):
                is_empty = False
                yield sample
            if is_empty:
                raise RequestError(
                    "The training stream has ended, and gives nothing when it is started again. "
                    "Have its __iter__ begin afresh, or lower steps."
                )

    def _epoch(self, epoch: int) -> Iterator[Any]:
        if epoch == 0 or epoch != self._epochs_read:
            self._dataset, self._epochs_read = fresh_copy(self._stream.dataset), 0
            for earlier in range(epoch if self._stream.keeps_state else 0):
                for _ in self._pass(self._dataset, earlier):
                    pass
        assert self.length is not None
        samples, found = self._pass(self._dataset, epoch), 0
        for sample in islice(samples, self.length):
            found += 1
            yield sample
        if found < self.length or any(True for _ in samples):
            gave = "more" if found == self.length else f"{found:,}"
            raise RequestError(
                f"By its length, the training stream has {self.length:,} samples to train on, but it gave "
                f"{gave}. Correct its __len__, or remove that and set steps."
            )
        self._epochs_read = epoch + 1

    def _pass(self, dataset: Any, number: int) -> Iterator[Any]:
        stream = self._stream
        if stream.held_out:
            dataset, number = fresh_copy(stream.dataset), 0
        elif hasattr(dataset, "set_epoch"):
            dataset.set_epoch(number)
        samples = Pass(dataset, (stream.seed, 0, number), self.sampler.batch).samples(self.workers)
        if stream.held_out:
            samples = (sample for place, sample in enumerate(samples) if place not in stream.held_out)
        return islice(samples, stream.limit)
