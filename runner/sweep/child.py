"""The parent's end of the pipes to a child process. runner/trial/worker.py describes the messages."""

import json
import os
import select
import subprocess
import threading
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import IO, Literal

from runner.common.processes import kill_family
from runner.errors import STOP_SIGNAL, RequestError


class NoAnswerError(Exception):
    """A child crashed or hung."""


class Worker:
    """A process that runs runner/trial/worker.py: a fork server, or one that does its jobs itself."""

    def __init__(
        self,
        process: "subprocess.Popen[bytes]",
        errors: IO[bytes],
        forking: bool,
        environment: Mapping[str, str],
    ) -> None:
        assert process.stdin and process.stdout  # noqa: PT018
        self.process, self.forking, self.environment = process, forking, environment
        self._jobs, self.answers, self._errors = process.stdin, process.stdout, errors

    def preload(self, modules: Sequence[str]) -> None:
        if modules:
            self.send("I", modules)

    def send(self, letter: Literal["I", "N", "W"], message: object) -> None:
        with suppress(BrokenPipeError):
            self._jobs.write(f"{letter}{json.dumps(message)}\n".encode())

    def read_pid(self) -> int:
        if answer := self.answers.readline():
            return int(answer)
        if self.process.wait() < 0:
            raise NoAnswerError(f"The training process was killed by signal {-self.process.returncode}.")
        self._errors.seek(0)
        last = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        raise RequestError(f"The training process did not start: {last} Check the install of torch.")

    def close(self) -> None:
        self._jobs.close()
        self.process.kill()
        self.process.wait()
        self.answers.close()
        self._errors.close()


class Child:
    """The process that does a job, and perhaps further ones of the same kind."""

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.pid = 0
        self.kind: Hashable = None
        self._interrupted: threading.Event | None = None
        self._code: int | None = None
        self._awaits_job = False

    def begin(self, job: Mapping[str, object], kind: Hashable, interrupted: threading.Event) -> None:
        self.kind, self._interrupted, self._awaits_job = kind, interrupted, False
        self.worker.send("W" if self.pid else "N", {**job, "stays": kind is not None})
        self.pid = self.pid or self.worker.read_pid()

    @property
    def is_idle(self) -> bool:
        """Whether it has done its job, and still lives to take another."""
        return self._awaits_job and not select.select([self.worker.answers], [], [], 0)[0]

    def wait(self, seconds: float | None = None) -> int | None:
        """The exit code: negative for a signal, 0 if it stays, and None if it still runs after `seconds`."""
        if self._interrupted and self._interrupted.is_set():
            self._interrupted = None  # Raised only once, like Ctrl-C.
            raise KeyboardInterrupt
        if self._code is None and not self._awaits_job:
            self._listen(seconds)
        return 0 if self._awaits_job else self._code

    def _listen(self, seconds: float | None) -> None:
        worker = self.worker
        if not worker.forking and self.kind is None:
            with suppress(subprocess.TimeoutExpired):
                self._code = worker.process.wait(seconds)
        elif select.select([worker.answers], [], [], seconds)[0]:
            answer = worker.answers.readline()
            self._awaits_job = answer == b"idle\n"
            # No answer means that the worker itself has ended.
            self._code = None if self._awaits_job else int(answer or worker.process.wait())

    def ask_to_stop(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, STOP_SIGNAL)

    def end(self) -> None:
        """Kill the child and every process that it started."""
        self._awaits_job = False
        if self.pid:
            kill_family(self.pid)

    def close(self) -> None:
        self.end()
        while self.pid and self._code is None:
            self._listen(None)
        if not (self.worker.forking and self.pid):  # A server that has not answered may yet do so, too late.
            self.worker.close()
