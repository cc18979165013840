"""Calling a dataset's factory, once or for each part, with the same random state every time."""

import random
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

import numpy as np
import torch

from runner.data.loaders.collation import Collate
from runner.data.loaders.samples import seed_generators
from runner.errors import RequestError
from runner.records.sample_format import Key
from runner.spec import factories
from runner.spec.components import DatasetSpec

_READING_KEYS = ("target", "ignore", "collate")
_WayToCollate = Literal["stack", "pad", "list"]


@dataclass(frozen=True)
class Reading:
    """What the settings say of how a user's samples are to be read."""

    target: Key | None = None
    ignore: tuple[Key, ...] = ()
    collate: _WayToCollate | Collate | None = None


def resolve_factory(dataset: DatasetSpec) -> partial[Any]:
    return factories.resolve(dataset, without=tuple(_reading_settings(dataset)))


def reading_of(dataset: DatasetSpec) -> Reading:
    given = _reading_settings(dataset)
    target, ignore = given.get("target"), given.get("ignore")
    ignore = ignore if isinstance(ignore, list) else [] if ignore is None else [ignore]
    if not all(isinstance(key, str | int) for key in (*ignore, target or 0)):
        raise RequestError(
            "dataset.target takes one key or position, and dataset.ignore a list of them. "
            "For several targets, put them in one tensor, or write a task."
        )
    return Reading(target, tuple(ignore), _collate(given.get("collate")))


def _reading_settings(dataset: DatasetSpec) -> dict[str, Any]:
    return {} if dataset.target.startswith("runner.") else factories.runners_arguments(dataset, _READING_KEYS)


def _collate(given: Any) -> Any:
    if given is None or given in get_args(_WayToCollate):
        return given
    if isinstance(given, str) and "." not in given:
        raise RequestError(
            f"dataset.collate={given} is unknown. Use stack, pad, list, or a function, as mine.collate."
        )
    return factories.named_function("dataset.collate", given)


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
