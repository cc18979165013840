"""Runs the command in a fork of a process that has already imported its libraries.

A new process spends about 15 seconds importing torch and MLflow, and creating MLflow's database.
A fork skips all that, and is still a real process with its own folder, environment, signals and children.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import SimpleNamespace

PRELOADED = (
    *("runner.cli.train", "runner.cli.summary", "runner.cli.progress", "runner.sweep.execute"),
    *("runner.tracking.mirror", "runner.analysis.report.page", "sklearn.datasets"),
    *("runner.trial.trial", "torchvision.models", "torch._dynamo"),
)


class Process:
    """The part of `subprocess.Popen` that tests and the product use. The exit code arrives on `status`."""

    returncode = None

    def __init__(self, args, pid, status, stdin=None, stdout=None, stderr=None):
        self.args, self.pid, self._status = args, pid, status
        self.stdin, self.stdout, self.stderr = stdin, stdout, stderr
        self._reads = None

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._status], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            self.returncode = self._exit_code()
            self._status.close()
        return self.returncode

    def _exit_code(self):
        return int(self._status.readline())

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def communicate(self, timeout=None):
        readers = ThreadPoolExecutor(2)
        self._reads = self._reads or [readers.submit(stream.read) for stream in (self.stdout, self.stderr)]
        readers.shutdown(wait=False)
        self.wait(timeout)
        return tuple(read.result(timeout) for read in self._reads)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stdout.close()
        self.stderr.close()
        self.wait()


class _Child(Process):
    """A child of this very process. It holds the other end of `status`, which so closes when it ends."""

    def _exit_code(self):
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def start(arguments, cwd, env):
    reading, writing = zip(*(os.pipe() for _ in range(3)), strict=True)
    request = json.dumps({"arguments": list(map(str, arguments)), "cwd": str(cwd), "env": env})
    socket.send_fds(_server(), [request.encode()], writing)
    for end in writing:
        os.close(end)
    status, stdout, stderr = os.fdopen(reading[0], "rb", 0), os.fdopen(reading[1]), os.fdopen(reading[2])
    return Process(arguments, int(status.readline()), status, stdout=stdout, stderr=stderr)


@cache
def _server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        process = subprocess.Popen([sys.executable, "-P", __file__], stdin=theirs, env=_SERVER_ENVIRONMENT)

    @atexit.register
    def stop():
        with ours:
            ours.shutdown(socket.SHUT_RDWR)  # Closing is not enough while a DataLoader's worker has a copy.
        process.wait()

    return ours


_ROOT = str(Path(__file__).parents[2])
_SERVER_ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _ROOT])),
    "PYTORCH_ENABLE_MPS_FALLBACK": "0",
}


def _fork():
    # From 3.12 on, Python warns of a fork beside other threads, and that would reach the command's stderr.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return os.fork()


def _serve(scratch):
    for module in PRELOADED:
        importlib.import_module(module)
    _copy_new_databases_from(scratch / "template.db")
    from runner.sweep import children

    children.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": _fork_worker})
    gc.freeze()
    requests = socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, ends, _, _ = socket.recv_fds(requests, 2**20, 3)
        if not request:
            return
        if _fork() == 0:
            _run_and_report(json.loads(request), *ends)
        for end in ends:
            os.close(end)


def _copy_new_databases_from(template):
    from runner.records.files import replacing
    from runner.tracking import database

    create = database._create
    create(template)

    def copy(path):
        if any(path.parent.glob(f"*{path.name}*")):  # Leftovers are the product's to deal with.
            return create(path)
        with replacing(path) as scratch:
            shutil.copy(template, scratch)
        return database._follow_move()

    database._create = copy


def _run_and_report(request, status, stdout, stderr):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if (pid := _fork()) == 0:
        streams = (os.open(os.devnull, os.O_RDONLY), stdout, stderr)
        _become("runner", request["arguments"], request["cwd"], request["env"], streams)
    os.close(stdout)
    os.close(stderr)
    with suppress(BrokenPipeError):
        os.write(status, b"%d\n" % pid)
        os.write(status, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _fork_worker(args, *, stderr, cwd, env, **options):
    """Stands in for Popen where the product starts the process that imports torch."""
    # torch has already read this variable, so another value needs a new process.
    if env["PYTORCH_ENABLE_MPS_FALLBACK"] != _SERVER_ENVIRONMENT["PYTORCH_ENABLE_MPS_FALLBACK"]:
        return subprocess.Popen(args, stderr=stderr, cwd=cwd, env=env, **options)
    (jobs, to_jobs), (from_answers, answers), (status, alive) = os.pipe(), os.pipe(), os.pipe()
    if (pid := _fork()) == 0:
        os.setsid()
        del sys.path[0]  # as under `python -P`
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        os.register_at_fork(after_in_child=cache(lambda: os.close(3)))
        module, *arguments = args[args.index("-m") + 1 :]
        _become(module, arguments, cwd, env, (jobs, answers, stderr.fileno(), alive))
    for end in (jobs, answers, alive):
        os.close(end)
    stdin, stdout = os.fdopen(to_jobs, "wb", 0), os.fdopen(from_answers, "rb", 0)
    return _Child(args, pid, os.fdopen(status, "rb", 0), stdin, stdout)


def _become(module, arguments, cwd, env, streams):
    """Do what `python -m module` would, and exit."""
    code = 1
    try:
        gc.freeze()  # A collected file object would close a descriptor whose number has been reused.
        for number, stream in enumerate(streams):
            os.dup2(stream, number, inheritable=number < 3)
        os.closerange(len(streams), 4096)
        sys.stdout, sys.stderr = os.fdopen(1, "w", closefd=False), os.fdopen(2, "w", 1, closefd=False)
        os.chdir(cwd)
        os.environ.clear()
        os.environ.update(env)
        tempfile.tempdir = None
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if module == "runner":
            sys.path.insert(0, str(Path.cwd()))
            importlib.reload(sys.modules["runner.tracking"])  # It sets MLflow's variables.
            importlib.reload(sys.modules["runner.cli.main"])  # It notes when the command began.
        sys.argv = [module, *arguments]
        runpy.run_module(module, run_name="__main__", alter_sys=True)
        code = 0
    except SystemExit as error:
        code = error.code if isinstance(error.code, int) else int(error.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        # All of Python's usual exit but the slow teardown of the modules.
        threading._shutdown()
        atexit._run_exitfuncs()
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(code)


if __name__ == "__main__":
    folder = tempfile.mkdtemp()  # A TemporaryDirectory would be removed when the first fork exits.
    _serve(Path(folder))
    shutil.rmtree(folder)
    os._exit(0)
