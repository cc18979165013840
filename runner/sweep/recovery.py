"""Putting in order what a killed sweep left behind, and bringing MLflow up to the files."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from runner.common.locks import HeldError, holding, is_held
from runner.common.text import format_command
from runner.errors import RequestError
from runner.records.outputs import MARKER, OUTPUTS, SweepFolder, remove_scratch_files, writing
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
    """Only one process works in a sweep's folder at a time."""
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
    """Give a result to every trial that began and has nobody left to end it."""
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
    """Yields a sentence for each sweep in outputs/ whose process had died."""
    if is_follower():
        return
    for marker in sorted(OUTPUTS.glob(f"*/{MARKER}")):
        folder = SweepFolder(marker.parent.resolve())
        # A sweep that is running, read-only or damaged is no reason to fail the command at hand.
        with suppress(HeldError, OSError, RequestError), holding(marker, wait_seconds=0):
            sweep = folder.read()
            finalize(folder)
            remove_scratch_files(folder.path)
            if sweep.status == "running":
                sweep.status = "interrupted"
                folder.write(sweep)
                yield f"{sweep.name} was cut short. To go on: {format_command(['resume', folder.argument])}"
            if is_remote(sweep.tracking_uri):  # The command at hand must not wait for a server.
                yield f"To bring its MLflow runs up to date: {format_command(['sync', folder.argument])}"
            else:
                yield from sync(folder, stored_uri(sweep)).remarks()


def sync(folder: SweepFolder, uri: str | None) -> "Mirror":
    """Give MLflow whatever it lacks of a sweep that is not running."""
    from runner.tracking.mirror import Mirror  # Late: most commands find nothing abandoned.

    sweep = folder.read()
    mirror = Mirror(folder, sweep, uri)
    mirror.connect()
    watcher = Watcher(folder, mirror)
    watcher.catch_up()
    mirror.notes += watcher.unreadable.values()
    if sweep.recipe:
        mirror.log_verdict(sweep.recipe)
    mirror.log_tuning()
    mirror.log_report()
    return mirror
