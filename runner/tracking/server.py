"""Serves MLflow's own UI on loopback."""

import errno
import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

import psutil

from runner.errors import RequestError
from runner.records.outputs import OUTPUTS
from runner.tracking.locations import ARTIFACTS, DATABASE, sqlite_uri

_HOST = "127.0.0.1"
# This range avoids MLflow's usual 5000, which AirPlay holds on a Mac, and the ports that browsers block.
_PORTS = range(5100, 5900)
_STATE_FILE = OUTPUTS / ".ui.json"
_LOG = OUTPUTS / "ui.log"
_START_SECONDS = 180
_PLUGIN = Path(__file__).with_name("ui_plugin")


def address(port: int) -> str:
    return f"http://{_HOST}:{port}"


def running_port(uri: str | None) -> int | None:
    """The port of a UI that already serves this store."""
    with suppress(OSError, ValueError, KeyError, psutil.Error):
        running = json.loads(_STATE_FILE.read_text())
        if running["store"] == _fingerprint(uri) and "mlflow" in psutil.Process(running["pid"]).cmdline():
            return int(running["port"])
    return None


def next_port(uri: str | None) -> int:
    """A store keeps its port while that is free, so a link printed earlier works once the UI is up."""
    first = _fingerprint(uri) % len(_PORTS)
    for port in chain(_PORTS[first:], _PORTS[:first]):
        if not _why_not_free(port):
            return port
    raise RequestError(f"Ports {_PORTS[0]} to {_PORTS[-1]} are all taken. Choose another with --port.")


@contextmanager
def serving(uri: str | None, port: int) -> Iterator[subprocess.Popen[bytes]]:
    """Start the UI, yield its process once it accepts connections, and stop it afterwards."""
    if importlib.util.find_spec("flask") is None:
        raise RequestError("The UI is not part of mlflow-skinny. Install it: pip install mlflow")
    if refusal := _why_not_free(port):
        why = "is taken" if refusal.errno == errno.EADDRINUSE else f"cannot be used: {refusal.strerror}"
        raise RequestError(f"Port {port} {why}. Choose another, or leave --port out.")
    # With one worker and no job runner, the server is two processes instead of sixteen.
    command = [
        sys.executable,
        "-P",
        "-m",
        "mlflow",
        "server",
        "--workers=1",
        "--app-name=runner-ui",
        f"--host={_HOST}",
        f"--port={port}",
    ]
    command += [f"--default-artifact-root={ARTIFACTS.absolute().as_uri()}", "--no-serve-artifacts"]
    settings = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_BACKEND_STORE_URI": _store(uri)}
    settings["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_PLUGIN), os.environ.get("PYTHONPATH")]))
    OUTPUTS.mkdir(exist_ok=True)
    with _LOG.open("wb") as log:
        server = subprocess.Popen(
            command, stdout=log, stderr=log, env=os.environ | settings, start_new_session=True
        )
    try:
        _wait_until_up(server, port)
        _STATE_FILE.write_text(json.dumps({"store": _fingerprint(uri), "pid": server.pid, "port": port}))
        yield server
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()
        _STATE_FILE.unlink(missing_ok=True)


def _wait_until_up(server: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection((_HOST, port), timeout=1):
            return
        time.sleep(0.2)
    raise RequestError(f"MLflow's server did not start. {_LOG} says why.")


def _why_not_free(port: int) -> OSError | None:
    with socket.socket() as probe:
        # The server sets this too, so it can reuse a port that it has only just closed.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((_HOST, port))
        except OSError as error:
            return error
    return None


def _store(uri: str | None) -> str:
    return uri or sqlite_uri(DATABASE)


def _fingerprint(uri: str | None) -> int:
    return zlib.crc32(_store(uri).encode())
