"""Finds what `clean` may remove, and measures what is stored. Nothing here follows a symbolic link."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from runner.analysis.comparison import compare
from runner.analysis.ranking import rankings
from runner.analysis.stored import read_sweep
from runner.common.locks import is_held
from runner.errors import RequestError
from runner.records.outputs import OUTPUTS, SweepFolder, TrialFolder
from runner.records.result import flatten
from runner.sweep import final_states
from runner.sweep.conclusion import is_unfinished
from runner.sweep.launchers.slurm import queue


@dataclass
class Cleaning:
    """What `clean` would do with one sweep."""

    folder: SweepFolder
    files: list[Path] = field(default_factory=list)
    # What it keeps, and why.
    kept: str | None = None


def find_unlinked(name: str) -> SweepFolder:
    """The sweep of this name, unless a link leads to it from here or from outputs/."""
    folder = SweepFolder.find(name)
    is_direct = folder.path.parent == OUTPUTS.resolve() or Path(name).resolve() == folder.path
    if not is_direct or any(map(os.path.islink, (Path(name), OUTPUTS / name))):
        raise RequestError(f"{name} is a link, and nothing is removed through one. Give {folder.path}.")
    return folder


def size_of(files: Iterable[Path]) -> int:
    """A file with two names, as best.pt often is, counts once."""
    sizes = {}
    for file in files:
        with suppress(OSError):  # A running trial replaces its files.
            found = file.lstat()
            sizes[found.st_dev, found.st_ino] = found.st_size
    return sum(sizes.values())


def files_in(folder: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)


def is_running(folder: SweepFolder) -> bool:
    if is_held(folder.marker) or any(is_held(trial.marker) for trial in folder.trials()):
        return True
    try:
        return bool(queue.queued(folder))
    except queue.QueueError:
        return True


def can_be_resumed(folder: SweepFolder) -> bool:
    # `tune` expects some probes to time out, and does not run them again.
    has_trials_left = not folder.tuning_file.exists() and any(map(is_unfinished, folder.trials()))
    return has_trials_left or folder.read().status != "finished"


def weights_of(trial: TrialFolder) -> list[Path]:
    """Only the names that a trial itself writes."""
    models = (trial.checkpoint_file, trial.best_file)
    files = [*models, trial.task_file, trial.best_task_file, trial.resume_file]
    files += [file.with_suffix(".weights.h5") for file in models]  # Those of Keras.
    files += [file for file in trial.path.glob("stash-*.pt") if file.stem.removeprefix("stash-").isdecimal()]
    return [] if trial.path.is_symlink() else _plain(files + final_states.files_of(trial))


def plan_cleaning(folders: Sequence[SweepFolder], keep_best: bool) -> list[Cleaning]:
    needed = _starting_weights()
    plans = [_plan(folder, keep_best) for folder in folders]
    for plan in plans:
        if any(file in needed for file in plan.files):
            plan.files = [file for file in plan.files if file not in needed]
            plan.kept = ", and ".join(
                filter(None, [plan.kept, "weights that an unfinished sweep starts from"])
            )
    return plans


def cached_files(data_dirs: Iterable[Path]) -> list[Path]:
    """Decoded data, which is made again when it is needed. A running trial keeps what it has open."""
    from runner.data.sources.cache import FOLDER  # Imported here because it loads NumPy.

    folders = dict.fromkeys(parent.resolve() / FOLDER for parent in [*data_dirs, OUTPUTS])
    return _plain(
        file for folder in folders if not folder.is_symlink() for file in folder.glob("[!.]*.samples")
    )


def stored_values(folder: SweepFolder, key: str) -> Iterator[str]:
    for trial in folder.trials():
        with suppress(RequestError, OSError):
            if isinstance(value := flatten(trial.read_config()).get(key), str):
                yield value


def _plan(folder: SweepFolder, keep_best: bool) -> Cleaning:
    try:
        if is_running(folder):
            return Cleaning(folder, kept="everything, since it is running")
        if can_be_resumed(folder):
            return Cleaning(folder, kept="everything, since it can be resumed")
        found = rankings(compare([read_sweep(folder, with_curves=False)])) if keep_best else []
    except RequestError:
        return Cleaning(folder, kept="everything, since its record cannot be read")
    best = [ranking.best_trial.number for ranking in found if weights_of(ranking.best_trial.folder)]
    files = [file for trial in folder.trials() if trial.number not in best for file in weights_of(trial)]
    kept = f"the best weights, of {' and '.join(f'#{number}' for number in best)}" if best else None
    return Cleaning(folder, files, kept)


def _starting_weights() -> set[Path]:
    """The files that sweeps which may still train name as `model.pretrained`."""
    found: set[Path] = set()
    for folder in SweepFolder.stored():
        with suppress(RequestError):
            if can_be_resumed(folder):
                found |= {Path(value).resolve() for value in stored_values(folder, "model.pretrained")}
    return found


def _plain(files: Iterable[Path]) -> list[Path]:
    return [file for file in files if file.is_file() and not file.is_symlink()]
