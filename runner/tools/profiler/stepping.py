"""Helpers for running the trial's own step a few more times."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from runner.backends.torch.step import Step
from runner.data.loaders.loaders import Loader
from runner.devices.base import MicroBatches

Clock = Callable[[], float]


def endless_batches(loader: Loader) -> Iterator[MicroBatches]:
    """Yield each step's micro-batches, epoch after epoch. An epoch's short last step is left out."""
    sampler = loader.sampler
    sizes = sampler.sizes(0)
    for epoch in itertools.count():
        batches = loader.batches(epoch)
        for _ in range(sampler.used // sum(sizes)):
            yield list(itertools.islice(batches, len(sizes)))


@contextmanager
def around_phases(step: Step, wrapper: Callable[[str], AbstractContextManager[object]]) -> Iterator[None]:
    before, step.phase = step.phase, wrapper
    try:
        yield
    finally:
        step.phase = before
