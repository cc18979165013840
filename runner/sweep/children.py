"""Starts the child processes that run trials and checks. Their entry point is runner/trial/worker.py."""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from runner.common import machine
from runner.common.targets import finding_runner
from runner.sweep.child import Child, NoAnswerError, Worker
from runner.sweep.slot import Slot

if TYPE_CHECKING:  # The command starts a worker before it imports anything slow.
    from runner.spec import Spec

__all__ = ["Child", "Children", "NoAnswerError", "environment_for", "head_start"]

COMPILER, TORCHVISION = "runner.devices.torch_private:import_compiler", "torchvision.models"
# The kind of a job that leaves its process as good as new, for any job that may share one.
NO_TRACE = "no trace"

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

# The fork server that `head_start` began, until a `Children` takes it.
_early: list[Worker] = []


def environment_for(spec: "Spec") -> dict[str, str]:
    """The variables that a trial's process needs for its settings."""
    captures = spec.profile and spec.profiler.metal_capture
    return {
        # torch takes only "0" as off, so even "false" would turn it on.
        "PYTORCH_ENABLE_MPS_FALLBACK": "1" if spec.mps.fallback else "0",
        "PYTORCH_MPS_HIGH_WATERMARK_RATIO": str(spec.mps.memory_fraction),
        _LOW_WATERMARK: str(_low_watermark(spec)),
        **({"MTL_CAPTURE_ENABLED": "1"} if captures else {}),
    }


def _low_watermark(spec: "Spec") -> float:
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


def _can_fork() -> bool:
    return sys.platform == "linux"  # On macOS, Metal and Objective-C hang or abort after a fork.


def _spawn(forking: bool, environment: Mapping[str, str], folder: Path) -> Worker:
    errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the worker)
    process = subprocess.Popen(
        [sys.executable, "-P", "-u", "-m", "runner.trial.worker", *["--fork"] * forking],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=errors,
        bufsize=0,
        cwd=folder,
        env={**os.environ, **finding_runner(), **_READ_AT_IMPORT, **environment},
        # Ctrl-C then reaches the parent alone, which ends the child and records why.
        start_new_session=True,
    )
    return Worker(process, errors, forking, environment)


@contextmanager
def head_start() -> Iterator[None]:
    """Have the fork server import torch while this process is still reading the request."""
    if _can_fork():
        _early.append(_spawn(True, {}, Path.cwd()))
    try:
        yield
    finally:
        while _early:
            _early.pop().close()


