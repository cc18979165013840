"""A sweep from its plan to its results."""

import importlib
import math
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from runner.analysis.comparison import Comparison, compare
from runner.analysis.reproduction import reproduce
from runner.analysis.stored import read_sweep
from runner.config.plan import Plan
from runner.config.protocol import read_protocol
from runner.outputs import OUTPUTS, SweepFolder, new_sweep_name
from runner.result import Result, Sweep
from runner.spec import Spec
from runner.sweep import preflight
from runner.sweep.children import Children
from runner.sweep.conditions import staying_awake
from runner.sweep.supervisor import run_trial
from runner.sweep.watcher import Observer, Watcher
from runner.text import first_line, hide_passwords
from runner.tracking.locations import chosen_uri

if TYPE_CHECKING:
    from runner.tracking.mirror import Mirror

REPORT = "report.html"

# Seldom enough that the parent takes no CPU time to speak of from a trial.
_DISPLAY_SECONDS = 0.5
_TRACKING_SECONDS = 4.0


class Display(Protocol):
    def downloading(self, name: str, done: int, size: int | None) -> None: ...

    def decoding(self, done: int, total: int) -> None: ...

    def following(self, sweep: Sweep) -> AbstractContextManager[Observer]: ...


@dataclass(frozen=True)
class Outcome:
    folder: SweepFolder
    sweep: Sweep
    comparison: Comparison
    tracking_problem: str | None
    report_problem: str | None

    @property
    def results(self) -> dict[int, Result]:
        return {trial.number: trial.result for trial in self.comparison.sweeps[0].trials}


def execute(plan: Plan, arguments: Sequence[str], display: Display, started: float) -> Outcome:
    """`started` is when the command began, by `time.monotonic`. An interrupt ends in an outcome too."""
    protocol = read_protocol(plan.composer)
    with closing(Children(reuse_imports=plan.is_local)) as children, staying_awake():
        children.warm_up()
        preflight.fetch_data(plan.specs, display.downloading, display.decoding)
        from runner.tracking.mirror import Mirror  # Takes seconds, so it loads while torch does.

        with suppress(Exception):  # So does matplotlib. If it is broken, writing the report says so.
            importlib.import_module("runner.analysis.report.page")
        if plan.is_local and not plan.is_search:
            preflight.check_devices(plan.specs, arguments, children)
        uri = chosen_uri(plan.specs[0].tracking)
        folder, sweep = _create(plan, arguments, uri)
        mirror = Mirror(folder, sweep, uri)
        try:
            mirror.connect_if_local()
            with (
                Watcher(folder, mirror, _TRACKING_SECONDS) as tracker,
                display.following(sweep) as screen,
                Watcher(folder, screen, _DISPLAY_SECONDS) as viewer,
            ):
                local = _Task(folder, children, [tracker, viewer])
                plan.launch(folder.path, local if plan.is_local else _Task(folder))
            sweep.status = "finished"
        except KeyboardInterrupt:
            sweep.status = "interrupted"
    folder.write(sweep)  # The record is whole before the report is tried.
    comparison = compare([read_sweep(folder)])
    if protocol:
        sweep.recipe = reproduce(protocol.name, protocol.published, protocol.trials, comparison)
        sweep.verdict = sweep.recipe.verdict
        folder.write(sweep)
        mirror.log_verdict(sweep.recipe)
        comparison = compare([read_sweep(folder)])
    report_problem = _report(comparison, folder.path / REPORT, mirror)
    sweep.wall_seconds = time.monotonic() - started
    folder.write(sweep)
    return Outcome(folder, sweep, comparison, mirror.problem, report_problem)


def _report(comparison: Comparison, file: Path, mirror: "Mirror") -> str | None:
    """Write the report and log it. Returns what went wrong, which must not cost the sweep."""
    try:
        from runner.analysis.report.page import write_report

        write_report(comparison, file)
        mirror.log_report(file)
    except (Exception, KeyboardInterrupt) as error:
        return first_line(error)
    return None


def _create(plan: Plan, arguments: Sequence[str], uri: str | None) -> tuple[SweepFolder, Sweep]:
    sweep = Sweep(
        name=new_sweep_name(),
        arguments=[hide_passwords(argument) for argument in arguments],
        started=time.time(),
        keys=plan.keys,
        trials=None if plan.is_search else len(plan.specs),
        tracking_uri=uri and hide_passwords(uri),
        experiment=plan.specs[0].tracking.experiment,
    )
    folder = SweepFolder.create(plan.chosen_folder() or OUTPUTS / sweep.name)
    folder.write(sweep)
    if not plan.is_search:
        for number, spec in enumerate(plan.specs):
            folder.trial(number).write_config(spec.as_config())
    return folder, sweep


@dataclass(frozen=True)
class _Task:
    """Runs one trial. With only a folder, a launcher can send it to another process or machine."""

    folder: SweepFolder
    children: Children | None = None
    watchers: list[Watcher] = field(default_factory=list)

    def __call__(self, number: int, spec: Spec) -> float:
        result = run_trial(spec, self.folder.trial(number), self.children or Children(reuse_imports=False))
        for watcher in self.watchers:
            watcher.wake()  # Now, while nothing is being timed.
        loss = result.metrics.val_loss
        return loss if result.status == "ok" and loss is not None else math.inf
