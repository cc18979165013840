"""Answers a trial's requests until the pipe closes. A request is a method's name and its arguments."""

import os
import platform
import signal
import traceback
from typing import Any, NoReturn

from runner.backends.keras.worker import wire
from runner.common import targets
from runner.common.text import first_line
from runner.common.tracebacks import own_traceback
from runner.errors import RequestError, UnsupportedError

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "OOM when allocating")


class Service:
    """Imports Keras only on request, so that a broken install is reported instead of ending the worker."""

    def __init__(self) -> None:
        self._trainer: Any = None

    def survey(self) -> dict[str, Any]:
        from runner.backends.keras.worker.backends import load_backend

        backend = self._backend = load_backend()
        return {"versions": {"python": platform.python_version(), **backend.versions}, "gpus": backend.gpus()}

    def start(self, **settings: Any) -> None:
        from runner.backends.keras.worker.trainer import Trainer

        targets.search_own_folder()
        self._backend.start(**settings)
        self._trainer = Trainer(self._backend)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)


def main() -> NoReturn:
    # Private copies of the pipes, so that nothing a library prints or reads can reach them.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # Slurm sends SIGTERM to every process of a job. The worker must live on, so that the trial can save.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    service = Service()
    while True:
        try:
            method, arguments = wire.receive(requests)
        except EOFError:
            os._exit(0)  # This skips TensorFlow's slow teardown.
        try:
            answer = "ok", getattr(service, method)(**arguments)
        except Exception as error:
            traceback.print_exc()
            answer = _explain(error)
        wire.send(answers, answer)


def _explain(error: Exception) -> tuple[str, str]:
    if isinstance(error, UnsupportedError):
        return "unsupported", str(error)
    if isinstance(error, RequestError):
        return "error", str(error)
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in _OUT_OF_MEMORY):
        return "oom", "Out of memory in Keras."
    general = f"{type(error).__name__}: {first_line(error).rstrip('.')}. The traceback is in trial.log."
    return "error", own_traceback(error) or general
