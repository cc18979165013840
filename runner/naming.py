"""Naming things in a message, however many there are."""

from collections.abc import Sequence


def some_of(things: Sequence[object], most: int = 5, between: str = ", ") -> str:
    more = f" and {len(things) - most:,} more" if len(things) > most else ""
    return between.join(map(str, things[:most])) + more
