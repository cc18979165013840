"""The product as a user runs it: its real command, in a terminal, with MLflow and the progress bar on."""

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
    parent_rss_bytes: int  # the most seen


def run(*arguments: str, expected_status: int = 0) -> Run:
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    screen, terminal = pty.openpty()
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "runner", *arguments],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": paths, "TERM": "xterm"},
            stdout=terminal,
            stderr=terminal,
        )
        os.close(terminal)
        shown, rss = b"", 0
        with suppress(OSError):  # how Linux ends a terminal's output
            while more := os.read(screen, 65536):
                shown = (shown + more)[-4000:]
                with suppress(psutil.Error):
                    rss = max(rss, psutil.Process(process.pid).memory_info().rss)
        process.wait()
        seconds = time.perf_counter() - started
        os.close(screen)
        if process.returncode != expected_status:
            raise SystemExit(f"runner {' '.join(arguments)} failed:\n{shown.decode(errors='replace')}")
        files = sorted(Path(folder).glob("outputs/*/*/result.json"), key=lambda file: int(file.parent.name))
        results = [json.loads(file.read_text()) for file in files]
    return Run(seconds, results, rss)