class Children:
    """Gives each job a process: a fresh one, or the one that the last job of its kind left warm.

    On Linux, a fresh process is forked from a server that has imported torch.
    """

    def __init__(self, reuse_imports: bool, imports: Sequence[str] | None = None) -> None:
        """`imports` are what the jobs need. A worker loads them before its first job."""
        self.is_reused, self.forks = reuse_imports, reuse_imports and _can_fork()
        self._imports = ((COMPILER, TORCHVISION) if reuse_imports else ()) if imports is None else imports
        self._folder = Path.cwd()
        # The fork server. Where there is none, this may be a worker that awaits the first job.
        self._ready: Worker | None = None
        self._warm: Child | None = None
        self._others: list[Children] = []
        self.slot = Slot()
        # The GPUs of the last job that was given some, on which its process may still be warm.
        self.last_gpus: list[str] = []
        # Only the main thread receives Ctrl-C. This passes it on to a thread that waits for a child.
        self.interrupted = threading.Event()
        if _early and not self.forks:
            _early.pop().close()

    def pool(self, count: int) -> list["Children"]:
        """One instance for each job that is to run at the same time. Closing this one closes them all."""
        self._others += [
            Children(self.is_reused, self._imports) for _ in range(count - 1 - len(self._others))
        ]
        for other in self._others:
            other.warm_up()
        return [self, *self._others][:count]

    def warm_up(self) -> None:
        """Start the fork server, which imports torch while this process does other work."""
        if self.forks and (self._ready is None or self._ready.process.poll() is not None):
            self._close()
            self._ready = _early.pop() if _early else _spawn(True, {}, self._folder)
            self._ready.preload(self._imports)

    def expect(self, environment: Mapping[str, str]) -> None:
        """Like `warm_up`. Without a fork server, start the process of a first job with these variables."""
        self.warm_up()
        if self.is_reused and not self.forks and self._ready is None:
            self._ready = self._single(environment)

    @contextmanager
    def start(
        self,
        function: str,
        arguments: Sequence[object],
        log: Path,
        environment: Mapping[str, str],
        kind: Hashable = None,
    ) -> Iterator[Child]:
        """Call a function of the worker module in a child.

        The child does not outlive the block, unless the job has a `kind` and leaves it fit for another.
        """
        environment = {**environment, **self.slot.environment}
        job = {"function": function, "arguments": arguments, "log": str(log), "environment": environment}
        job["path"] = list(map(str, sys.path))  # A script or notebook may have extended it.
        child = self._take_warm(kind, environment) or self._fresh(environment)
        self.last_gpus = self.slot.gpus or []
        with ExitStack() as cleanup:
            cleanup.enter_context(closing(child))
            child.begin(job, kind if self.is_reused else None, self.interrupted)
            yield child
            if child.is_idle:
                self._warm = child
                cleanup.pop_all()

    def ask(
        self,
        function: str,
        arguments: Sequence[object],
        environment: Mapping[str, str],
        seconds: float | None,
        kind: Hashable = None,
    ) -> str:
        """Call a function of the worker module, and return what it writes to the path given to it first."""
        with tempfile.TemporaryDirectory() as scratch:
            answer, log = Path(scratch) / "answer.json", Path(scratch) / "log"
            log.touch()
            with self.start(function, [str(answer), *arguments], log, environment, kind) as child:
                code = child.wait(seconds)
            if answer.exists():
                return answer.read_text(encoding="utf-8")
            if code is None:
                raise NoAnswerError(f"It gave no answer within {seconds:g} seconds.")
            ending = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            last_line = log.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2][:300]
            raise NoAnswerError(f"Its process {ending}. {last_line}".strip())

    def cool(self) -> None:
        """Give the next job a process in which nothing has been trained."""
        if self._warm and self._warm.kind != NO_TRACE:
            self._close_warm()

    def dismiss(self) -> None:
        """No job follows, so the warm processes can end while this one works on. `close` waits for them."""
        for children in (self, *self._others):
            if children._warm:
                children._warm.end()

    def close(self) -> None:
        for children in (self, *self._others):
            children._close()

    def _close(self) -> None:
        self._close_warm()
        if self._ready:
            self._ready.close()
            self._ready = None

    def _take_warm(self, kind: Hashable, environment: Mapping[str, str]) -> Child | None:
        child = self._warm
        suits = child and kind and child.kind in (kind, NO_TRACE) and _suits(child.worker, environment)
        # CUDA reads which GPUs it may see when it starts, and so does a mere check of the device.
        if child and suits and self.last_gpus == (self.slot.gpus or []) and child.is_idle:
            self._warm = None
            return child
        self._close_warm()  # The next process must have the whole device.
        return None

    def _close_warm(self) -> None:
        child, self._warm = self._warm, None
        if child:
            child.close()

    def _fresh(self, environment: Mapping[str, str]) -> Child:
        self.warm_up()
        worker = self._ready
        if worker and not worker.forking:
            self._ready = None
            if worker.process.poll() is not None or not _suits(worker, environment):
                worker.close()
                worker = None
        return Child(worker if worker and _suits(worker, environment) else self._single(environment))

    def _single(self, environment: Mapping[str, str]) -> Worker:
        worker = _spawn(False, environment, self._folder)
        worker.preload(self._imports)
        return worker


def _suits(worker: Worker, environment: Mapping[str, str]) -> bool:
    """Whether the variables that torch or Metal may have read already are as a job needs them."""
    started = {**_READ_AT_IMPORT, **worker.environment}
    read = ("PYTORCH_ENABLE_",) if worker.forking else ("PYTORCH_", "MTL_")
    return all(started.get(name) == value for name, value in environment.items() if name.startswith(read))
