"""`doctor --report`: the standard sweep, and the one file that holds it with the checks."""

import os
import tempfile
import time
from pathlib import Path
from typing import Any

from runner.analysis.comparison import compare
from runner.analysis.stored import read_machine_report
from runner.cli.console import make_console
from runner.cli.rows import print_row
from runner.cli.table import print_comparison
from runner.common.anonymity import anonymous
from runner.common.redaction import map_strings
from runner.common.text import format_command, format_number
from runner.config.composer import Composer
from runner.config.locations import BUILT_IN
from runner.config.plan import Plan
from runner.errors import RequestError
from runner.records.files import write_record
from runner.records.machine_report import MachineReport
from runner.records.outputs import SweepFolder, trial_name
from runner.records.result import Result, Sweep
from runner.sweep.children import Children
from runner.sweep.conditions import staying_awake
from runner.sweep.execute import new_sweep
from runner.sweep.trial_runner import TrialRunner

DEFAULT_FILE = Path("runner-report.json")
# Changing this leaves the reports that people have sent without twins. It needs no download.
STANDARD_SWEEP = (
    *("experiment=benchmark", "dataset=synthetic", "model=mlp,resnet18", "batch=32,128"),
    *("repeats=3", "timeout=60"),
)
# The frameworks take the place of the two batches, so that the sweep has as many trials.
_WITH_MLX = ("framework=torch,mlx", "batch=128")
# These fields tell of the user's folders, repository and servers, and nothing of the machine.
_PERSONAL = ("data_dir", "tracking", "keras", "git_commit", "provenance")
# These hold sentences, which may quote a path or a name.
_SENTENCES = (
    "reason",
    "warnings",
    "problem",
    "refused",
    "no_energy",
    "missing_devices",
    "speedups_left_out",
    "os",
)


def standard_plan(overrides: list[str]) -> Plan:
    """The user's conf/ is left out, so that every machine runs the same work."""
    if len(overrides) > 1 or any(not word.startswith("device=") or "," in word for word in overrides):
        raise RequestError(
            "--report runs a standard sweep, so its only setting is one device, as in device=cpu."
        )
    return Plan(Composer([*STANDARD_SWEEP, *overrides], root=BUILT_IN))


def with_mlx(standard: Plan) -> Plan:
    """Its PyTorch trials have twins in the standard sweep of any machine."""
    kept = [word for word in standard.composer.overrides if not word.startswith("batch=")]
    return Plan(Composer([*kept, *_WITH_MLX], root=BUILT_IN))


def check_writable(file: Path) -> None:
    """Before the two minutes, and not after them."""
    if os.path.isdir(file) or not (os.path.isdir(file.parent) and os.access(file.parent, os.W_OK)):  # noqa: PTH112
        raise RequestError(f"Cannot write {file}. Name a file in a folder that you can write to, with --out.")


def sweep_record(plan: Plan) -> Sweep:
    sweep = new_sweep(plan.composer.overrides, plan.keys, None, "runner")
    sweep.trials = len(plan.trials)
    return sweep


def run_standard_sweep(plan: Plan, sweep: Sweep, children: Children) -> list[Result]:
    """It leaves nothing in outputs/ or MLflow."""
    print()
    print_row("sweep", f"{len(plan.trials)} trials, which take about two minutes. Leave the machine idle.")
    results, started = [], time.monotonic()
    with tempfile.TemporaryDirectory() as scratch, staying_awake():
        folder = SweepFolder.create(Path(scratch))
        folder.write(sweep)
        for trial in plan.trials:
            results.append(result := TrialRunner(folder, children).run(trial.number, trial.spec))
            speed = result.status == "ok" and result.metrics.samples_per_second
            outcome = f"{format_number(speed)} samples/s" if speed else result.status
            print_row("", f"#{trial.number} {trial_name(result.config, plan.keys)}: {outcome}")
    sweep.status, sweep.wall_seconds = "finished", time.monotonic() - started
    return results


def write_and_show(report: MachineReport, file: Path) -> None:
    write_record(file, MachineReport.model_validate(_shareable(report.model_dump(mode="json"))))
    print()
    print_comparison(make_console(), compare([read_machine_report(file)]))
    print(f"\nWrote {file}. It has no user names or paths, and was sent nowhere.")
    print(f"To set it beside another machine's: {format_command(['compare', str(file), 'OTHER.json'])}")


def _shareable(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_shareable, value))
    if not isinstance(value, dict):
        return value
    return {
        key: map_strings(item, anonymous) if key in _SENTENCES else _shareable(item)
        for key, item in value.items()
        if key not in _PERSONAL
    }
