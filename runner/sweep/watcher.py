"""Following a sweep's files as they grow.

The terminal and MLflow learn about trials only from these files, so they work the same with every launcher.
"""

import threading
from collections.abc import Callable, Iterable
from functools import cache
from queue import SimpleQueue
from types import TracebackType
from typing import Protocol, Self

from runner.errors import RequestError
from runner.records.outputs import SweepFolder, TrialFolder
from runner.records.result import Event, Result


class Observer(Protocol):
    def started(self, trial: TrialFolder) -> None: ...

    def progressed(self, trial: TrialFolder, events: list[Event]) -> None: ...

    def finished(self, trial: TrialFolder, result: Result) -> None: ...


class Watcher:
    """Polls the files in a thread, and once more on exit, and tells an observer what is new.

    `first` is called in that thread before the first poll, so it may wait without delaying a trial.
    `patience_seconds` is the longest that `settle` waits.
    """

    def __init__(
        self,
        folder: SweepFolder,
        observer: Observer,
        every_seconds: float = 1,
        ignored: Iterable[int] = (),
        first: Callable[[], None] = lambda: None,
        patience_seconds: float = 1,
    ) -> None:
        self.unreadable: dict[int, str] = {}
        self._folder, self._observer, self._every_seconds = folder, observer, every_seconds
        self._ignored, self._first = set(ignored), first
        self._trial = cache(folder.trial)
        self._offsets: dict[int, int] = {}
        self._finished: set[int] = set()
        self._wake = threading.Event()
        self._patience_seconds = patience_seconds
        self._waiting = SimpleQueue[threading.Event]()
        self._stopping = False
        self._thread = threading.Thread(target=self._poll, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._stopping = True
        self.wake()
        self._thread.join()
        self.catch_up()

    def follow(self, *numbers: int) -> None:
        """Stop ignoring these trials."""
        self._ignored.difference_update(numbers)

    def wake(self) -> None:
        self._wake.set()

    def settle(self) -> None:
        """Wait until the observer knows of everything so far, unless it has not begun on the last call."""
        is_stuck = not self._waiting.empty()
        self._waiting.put(polled := threading.Event())
        self.wake()
        polled.wait(0 if is_stuck else self._patience_seconds)

    def _poll(self) -> None:
        self._first()
        while not self._stopping:
            self._wake.wait(self._every_seconds)
            self._wake.clear()
            waiting = [self._waiting.get() for _ in range(self._waiting.qsize())]
            self.catch_up()
            for polled in waiting:
                polled.set()

    def catch_up(self) -> None:
        for number in self._folder.numbers():
            if number not in self._finished and number not in self._ignored:
                try:
                    self._catch_up_on(self._trial(number))
                except RequestError as error:
                    self.unreadable[number] = str(error)

    def _catch_up_on(self, trial: TrialFolder) -> None:
        # The result is read first, because the events are complete once it exists.
        result = trial.read_result()
        if not (result or trial.has_started):
            return
        if trial.number not in self._offsets:
            self._offsets[trial.number] = 0
            self._observer.started(trial)
        events, self._offsets[trial.number] = trial.read_events(self._offsets[trial.number])
        if events:
            self._observer.progressed(trial, events)
        if result:
            self._finished.add(trial.number)
            self._observer.finished(trial, result)
