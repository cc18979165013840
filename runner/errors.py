"""Failures that are explained in a sentence rather than a traceback."""

import errno
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# This signal asks a trial to save its state and end with StoppedError.
STOP_SIGNAL = signal.SIGUSR1


class RequestError(Exception):
    """The request is wrong. The message names the cause and the fix."""


class UnsupportedError(Exception):
    """The request is valid, but this machine or device cannot do it."""


class JobError(Exception):
    """The request was sound, but the work or its check failed."""


class TrialError(RuntimeError):
    """A failure whose status in the result is already known."""

    def __init__(self, status: Any, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class SetUpMemoryError(MemoryError):
    """`memory_limit` was exceeded before training began."""


class DivergedError(Exception):
    """The loss diverged."""


class StoppedError(Exception):
    """The trial was asked to stop, and has saved its state."""


class StorageError(OSError):
    """One of our own files cannot be written."""

    def __str__(self) -> str:
        is_full = self.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = "Free some space" if is_full else "Make the folder writable, or copy it to one that is"
        return f"Cannot write {self.filename}: {self.strerror}. {fix}."


class TrialWarning(UserWarning):
    """A sentence for the `warnings` of the trial's result."""


def warn(sentence: str) -> None:
    warnings.warn(sentence, TrialWarning, stacklevel=2)


@contextmanager
def keeping_warnings() -> Iterator[list[str]]:
    """Yields a list that holds, once the block has ended, the sentences that `warn` was given in it."""
    sentences: list[str] = []
    with warnings.catch_warnings(record=True, action="always", category=TrialWarning) as caught:
        yield sentences
    sentences += [str(each.message) for each in caught or () if each.category is TrialWarning]
