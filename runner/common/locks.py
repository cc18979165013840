"""Telling live work from abandoned work. The system releases a lock however its process dies."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class HeldError(Exception):
    """Another process is at work there."""


@contextmanager
def holding(path: Path, wait_seconds: float = 2) -> Iterator[None]:
    """Lock a marker file. It is removed when the block ends well, so one left behind means a mishap."""
    deadline = time.monotonic() + wait_seconds
    while (descriptor := _take(path)) is None:
        if time.monotonic() >= deadline:
            raise HeldError(path)
        time.sleep(0.02)
    try:
        yield
        path.unlink(missing_ok=True)
    finally:
        os.close(descriptor)


def is_held(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except OSError:  # also where the file system has no locks: better to leave it alone
        return True
    return False


def _take(path: Path) -> int | None:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    with suppress(BlockingIOError, FileNotFoundError):
        _lock(descriptor)
        # Its last holder may have removed the file between the opening and the locking.
        if os.path.samestat(os.fstat(descriptor), path.stat()):
            return descriptor
    os.close(descriptor)
    return None


def _lock(descriptor: int) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        pass  # Some cluster file systems have no locks.
