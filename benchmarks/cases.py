"""Runs trials with unrelated settings as one sweep, so that the command starts only once."""

import fcntl
import random
import string
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from benchmarks import product

_GROUPS = ("model", "dataset")

Case = list[str]


class TrainingLock:
    """A hook that lets only one trial train at a time, while the others do their slow GPU start-up."""

    def __init__(self, lock: str) -> None:
        self._lock = Path(lock).open("w")  # noqa: SIM115 (closing the file releases the lock)

    def start(self, trial: Any) -> None:
        ones = next(trial.model.parameters()).new_ones(8, 8, requires_grad=True)
        (ones @ ones).sum().backward()  # Load the matrix library before waiting for the lock.
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def end(self, trial: Any) -> None:
        self._lock.close()


def write_text(folder: Path, characters: int) -> Path:
    file = folder / "text.txt"
    file.write_text("".join(random.Random(0).choices(string.printable[:65], k=characters)))
    return file


def run(cases: list[Case], *common: str, commands: int = 1) -> list[dict[str, Any]]:
    """Returns a result per case. Several commands start their trials in parallel, but train in turn."""
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(commands) as pool:
        group = Path(scratch, "case")
        group.mkdir()
        turn = ["hooks.turn._target_=benchmarks.cases.TrainingLock", f"hooks.turn.lock={scratch}/lock"]
        names = [f"c{number}" for number in range(len(cases))]
        for name, case in zip(names, cases, strict=True):
            (group / f"{name}.yaml").write_text(_as_option([*case, *turn * (commands > 1)]))
        size = -(-len(names) // commands)
        sweeps = [f"+case={','.join(names[start : start + size])}" for start in range(0, len(names), size)]
        runs = pool.map(lambda sweep: product.run("--config-dir", scratch, sweep, *common), sweeps)
        return [result for done in runs for result in done.results]


def _as_option(case: Case) -> str:
    """The case as the YAML of a config group's option, so that a command can sweep over the cases."""
    pairs = [override.split("=", 1) for override in case]
    groups = {"defaults": [{f"override /{key}": value} for key, value in pairs if key in _GROUPS]}
    settings = OmegaConf.from_dotlist([f"{key}={value}" for key, value in pairs if key not in _GROUPS])
    return f"# @package _global_\n{OmegaConf.to_yaml(OmegaConf.merge(groups, settings))}"
