"""A signal that asks a trial to save its state and stop."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class StopRequest:
    is_made = False

    @contextmanager
    def listening(self, signals: Sequence[int]) -> Iterator[None]:
        """Outside this block there is nothing to save, and the signal simply ends the process."""
        before = [signal.signal(number, lambda *_: setattr(self, "is_made", True)) for number in signals]
        try:
            yield
        finally:
            for number, handler in zip(signals, before, strict=True):
                signal.signal(number, handler)
