"""A team's MLflow server on PostgreSQL, on loopback."""

import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.support import wait_until

HOST = "127.0.0.1"


def free_port():
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def needs(found, what):
    """CI installs everything, so there a missing program is a failure."""
    if not found:
        (pytest.fail if os.environ.get("RUNNER_CI") else pytest.skip)(f"needs {what}")
    return found


@contextmanager
def postgresql():
    """Yields the address of an empty database."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    programs = Path(needs(debian[-1] if debian else shutil.which("initdb"), "PostgreSQL")).parent
    user = pwd.getpwnam("nobody").pw_uid if os.getuid() == 0 else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        if user:
            os.chown(folder, user, -1)
        quietly = {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        initdb = [programs / "initdb", "--no-sync", "--auth=trust", "--username=team", "-E", "UTF8", "data"]
        subprocess.run(initdb, check=True, **quietly)
        address = ["-h", HOST, "-p", str(port := free_port())]
        with subprocess.Popen(
            [programs / "postgres", "-D", "data", "-F", "-k", "", *address], **quietly
        ) as it:
            try:
                wait_until(
                    lambda: subprocess.run([programs / "pg_isready", *address], **quietly).returncode == 0
                )
                yield f"postgresql+psycopg2://team@{HOST}:{port}/postgres"
            finally:
                it.send_signal(signal.SIGINT)


class MlflowServer:
    def __init__(self, database, folder, *flags, env=None):
        self.database, self._folder, self._port = database, folder, free_port()
        self._flags, self._env = ["--workers=1", *flags], env or {}
        self.uri = f"http://{HOST}:{self._port}"
        self._process = None

    def start(self):
        """Returns once it answers. Does nothing if it is up."""
        if self._process:
            return
        command = [sys.executable, "-m", "mlflow", "server", f"--host={HOST}", f"--port={self._port}"]
        command += [f"--backend-store-uri={self.database}", f"--artifacts-destination={self._folder}/served"]
        env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(
                [*command, *self._flags],
                cwd=self._folder,
                env=env | self._env,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        wait_until(self._answers)

    def send(self, number):
        os.killpg(self._process.pid, number)

    def kill(self):
        if self._process:
            with suppress(ProcessLookupError):
                self.send(signal.SIGKILL)
            self._process.wait()
            self._process = None

    def _answers(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        try:
            # Unlike /health, this needs the database.
            build_opener(ProxyHandler({})).open(f"{self.uri}/api/2.0/mlflow/experiments/get?experiment_id=0")
        except OSError as error:
            return getattr(error, "code", None) == HTTPStatus.UNAUTHORIZED
        return True
