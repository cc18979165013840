"""Calling a dataset's factory, once or for each part, with the same random state every time."""

import random
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from runner.data.loaders.samples import seed_generators
from runner.spec import factories
from runner.spec.components import DatasetSpec


def call_factory(dataset: DatasetSpec, factory: partial[Any], offered: Mapping[str, Any]) -> Any:
    """A factory that takes `train` or `split` is called for each part, unless the settings give a value.

    If it splits at random, it must make the same split both times, and for every `seed`.
    """
    rewinds = list(_own_generator_rewinds(factory))

    def call(**part: object) -> Any:
        torch.manual_seed(dataset.split_seed or 0)  # This one covers the GPU's generator.
        seed_generators(dataset.split_seed or 0)
        for rewind in rewinds:
            rewind()
        return factories.call(dataset, factory, **offered, **part)

    for key, values in (("train", (True, False)), ("split", ("train", dataset.val_split or "val"))):
        if factories.takes(factory, key) and key not in factory.keywords:
            return tuple(call(**{key: value}) for value in values)
    return call()


def _own_generator_rewinds(factory: partial[Any]) -> Iterator[Callable[[], object]]:
    """For each generator in the factory's module or arguments, a function that restores its present state."""
    function = factory.func
    module = sys.modules.get(getattr(function, "__module__", ""))
    defaults = getattr(function.__init__ if isinstance(function, type) else function, "__defaults__", None)  # type: ignore[misc]
    for value in (*(vars(module).values() if module else ()), *factory.keywords.values(), *(defaults or ())):
        if isinstance(value, torch.Generator | np.random.RandomState):
            yield partial(value.set_state, value.get_state())  # type: ignore[arg-type]
        elif isinstance(value, np.random.Generator):
            yield partial(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif type(value) is random.Random:
            yield partial(value.setstate, value.getstate())
