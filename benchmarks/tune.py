"""Compares `tune` with the full grid that it searches: how close it gets, and in how many trials."""

import itertools
import json
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import cases, product
from benchmarks.tables import print_table

_KEYS = ("precision", "activations", "batch")
_MIN_SPEED_SHARE, _MAX_TRIAL_SHARE = 0.95, 1 / 3
_FINALISTS = 3
_COMMANDS_ON_CUDA = 6
# So many steps that only `stop_after` ends a trial.
_TIMED = ("steps=1000000", "eval_every=1000000", "dataset.val_limit=8")

Result = dict[str, Any]


@dataclass(frozen=True)
class Work:
    settings: tuple[str, ...]
    activations: tuple[str, ...]
    batches: tuple[int, ...]
    time_budget: int
    grid_seconds: float

    @property
    def axes(self) -> dict[str, tuple[object, ...]]:
        return dict(zip(_KEYS, (("fp32", "bf16"), self.activations, self.batches), strict=True))


_ON_CPU = Work(
    ("memory_limit=300MB",),
    ("keep", "recompute", "disk"),
    (8, 16, 32, 64, 128, 256),
    time_budget=180,
    grid_seconds=1,
)
# This uses `both` instead of `disk`, whose slow steps would take most of the benchmark's time.
_ON_GPU = Work(
    ("model.layers=6", "model.width=256", "dataset.context=128", "memory_limit=1GB"),
    ("keep", "recompute", "both"),
    (16, 32, 64, 128, 256, 512),
    time_budget=40,
    grid_seconds=0.2,
)


def report(device: str, rounds: int, disk: Path, work: Work | None = None) -> None:
    work = work or (_ON_CPU if device == "cpu" else _ON_GPU)
    with tempfile.TemporaryDirectory() as scratch:
        text = cases.write_text(Path(scratch), 300_000)
        common = ["model=gpt", "dataset=text", f"dataset.path={text}", "dataset.limit=2048", *work.settings]
        common += ["accumulation=1", f"device={device}", f"offload.dir={disk}"]

        started = time.perf_counter()
        settings = [_overrides(values) for values in itertools.product(*work.axes.values())]
        grid = dict(_run(common, settings, work.grid_seconds, _COMMANDS_ON_CUDA if device == "cuda" else 1))
        grid_seconds = time.perf_counter() - started
        probes, pick, tune_seconds = _tune(work, common, Path(scratch, "tuned"))

        speeds = {setting: _speed(result) for setting, result in grid.items()}
        ranked = sorted(speeds, key=speeds.__getitem__, reverse=True)
        finalists = list(dict.fromkeys([*ranked[:_FINALISTS], pick]))
        medians = _run_again(common, finalists, 3 * work.grid_seconds, rounds) if rounds > 1 else {}

    machine = probes[0]["environment"]
    print(f"{machine['chip']}; {machine['cpu_count']} cores of {machine['cpu']}; {machine['versions']}\n")
    print_table(f"The grid, in samples/s: model=gpt {' '.join(work.settings)}", _grid_rows(work, grid))
    print_table("What tune ran", [{"setting": _name(probe), "samples/s": _cell(probe)} for probe in probes])
    rows = [_finalist_row(grid[setting], setting == pick, medians.get(setting)) for setting in finalists]
    print_table("The grid's best, and tune's choice", rows)

    failed = sum(result["status"] == "oom" for result in grid.values())
    print(f"Grid: {len(grid)} trials, {failed} out of memory, in {grid_seconds:.0f} s.")
    print(f"tune: {len(probes)} trials in {tune_seconds:.0f} s.")
    print(f"Largest batch: {_largest(list(grid.values()))} in the grid, {_largest(probes)} by tune.")
    share = speeds[pick] / max(speeds.values())
    print(f"tune's choice has {share:.1%} of the best speed in the grid.")
    if medians:
        share = medians[pick] / max(medians.values())
        print(f"It has {share:.1%} of the best median of {rounds} longer runs, which decides.")
    is_met = share >= _MIN_SPEED_SHARE and len(probes) <= _MAX_TRIAL_SHARE * len(grid)
    print(
        f"Target, {_MIN_SPEED_SHARE:.0%} in a third of the trials: {'met' if is_met else 'MISSED'}\n",
        flush=True,
    )


def _run(
    common: list[str], settings: list[str], seconds: float, commands: int = 1
) -> list[tuple[str, Result]]:
    timed = [[*common, *_TIMED, f"stop_after={seconds}", *setting.split()] for setting in settings]
    return list(zip(settings, cases.run(timed, commands=commands), strict=True))


def _run_again(common: list[str], settings: list[str], seconds: float, rounds: int) -> dict[str, float]:
    """Reruns the finalists, as the best short run is partly luck. Rounds alternate to cancel drift."""
    order = [setting for done in range(rounds) for setting in settings[:: -1 if done % 2 else 1]]
    runs = _run(common, order, seconds)
    return {
        setting: statistics.median(_speed(result) for each, result in runs if each == setting)
        for setting in settings
    }


def _finalist_row(result: Result, is_pick: bool, median: float | None) -> dict[str, str]:
    return {
        "setting": _name(result) + " (tune's)" * is_pick,
        "memory MB": f"{(result['metrics']['peak_memory_bytes'] or 0) / 1e6:,.0f}",
        "in the grid": _cell(result),
        "in longer runs": "" if median is None else f"{median:,.0f}" if median else "failed",
    }


def _tune(work: Work, common: list[str], folder: Path) -> tuple[list[Result], str, float]:
    """Runs `tune`, and returns its results, its choice and the seconds that it took."""
    choices = [f"{key}={','.join(map(str, values))}" for key, values in work.axes.items()]
    done = product.run(
        "tune", *common, *choices, f"time_budget={work.time_budget}", f"hydra.sweep.dir={folder}"
    )
    results = product.read_results(folder.parent, folder.name)
    winner = json.loads((folder / "tuning.json").read_text())["winner"]
    return results, _name(results[winner]), done.wall_seconds


def _grid_rows(work: Work, grid: dict[str, Result]) -> list[dict[str, str]]:
    return [
        {"precision": str(precision), "activations": mode}
        | {f"batch {batch}": _cell(grid[_overrides((precision, mode, batch))]) for batch in work.batches}
        for precision, mode in itertools.product(work.axes["precision"], work.activations)
    ]


def _overrides(values: tuple[object, ...]) -> str:
    return " ".join(f"{key}={value}" for key, value in zip(_KEYS, values, strict=True))


def _name(result: Result) -> str:
    return _overrides(tuple(result["config"][key] for key in _KEYS))


def _speed(result: Result) -> float:
    return result["metrics"]["samples_per_second"] if result["status"] == "ok" else 0


def _cell(result: Result) -> str:
    return f"{_speed(result):,.0f}" if result["status"] == "ok" else result["status"]


def _largest(results: list[Result]) -> int:
    return max(result["config"]["batch"] for result in results if result["status"] == "ok")
