"""Times each part of the record of what ran: python -m benchmarks.provenance"""

import importlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path

import torch
import torchvision  # noqa: F401 (a trial has imported it by the time that it lists its packages)

from benchmarks.tables import print_table
from runner.common import own_code
from runner.data import fingerprint
from runner.devices.environment import imported_versions
from runner.records.outputs import SweepFolder
from runner.sweep import provenance

_MODULES, _LINES, _FILE_MB, _LABELS = 20, 500, 500, 1_000_000


def _write_project() -> list[str]:
    """A repository in which every module has an uncommitted change. Returns their names."""
    files = [Path(f"part_{number}.py") for number in range(_MODULES)]
    for file in files:
        file.write_text(f"# A line of {file}, about as long as most lines are.\n" * _LINES)
    git = ("git", "-c", "user.name=benchmark", "-c", "user.email=")
    for words in (("init",), ("add", "."), ("commit", "-m", "Start")):
        subprocess.run([*git, *words], check=True, capture_output=True)
    for file in files:
        file.write_text(file.read_text() + "CHANGED = True\n")
    with Path("data").open("wb") as data:
        data.writelines(os.urandom(1_000_000) for _ in range(_FILE_MB))
    return [file.stem for file in files]


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as project, chdir(project):
        modules, sweep, labels = _write_project(), SweepFolder(Path("sweep")), torch.arange(_LABELS)
        sys.path.insert(0, project)
        os.environ |= provenance.code_variables(sweep.trial(0))
        own_code.install()
        parts: dict[str, Callable[[], object]] = {
            f"importing and copying {_MODULES} modules": lambda: list(map(importlib.import_module, modules)),
            "their checksums": lambda: own_code.checksums(sweep.trial(0).code_dir),
            "git's diff of them": lambda: provenance.store_diff(provenance.uncommitted_changes(), sweep),
            "the packages' versions": imported_versions,
            f"the fingerprint of {_LABELS:,} labels": lambda: fingerprint.of_tensors([labels], []),
            f"the fingerprint of a file of {_FILE_MB} MB": lambda: fingerprint.of_file(Path("data")),
        }
        seconds = {part: _seconds(work) for part, work in parts.items()}
        if sweep.diff_file.read_text().count("+CHANGED") != _MODULES:
            raise SystemExit("The record lacks some of the changes.")
    seconds["in all"] = sum(seconds.values())
    print_table("The record of a trial", [{"part": part, "s": f"{s:.3f}"} for part, s in seconds.items()])


if __name__ == "__main__":
    main()
