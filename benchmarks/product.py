"""Runs the real command as a user does: in a terminal, with MLflow and the progress bar on."""

import json
import os
import pty
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Run:
    wall_seconds: float
    results: list[dict[str, Any]]
    parent_rss_bytes: int  # The highest value that was sampled.
    shown: str = ""


def run(*arguments: str, expected_status: int = 0, module: str = "runner") -> Run:
    """`module` may name a rival, which then gets the same terminal and an empty folder too."""
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    screen, terminal = pty.openpty()
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", module, *arguments],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": paths, "TERM": "xterm", "MLFLOW_DISABLE_TELEMETRY": "true"},
            stdout=terminal,
            stderr=terminal,
        )
        os.close(terminal)
        output, rss = bytearray(), 0
        with suppress(OSError):  # Linux raises EIO when the terminal closes.
            while more := os.read(screen, 65536):
                output += more
                with suppress(psutil.Error):
                    rss = max(rss, psutil.Process(process.pid).memory_info().rss)
        process.wait()
        seconds = time.perf_counter() - started
        os.close(screen)
        shown = output.decode(errors="replace")
        if process.returncode != expected_status:
            raise SystemExit(f"{module} {' '.join(arguments)} failed:\n{shown[-4000:]}")
        return Run(seconds, read_results(Path(folder)), rss, shown)


def read_results(folder: Path, sweep: str = "outputs/*") -> list[dict[str, Any]]:
    """The results of the sweep under `folder`, in the order of their trials."""
    files = sorted(folder.glob(f"{sweep}/*/result.json"), key=lambda file: int(file.parent.name))
    return [json.loads(file.read_text()) for file in files]
