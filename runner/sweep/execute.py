"""Runs a planned sweep: checks the request, launches and tracks the trials, and writes the report."""

import importlib
import time
import typing
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from runner.analysis.comparison import Comparison, compare
from runner.analysis.formats import verdict_tags
from runner.analysis.reproduction import reproduce
from runner.analysis.stored import read_sweep
from runner.common.redaction import hide_secrets
from runner.common.text import first_line, format_command
from runner.config.multirun import Multirun
from runner.config.plan import Plan
from runner.config.protocol import read_protocol
from runner.config.sweeper import Sweeper
from runner.errors import RequestError, StorageError
from runner.records.files import DamagedError, read_record, write_record
from runner.records.outputs import SweepFolder, new_sweep_name
from runner.records.recipe import Protocol
from runner.records.result import Result, SearchRecord, Sweep
from runner.spec import Spec
from runner.sweep import preflight, provenance, recovery, tokenizing
from runner.sweep.auto_repeats import repeat_undecided
from runner.sweep.children import Children, environment_for
from runner.sweep.conditions import announcing, leaves_a_core_free, staying_awake
from runner.sweep.isolation import imports_for
from runner.sweep.launchers import torchrun
from runner.sweep.launchers.choice import choose_launcher
from runner.sweep.launchers.slurm import queue, request
from runner.sweep.naming import check_name_is_free, create_folder
from runner.sweep.search import Search
from runner.sweep.source import Source
from runner.sweep.trial_runner import TrialRunner
from runner.sweep.watcher import Observer, Watcher
from runner.tracking.locations import chosen_uri, is_remote

if TYPE_CHECKING:
    from runner.tracking.mirror import Mirror

# The files are polled rarely, so that this process takes almost no CPU time from a trial.
_DISPLAY_SECONDS = 0.5
_TRACKING_SECONDS = 4.0


class Display(typing.Protocol):
    def downloading(self, name: str, done: int, size: int | None) -> None: ...

    def decoding(self, done: int, total: int) -> None: ...

    def warn(self, sentence: str) -> None: ...

    def show_sample(self, preview: tokenizing.Preview) -> None: ...

    def following(self, sweep: Sweep) -> AbstractContextManager[Observer]: ...

    def show_link(self, sweep: Sweep) -> None: ...


@dataclass(frozen=True)
class Outcome:
    folder: SweepFolder
    sweep: Sweep
    comparison: Comparison
    # Messages about the report, MLflow and Slurm, which belong to no single trial.
    notes: list[str]

    @property
    def results(self) -> dict[int, Result]:
        return {trial.number: trial.result for trial in self.comparison.sweeps[0].trials}


@dataclass(frozen=True)
class Workload:
    """The trials that are to run in a sweep's folder."""

    launch: Callable[[TrialRunner], None]
    tracking_uri: str | None
    # None if one of Hydra's plugin launchers runs the trials in other processes.
    children: Children | None
    # The trials whose folders hold the files of an earlier attempt.
    resumed: Collection[int] = ()
    # Whether this process can work beside the first trial without slowing it.
    has_free_core: bool = False


def execute(
    plan: Plan, arguments: Sequence[str], display: Display, started: float, source: Source | None = None
) -> Outcome:
    """`started` is when the command began, by `time.monotonic`. An interrupt ends in an outcome too."""
    torchrun.follow_unless_first()
    torchrun.check_one_trial(plan.specs, plan.is_local and not plan.is_search)
    check_name_is_free(plan)
    protocol = read_protocol(plan.composer)
    if plan.is_search:
        Sweeper(plan).dry_run()
    with preparing(plan.specs, display, plan.is_local) as children:
        if plan.is_local:
            preflight.check_devices(plan.specs, arguments, children)
            preflight.check_signatures(plan.specs, children)
        uri = chosen_uri(plan.specs[0].tracking)
        sweep = new_sweep(arguments, plan.keys, uri, plan.specs[0].tracking.experiment)
        if plan.is_search:
            sweep.search = SearchRecord(objective=plan.specs[0].objective)
        else:
            sweep.trials = len(plan.specs)
        folder = create_folder(plan, sweep)
        with recovery.claiming(folder):
            for number, spec in enumerate([] if plan.is_search else plan.specs):
                folder.trial(number).write_config(spec.as_config())
            if protocol:
                write_record(folder.protocol_file, protocol)
            provenance.store_yaml(plan.composer.used_files, folder)
            resumed = source.fill(folder, sweep) if source else []
            launch = partial(_launch, plan, sweep, display)
            own = None if plan.has_plugin_launcher else children
            work = Workload(launch, uri, own, resumed, _has_free_core(plan.specs))
            return run_sweep(folder, sweep, work, display, started)


def _launch(plan: Plan, sweep: Sweep, display: Display, trial_runner: TrialRunner) -> None:
    with Multirun(plan, trial_runner.folder.path) as multirun:
        launcher = choose_launcher(plan.specs[0], trial_runner, display.warn, multirun)
        if plan.is_search:
            Search(multirun, trial_runner.folder, sweep, launcher, {}).run(display.warn)
        else:
            launcher.launch(plan.in_running_order())
            if plan.specs[0].repeats == "auto":
                repeat_undecided(trial_runner.folder, sweep, launcher, display.warn, plan.trials)


def new_sweep(arguments: Sequence[str], keys: list[str], tracking_uri: str | None, experiment: str) -> Sweep:
    return Sweep(
        name=new_sweep_name(),
        arguments=[hide_secrets(argument) for argument in arguments],
        started=time.time(),
        keys=keys,
        trials=None,
        tracking_uri=tracking_uri and hide_secrets(tracking_uri),
        experiment=experiment,
    )


