"""Starts Keras workers as forks of a process that has already imported Keras.

A new worker spends about ten seconds importing TensorFlow or torch. A fork skips that, and still runs the
product's own start-up code in a process of its own. The server needs only the standard library, because it
runs under the worker's Python.
"""

import json
import os
import socket
import subprocess
import sys
import traceback
from contextlib import suppress
from functools import cache

# Keras reads these once, when it is imported.
_READ_AT_IMPORT = ("KERAS_BACKEND", "KERAS_TORCH_DEVICE")


def popen(args, *, env, **options):
    """Stands in for `subprocess.Popen` of `python ... -c SCRIPT ARGUMENTS`, with pipes to and from it."""
    from tests.support.preloaded import Process

    if sys.platform != "linux":  # macOS's system libraries do not survive a fork.
        return subprocess.Popen(args, env=env, **options)

    class Worker(Process):
        def __exit__(self, *_):
            self.stdout.close()
            with suppress(BrokenPipeError):
                self.stdin.close()
            self.wait()

    (status, to_status), (stdin, to_stdin), (from_stdout, stdout) = os.pipe(), os.pipe(), os.pipe()
    request = {"argv": args[args.index("-c") + 1 :], "cwd": os.getcwd(), "env": env}  # noqa: PTH109
    server, _ = _server(str(args[0]), *(env[name] for name in _READ_AT_IMPORT))
    socket.send_fds(server, [json.dumps(request).encode()], [to_status, stdin, stdout, 2])
    for end in (to_status, stdin, stdout):
        os.close(end)
    status = os.fdopen(status, "rb", 0)
    return Worker(
        args, int(status.readline()), status, os.fdopen(to_stdin, "wb"), os.fdopen(from_stdout, "rb")
    )


@cache
def _server(python, *settings):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    env = os.environ | dict(zip(_READ_AT_IMPORT, settings, strict=True))
    with theirs:
        return ours, subprocess.Popen([python, "-P", __file__], stdin=theirs, env=env)


def _serve():
    with suppress(ImportError):  # The worker reports a missing package itself.
        import keras  # noqa: F401
    requests = socket.socket(fileno=os.dup(0))
    while True:
        request, ends, _, _ = socket.recv_fds(requests, 2**20, 4)
        if not request:
            os._exit(0)
        if os.fork() == 0:
            _run_and_report(json.loads(request), *ends)
        for end in ends:
            os.close(end)


def _run_and_report(request, status, *streams):
    """Writes the worker's process id to `status`, and later its exit code."""
    if (pid := os.fork()) == 0:
        _run(streams, **request)
    for stream in streams:
        os.close(stream)
    with suppress(BrokenPipeError):
        os.write(status, b"%d\n" % pid)
        os.write(status, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def _run(streams, argv, cwd, env):
    try:
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        os.chdir(cwd)
        os.environ.clear()
        os.environ.update(env)
        sys.argv = ["-c", *argv[1:]]
        exec(argv[0], {"__name__": "__main__"})
        sys.stdout.flush()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    _serve()
