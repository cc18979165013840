"""The states that finished trials keep for `continue`: bounding their disk, and starting a trial from one."""

import math
import shutil
from contextlib import suppress
from pathlib import Path

from runner.errors import RequestError
from runner.records.files import link_or_copy, writing
from runner.records.outputs import SweepFolder, TrialFolder
from runner.records.scores import ranking_score


def files_of(trial: TrialFolder) -> list[Path]:
    if trial.state_dir.is_symlink():
        return []
    return [*trial.state_dir.glob(trial.resume_file.name), *trial.state_dir.glob("stash-*.pt")]


def all_fit(folder: SweepFolder, max_bytes: int) -> bool:
    """Far quicker than ranking them, which reads every result."""
    with suppress(OSError):
        return sum(file.stat().st_size for file in folder.path.glob("*/state/*")) <= max_bytes
    return False


def keep_best(folder: SweepFolder, max_bytes: int) -> None:
    """Remove the states of the worst trials until the rest fit. Trials that still run are left alone."""
    ranked = []
    for trial in (TrialFolder(state.parent) for state in folder.path.glob("*/state")):
        with suppress(RequestError, OSError):  # Another trial's supervisor may be removing it.
            if result := trial.read_result():
                score = ranking_score(result)
                size = sum(file.stat().st_size for file in files_of(trial))
                cost = score.cost if score else math.inf
                ranked.append((cost, trial.number, size if result.status == "ok" else math.inf))
    room: float = max_bytes
    for _, number, needed in sorted(ranked):
        if needed <= room:
            room -= needed
        else:
            shutil.rmtree(folder.trial(number).state_dir, ignore_errors=True)


def start_from(finished: TrialFolder, new: TrialFolder) -> None:
    """The new trial then looks like one that was stopped after the finished one's last step."""
    with writing(new.path):
        for file in files_of(finished):
            link_or_copy(file, new.path / file.name)
        if finished.metrics_file.exists():
            shutil.copyfile(finished.metrics_file, new.metrics_file)
