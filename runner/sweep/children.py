"""Starts the child processes that run trials and checks. Their entry point is runner/trial/worker.py."""

import json
import os
import select
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from runner.common import machine
from runner.common.processes import kill_family
from runner.common.targets import finding_runner
from runner.errors import STOP_SIGNAL, RequestError
from runner.spec import Spec
from runner.sweep.slot import Slot

# torch reads these while it loads, so a child that needs other values cannot be forked.
_READ_AT_IMPORT = {"PYTORCH_ENABLE_MPS_FALLBACK": "0"}
_LOW_WATERMARK = "PYTORCH_MPS_LOW_WATERMARK_RATIO"
# Below its low watermark, MPS puts a tensor of 10 to 512 MiB in a 1 GiB heap, all of which counts against
# the cap. So the watermark must leave room for one more heap and one such tensor.
_HEAP_HEADROOM_BYTES = 1.5 * 2**30
# Metal recommends at least this share of a Mac's RAM, and at most all of it.
_MIN_RECOMMENDED_SHARE = 0.6
# Practically zero. Zero itself would turn the watermark off.
_MIN_WATERMARK = 1e-6


class NoAnswerError(Exception):
    """A child crashed or hung."""


def environment_for(spec: Spec) -> dict[str, str]:
    """The variables that a trial's process needs for its settings."""
    captures = spec.profile and spec.profiler.metal_capture
    return {
        # torch takes only "0" as off, so even "false" would turn it on.
        "PYTORCH_ENABLE_MPS_FALLBACK": "1" if spec.mps.fallback else "0",
        "PYTORCH_MPS_HIGH_WATERMARK_RATIO": str(spec.mps.memory_fraction),
        _LOW_WATERMARK: str(_low_watermark(spec)),
        **({"MTL_CAPTURE_ENABLED": "1"} if captures else {}),
    }


def _low_watermark(spec: Spec) -> float:
    """Past this share of Metal's recommended memory, MPS trims its cache and sizes heaps to fit.

    torch reads it before it can be asked what Metal recommends, so that is estimated from the RAM.
    """
    fraction, ram = spec.mps.memory_fraction, machine.installed_memory()
    if ram is None:
        return _MIN_WATERMARK
    ratios = [0.8 * fraction, fraction - _HEAP_HEADROOM_BYTES / (_MIN_RECOMMENDED_SHARE * ram)]
    with suppress(KeyError, ValueError):  # A virtual Mac may need a lower one, as it cannot open such a heap.
        ratios.append(float(os.environ[_LOW_WATERMARK]) or fraction)
    if spec.memory_limit_bytes:
        ratios.append((spec.memory_limit_bytes - _HEAP_HEADROOM_BYTES) / ram)
    return max(min(ratios), min(_MIN_WATERMARK, fraction))


class _Worker:
    """A process that runs runner/trial/worker.py: a fork server, or one that does a single job itself."""

    def __init__(self, forking: bool, environment: Mapping[str, str], folder: Path) -> None:
        self.forking = forking
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the worker)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "runner.trial.worker", *["--fork"] * forking],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            bufsize=0,
            cwd=folder,
            env={**os.environ, **finding_runner(), **_READ_AT_IMPORT, **environment},
            # Ctrl-C then reaches the parent alone, which ends the child and records why.
            start_new_session=True,
        )
        assert self.process.stdin and self.process.stdout  # noqa: PT018
        self.jobs, self.answers = self.process.stdin, self.process.stdout

    def close(self) -> None:
        self.jobs.close()
        self.process.kill()
        self.process.wait()
        self.answers.close()
        self.errors.close()


