"""Starting the Keras worker, and asking things of it."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from runner.backends.keras.worker import wire
from runner.common import machine
from runner.errors import TrialError
from runner.spec.framework import KerasLibrary, KerasSpec

# Import runner without adding its folder to sys.path, since that folder may hold a different NumPy.
_BOOT = """
import importlib.machinery, importlib.util, sys
if sys.version_info < (3, 11):
    sys.exit("The Keras worker needs Python 3.11 or later.")
sys.path = [entry for entry in sys.path if entry]
package = importlib.machinery.PathFinder.find_spec("runner", [sys.argv[1]])
sys.modules["runner"] = importlib.util.module_from_spec(package)
from runner.backends.keras.worker.server import main
main()
"""


class WorkerError(TrialError):
    """The worker could not do what it was asked."""


class Link:
    """The worker is in this process's group, so whatever ends the trial ends it too."""

    def __init__(self, keras: KerasSpec, backend: KerasLibrary, device: str) -> None:
        if reason := keras.why_no_interpreter:
            raise WorkerError("unsupported", reason)
        self._python, self._has_answered = keras.interpreter, False
        try:
            self._process = subprocess.Popen(
                [self._python, "-u", "-c", _BOOT, str(Path(__file__).parents[3])],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"KERAS_BACKEND": backend, "KERAS_TORCH_DEVICE": device},
            )
        except OSError as error:
            raise WorkerError("unsupported", f"{self._python} does not start: {error.strerror}.") from None

    def ask(self, method: str, /, **arguments: Any) -> Any:
        assert self._process.stdin and self._process.stdout  # noqa: PT018
        try:
            wire.send(self._process.stdin, (method, arguments))
            status, answer = wire.receive(self._process.stdout)
        except (EOFError, BrokenPipeError):
            raise self._death() from None
        self._has_answered = True
        if status != "ok":
            raise WorkerError(status, answer)
        return answer

    def rss(self) -> int | None:
        return machine.rss(self._process.pid)

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()

    def _death(self) -> WorkerError:
        code = self._process.wait()
        ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        if not self._has_answered:
            return WorkerError(
                "unsupported",
                f"{self._python} {ending} while loading Keras, which needs Python 3.11 or later.",
            )
        hint = " That is how the system reclaims memory: try a smaller batch." * (code == -signal.SIGKILL)
        return WorkerError("killed" if code < 0 else "error", f"The Keras worker {ending}.{hint}")


def how_to_install(backend: KerasLibrary, platform: str = sys.platform) -> str:
    if backend == "torch":
        return "Install both in it: pip install keras torch"
    # tensorflow-metal declares no versions, so pip would pair it with a TensorFlow that it cannot load.
    packages = (
        "'tensorflow==2.18.*' tensorflow-metal==1.2.0" if platform == "darwin" else "'tensorflow[and-cuda]'"
    )
    python = "of Python 3.11 or 3.12 " * (platform == "darwin")
    return (
        f"For the GPU, make an environment {python}for it (python3.12 -m venv tf), run tf/bin/pip install "
        f"{packages}, and set keras.python=tf."
    )
