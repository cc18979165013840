"""Cleans up after a sweep that was killed, and brings MLflow up to date with its files."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from runner.analysis.comparison import compare
from runner.analysis.formats import verdict_tags
from runner.analysis.stored import read_sweep
from runner.common.locks import HeldError, holding, is_held
from runner.common.text import format_command
from runner.errors import RequestError
from runner.records.files import remove_scratch_files, writing
from runner.records.outputs import MARKER, OUTPUTS, SweepFolder
from runner.spec.torchrun import is_follower
from runner.sweep.conclusion import conclude
from runner.sweep.launchers.slurm import queue
from runner.sweep.watcher import Watcher
from runner.tracking.locations import is_remote, stored_uri

if TYPE_CHECKING:
    from runner.tracking.mirror import Mirror

_KILLED = "The sweep's own process was killed."


@contextmanager
def claiming(folder: SweepFolder) -> Iterator[None]:
    """Lock a sweep's folder, so that only one command works in it at a time."""
    with ExitStack() as claim:
        try:
            with writing(folder.path):
                claim.enter_context(holding(folder.marker))
        except HeldError:
            raise RequestError(
                f"{folder.argument} is still running. Wait for it, or stop it first."
            ) from None
        yield


def finalize(folder: SweepFolder, reason: str = _KILLED) -> None:
    """Write a result for every trial that started and whose process is gone."""
    try:
        on_slurm = queue.queued(folder)
    except queue.QueueError:
        return  # Any of them may still be running.
    for trial in folder.trials():
        if trial.has_started and trial.number not in on_slurm and not is_held(trial.marker):
            if not trial.result_file.exists():
                # Without a config, there is nothing to record.
                with suppress(RequestError, FileNotFoundError):
                    conclude(trial, trial.read_config(), ("interrupted", reason))
            remove_scratch_files(trial.path)
            trial.draft_file.unlink(missing_ok=True)
            trial.marker.unlink(missing_ok=True)


def close_abandoned() -> Iterator[str]:
    """Clean up each sweep in outputs/ whose command has died, and yield messages about it."""
    if is_follower():
        return
    for marker in sorted(OUTPUTS.glob(f"*/{MARKER}")):
        folder = SweepFolder(marker.parent.resolve())
        # A sweep that is running, read-only or damaged is no reason to fail the current command.
        with suppress(HeldError, OSError, RequestError), holding(marker, wait_seconds=0):
            sweep = folder.read()
            finalize(folder)
            remove_scratch_files(folder.path)
            if sweep.status == "running":
                sweep.status = "interrupted"
                folder.write(sweep)
                yield f"{sweep.title} was cut short. To go on: {format_command(['resume', folder.argument])}"
            if is_remote(sweep.tracking_uri):  # The current command must not wait for a server.
                yield f"To bring its MLflow runs up to date: {format_command(['sync', folder.argument])}"
            else:
                yield from sync(folder, stored_uri(sweep)).remarks()


def sync(folder: SweepFolder, uri: str | None) -> "Mirror":
    """Log whatever MLflow lacks of a sweep that is not running."""
    from runner.tracking.mirror import Mirror  # MLflow is slow to import, and most commands never get here.

    sweep = folder.read()
    mirror = Mirror(folder, sweep, uri)
    mirror.connect()
    watcher = Watcher(folder, mirror)
    watcher.catch_up()
    mirror.notes += watcher.unreadable.values()
    if sweep.recipe:
        mirror.log_verdict(sweep.recipe)
    mirror.log_tuning()
    mirror.log_tags(verdict_tags(compare([read_sweep(folder, with_curves=False)])))
    mirror.log_report()
    return mirror