class Child:
    """One job in its own process."""

    def __init__(self, worker: _Worker, job: Mapping[str, object], interrupted: threading.Event) -> None:
        self._worker = worker
        self._interrupted: threading.Event | None = interrupted
        self._code: int | None = None
        with suppress(BrokenPipeError):
            worker.jobs.write(json.dumps(job).encode() + b"\n")
        answer = worker.answers.readline()
        if not answer and worker.process.wait() < 0:
            raise NoAnswerError(f"The training process was killed by signal {-worker.process.returncode}.")
        if not answer:
            worker.errors.seek(0)
            last = worker.errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise RequestError(f"The training process did not start: {last} Check the install of torch.")
        self.pid = int(answer)

    def wait(self, seconds: float | None = None) -> int | None:
        """The exit code, negative for a signal; None if it still runs after `seconds`."""
        if self._interrupted and self._interrupted.is_set():
            self._interrupted = None  # Raised only once, like Ctrl-C.
            raise KeyboardInterrupt
        worker = self._worker
        if self._code is None and not worker.forking:
            with suppress(subprocess.TimeoutExpired):
                self._code = worker.process.wait(seconds)
        elif self._code is None and select.select([worker.answers], [], [], seconds)[0]:
            # No answer means that the fork server itself was killed.
            self._code = int(worker.answers.readline() or worker.process.wait())
        return self._code

    def ask_to_stop(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.pid, STOP_SIGNAL)

    def kill(self) -> None:
        """Kill the child and every process that it started."""
        self._interrupted = None
        kill_family(self.pid)
        self.wait()


class Children:
    """Gives each job a fresh process. On Linux, it is forked from a server that has imported torch."""

    def __init__(self, reuse_imports: bool) -> None:
        # On macOS, Metal and Objective-C hang or abort after a fork.
        self._forking = reuse_imports and sys.platform == "linux"
        self._folder = Path.cwd()
        self._server: _Worker | None = None
        self._others: list[Children] = []
        self.slot = Slot()
        # Only the main thread receives Ctrl-C. This passes it on to a thread that waits for a child.
        self.interrupted = threading.Event()

    def pool(self, count: int) -> list["Children"]:
        """One instance for each job that is to run at the same time. Closing this one closes them all."""
        self._others += [Children(self._forking) for _ in range(count - 1 - len(self._others))]
        for other in self._others:
            other.warm_up()
        return [self, *self._others][:count]

    def warm_up(self) -> None:
        """Start the fork server, which imports torch while this process does other work."""
        if self._forking and (self._server is None or self._server.process.poll() is not None):
            self._close_server()
            self._server = _Worker(True, {}, self._folder)

    @contextmanager
    def start(
        self, function: str, arguments: Sequence[object], log: Path, environment: Mapping[str, str]
    ) -> Iterator[Child]:
        """Call a function of the worker module in a child, which does not outlive the block."""
        with ExitStack() as cleanup:
            environment = {**environment, **self.slot.environment}
            self.warm_up()
            worker = self._server
            if worker is None or any(
                environment.get(name, same) != same for name, same in _READ_AT_IMPORT.items()
            ):
                worker = _Worker(False, environment, self._folder)
                cleanup.callback(worker.close)
            job = {"function": function, "arguments": arguments, "log": str(log), "environment": environment}
            job["path"] = list(map(str, sys.path))  # A script or notebook may have extended it.
            child = Child(worker, job, self.interrupted)
            cleanup.callback(child.kill)
            yield child

    def ask(
        self,
        function: str,
        arguments: Sequence[object],
        environment: Mapping[str, str],
        seconds: float | None,
    ) -> str:
        """Call a function of the worker module, and return what it writes to the path given to it first."""
        with tempfile.TemporaryDirectory() as scratch:
            answer, log = Path(scratch) / "answer.json", Path(scratch) / "log"
            log.touch()
            with self.start(function, [str(answer), *arguments], log, environment) as child:
                code = child.wait(seconds)
            if answer.exists():
                return answer.read_text(encoding="utf-8")
            if code is None:
                raise NoAnswerError(f"It gave no answer within {seconds:g} seconds.")
            ending = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            last_line = log.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2][:300]
            raise NoAnswerError(f"Its process {ending}. {last_line}".strip())

    def close(self) -> None:
        for children in (self, *self._others):
            children._close_server()

    def _close_server(self) -> None:
        if self._server:
            self._server.close()
            self._server = None
