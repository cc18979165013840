"""`python -m runner delete SWEEP ...`: remove sweeps together with their MLflow runs."""

import os
import shutil
from collections.abc import Sequence
from contextlib import chdir
from pathlib import Path

from runner.cli.confirmation import is_confirmed
from runner.cli.flags import Parser
from runner.common.text import format_bytes
from runner.errors import RequestError
from runner.records.files import DamagedError, writing
from runner.records.outputs import SweepFolder, enter_project
from runner.records.result import Sweep
from runner.sweep import recovery
from runner.sweep.tidying import files_in, find_unlinked, is_running, size_of
from runner.tracking.locations import stored_uri


def main(arguments: Sequence[str]) -> int:
    parser = Parser("delete", "Remove a sweep's folder, with its results, and its runs in MLflow.")
    parser.add_argument("sweeps", nargs="+", metavar="SWEEP", help="a name or folder")
    parser.add_argument("--keep-runs", action="store_true", help="leave MLflow as it is")
    parser.add_argument("--yes", "-y", action="store_true", help="do not ask")
    flags = parser.parse_intermixed_args(arguments)

    folders = list(dict.fromkeys(map(find_unlinked, flags.sweeps)))
    for folder in folders:
        _check_removable(folder)
    records = {folder: None if flags.keep_runs else _read(folder) for folder in folders}
    for folder, sweep in records.items():
        print(_announcement(folder, sweep))
    if flags.yes or is_confirmed("This cannot be undone. Go on?"):
        for folder, sweep in records.items():
            _delete(folder, sweep)
    return 0


def _announcement(folder: SweepFolder, sweep: Sweep | None) -> str:
    trials, size = len(folder.numbers()), format_bytes(size_of(files_in(folder.path)))
    files = f"all its files ({trials} trial{'s' * (trials != 1)}, {size})"
    runs = f", and its runs in {sweep.tracking_uri or 'MLflow'}" if sweep else ""
    return f"{os.path.relpath(folder.path)}: remove {files}{runs}."


def _check_removable(folder: SweepFolder) -> None:
    if is_running(folder):
        raise RequestError(f"{folder.argument} is still running. Wait for it, or stop it first.")
    if Path.cwd().is_relative_to(folder.path):
        raise RequestError(f"You are inside {folder.path}. Leave it first.")


def _read(folder: SweepFolder) -> Sweep:
    try:
        return folder.read()
    except DamagedError as error:
        raise RequestError(f"{error} To remove only the files, add --keep-runs.") from None


def _delete(folder: SweepFolder, sweep: Sweep | None) -> None:
    """The runs go first, since without the folder nothing says where they are."""
    name, runs = folder.argument, ""
    with recovery.claiming(folder):
        if sweep:
            from runner.tracking.removal import remove_runs  # MLflow is slow to import.

            try:
                with chdir(Path.cwd()):  # This comes back from the sweep's project.
                    enter_project(folder)
                    count = remove_runs(sweep, stored_uri(sweep))
            except RequestError as error:
                raise RequestError(
                    f"{error} {name} was kept. To remove only its files, add --keep-runs."
                ) from None
            runs = f" and {count} run{'s' * (count != 1)}"
        with writing(folder.path):
            shutil.rmtree(folder.path)
    print(f"Removed {name}{runs}.")
