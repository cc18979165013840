"""What a warm process keeps from one trial for the next, such as a dataset that it has read."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

_is_enabled = False
_last: dict[Hashable, tuple[Any, list[warnings.WarningMessage]]] = {}


def enable() -> None:
    global _is_enabled
    _is_enabled = True


def last_or_new(identify: Callable[[], Hashable], make: Callable[[], T]) -> T:
    """If the last call had the same identity, its result and its warnings again. Only read the result."""
    if not _is_enabled:
        return make()
    if (key := identify()) not in _last:
        _last.clear()  # First, so that the memory never holds two.
        with warnings.catch_warnings(record=True) as caught:
            _last[key] = make(), caught
    made: T
    made, caught = _last[key]
    for each in caught:
        warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
    return made
