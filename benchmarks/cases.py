"""Running unlike trials through the real command, without paying its start for each."""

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


class Turn:
    """A hook that lets one trial train at a time. On a GPU, starting a trial takes longer than its steps."""

    def __init__(self, lock: str) -> None:
        self._lock = Path(lock).open("w")  # noqa: SIM115 (closing it ends the turn)

    def start(self, trial: Any) -> None:
        ones = next(trial.model.parameters()).new_ones(8, 8, requires_grad=True)
        (ones @ ones).sum().backward()  # Loads the matrix library while another trial has the turn.
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def end(self, trial: Any) -> None:
        self._lock.close()


def write_text(folder: Path, characters: int) -> Path:
    file = folder / "text.txt"
    file.write_text("".join(random.Random(0).choices(string.printable[:65], k=characters)))
    return file


def run(cases: list[Case], *common: str, lanes: int = 1) -> list[dict[str, Any]]:
    """A result for each case. Several lanes are commands that start their trials at once, and take turns."""
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(lanes) as pool:
        group = Path(scratch, "case")
        group.mkdir()
        turn = ["hooks.turn._target_=benchmarks.cases.Turn", f"hooks.turn.lock={scratch}/lock"]
        names = [f"c{number}" for number in range(len(cases))]
        for name, case in zip(names, cases, strict=True):
            (group / f"{name}.yaml").write_text(_as_option([*case, *turn * (lanes > 1)]))
        size = -(-len(names) // lanes)
        sweeps = [f"+case={','.join(names[start : start + size])}" for start in range(0, len(names), size)]
        runs = pool.map(lambda sweep: product.run("--config-dir", scratch, sweep, *common), sweeps)
        return [result for done in runs for result in done.results]


def _as_option(case: Case) -> str:
    """As an option of a config group, over which a command can sweep."""
    pairs = [override.split("=", 1) for override in case]
    groups = {"defaults": [{f"override /{key}": value} for key, value in pairs if key in _GROUPS]}
    settings = OmegaConf.from_dotlist([f"{key}={value}" for key, value in pairs if key not in _GROUPS])
    return f"# @package _global_\n{OmegaConf.to_yaml(OmegaConf.merge(groups, settings))}"
