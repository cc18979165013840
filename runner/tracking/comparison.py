"""Puts several sweeps of one store into one view."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from runner.errors import RequestError
from runner.records.outputs import SweepFolder
from runner.records.result import Sweep
from runner.tracking import entries, labels
from runner.tracking.experiment import is_deleted, runs_of, save_view
from runner.tracking.locations import view_key
from runner.tracking.progress import TrackedTrial
from runner.tracking.retries import explain
from runner.tracking.store import open_client
from runner.tracking.view import saved_view


def save_comparison(folders: Sequence[SweepFolder], sweeps: Sequence[Sweep], uri: str | None) -> None:
    """MLflow's filters have no `or`, so the runs get a tag in common. Raises if the store refuses it."""
    tag = view_key(sweeps)
    trials = [trial for pair in zip(folders, sweeps, strict=True) for trial in _read_trials(*pair)]
    names, are_grouped = labels.short_names(sweeps, trials), labels.are_grouped(trials)
    try:
        client = open_client(uri, print)
        for sweep in sweeps:
            for run in runs_of(client, sweep):
                # The tag's value is the table's first column, or else the name of the run's group.
                name, setting = names[sweep.name], run.data.tags.get("setting", run.info.run_name)
                value = entries.text(f"{setting} ({name})" if are_grouped else name)
                if not is_deleted(run) and run.data.tags.get(tag) != value:
                    client.set_tag(run.info.run_id, tag, value, synchronous=True)
        view = saved_view(*sweeps, trials=trials)
        for experiment_id in {str(sweep.experiment_id) for sweep in sweeps}:
            save_view(client, experiment_id, sweeps, view)
    except Exception as error:  # MLflow lets through the errors of SQLAlchemy, requests and the disk.
        raise RequestError(f"MLflow did not take the comparison. {explain(error, uri)}") from None


def _read_trials(folder: SweepFolder, sweep: Sweep) -> Iterator[TrackedTrial]:
    for each in folder.trials():
        with suppress(RequestError, FileNotFoundError):  # A damaged trial has no run either.
            trial = TrackedTrial.read(each, sweep)
            trial.follow(each.read_events()[0])
            yield trial
