"""Running the trial's own step a few more times."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from runner.training.data.feeds import Feed
from runner.training.devices.base import Group
from runner.training.step import Step

Clock = Callable[[], float]


def full_groups(feed: Feed) -> Iterator[Group]:
    """The batches of one step after another, without end. An epoch's short last step is left out."""
    order = feed.order
    sizes = order.sizes(0)
    for epoch in itertools.count():
        batches = feed.batches(epoch)
        for _ in range(order.used // sum(sizes)):
            yield list(itertools.islice(batches, len(sizes)))


@contextmanager
def around_phases(step: Step, wrapper: Callable[[str], AbstractContextManager[object]]) -> Iterator[None]:
    before, step.phase = step.phase, wrapper
    try:
        yield
    finally:
        step.phase = before