@contextmanager
def preparing(specs: Sequence[Spec], display: Display, is_local: bool) -> Iterator[Children]:
    """Fetch the data and import the slow libraries, while a child process imports torch."""
    if any(spec.launcher == "slurm" for spec in specs):
        request.check(specs)
    with closing(Children(is_local, imports_for(specs))) as children, staying_awake():
        if specs:
            children.expect(environment_for(specs[0]))
        for sentence in preflight.fetch_data(specs, display.downloading, display.decoding):
            display.warn(sentence)
        for preview in tokenizing.tokenize(specs, children):
            display.show_sample(preview)
        importlib.import_module("runner.tracking.mirror")
        if specs and not is_remote(specs[0].tracking.uri):
            with suppress(ImportError):  # Connecting will say what to install.
                importlib.import_module("runner.tracking.database")
        if not _has_free_core(specs):
            _load_report_libraries()
        yield children


def _has_free_core(specs: Sequence[Spec]) -> bool:
    return all(leaves_a_core_free(spec.device) for spec in specs)


def _load_report_libraries(*further: str) -> None:
    with suppress(Exception):  # If Jinja or plotly is broken, writing the report will say so.
        for module in ("runner.analysis.report.page", *further):
            importlib.import_module(module)
        importlib.import_module("runner.analysis.report.library").packed_plotly()


def run_sweep(folder: SweepFolder, sweep: Sweep, work: Workload, display: Display, started: float) -> Outcome:
    """Run the work in a folder that this process has claimed, and summarise all the trials in it."""
    from runner.tracking.mirror import Mirror

    sweep.status = "running"
    folder.write(sweep)  # From here on, `resume` can take over.
    mirror = Mirror(folder, sweep, work.tracking_uri)
    patches = provenance.uncommitted_changes()
    try:
        _run_trials(folder, sweep, work, display, mirror)
        provenance.store_diff(patches, folder)
        return _summarise(folder, sweep, mirror, started)
    except StorageError as error:
        error.add_note(f"Finished trials are whole. To go on: {format_command(['resume', folder.argument])}")
        raise


def _run_trials(
    folder: SweepFolder, sweep: Sweep, work: Workload, display: Display, mirror: "Mirror"
) -> None:
    old = {trial.number for trial in folder.trials() if trial.has_started or trial.result_file.exists()}

    def announce() -> None:
        mirror.announce(display.show_link)
        if work.has_free_core:
            _load_report_libraries("scipy.special")

    # A server does the work of tracking elsewhere, and no trial waits for the network.
    patience = 0 if is_remote(work.tracking_uri) else _TRACKING_SECONDS
    tracker = Watcher(folder, mirror, _TRACKING_SECONDS, work.resumed, announce, patience)
    try:
        if not work.has_free_core and mirror.connect_if_local():
            tracker.catch_up()
        with (
            announcing(folder.path),
            display.following(sweep) as screen,
            tracker,
            Watcher(folder, screen, _DISPLAY_SECONDS, ignored=old) as viewer,
        ):
            work.launch(TrialRunner(folder, work.children, [tracker, viewer] if work.children else []))
            if work.children:
                work.children.dismiss()
        sweep.status = "finished"
    except KeyboardInterrupt:
        sweep.status = "interrupted"
        recovery.finalize(folder, "The sweep was interrupted.")
        tracker.follow(*work.resumed)
        tracker.catch_up()
    except RequestError:
        sweep.status = "interrupted"
        folder.write(sweep)
        raise
    folder.write(sweep)  # The record must be complete even if the report fails.


def _summarise(folder: SweepFolder, sweep: Sweep, mirror: "Mirror", started: float) -> Outcome:
    notes = []
    comparison = compare([read_sweep(folder)])
    try:
        if protocol := read_record(folder.protocol_file, Protocol):
            sweep.recipe = reproduce(protocol.name, protocol.published, protocol.trials, comparison)
            sweep.verdict = sweep.recipe.verdict
            folder.write(sweep)
            mirror.log_verdict(sweep.recipe)
            comparison = compare([read_sweep(folder)])
    except DamagedError as error:
        notes.append(f"There is no verdict: {error}")
    mirror.log_tuning()
    mirror.log_tags(verdict_tags(comparison))
    if sweep.status == "finished":
        mirror.log_models()
    # The report shows the time so far, since it cannot include the time to write it.
    comparison.sweeps[0].record.wall_seconds = (sweep.wall_seconds or 0) + time.monotonic() - started
    try:
        from runner.analysis.report.page import write_report

        write_report(comparison, folder.report_file)
        mirror.log_report()
    except (Exception, KeyboardInterrupt) as error:
        notes.append(f"The report could not be finished, but the results are whole: {first_line(error)}")
    sweep.wall_seconds = (sweep.wall_seconds or 0) + time.monotonic() - started
    folder.write(sweep)
    return Outcome(folder, sweep, comparison, [*notes, *mirror.remarks(), *_jobs_left(folder, sweep)])


def _jobs_left(folder: SweepFolder, sweep: Sweep) -> Iterator[str]:
    with suppress(queue.QueueError):
        if sweep.status == "interrupted" and (jobs := queue.queued(folder).values()):
            arrays = " ".join(sorted({job.id.partition("_")[0] for job in jobs}))
            yield f"Slurm goes on with the jobs, and `resume` collects them. To end them: scancel {arrays}"
