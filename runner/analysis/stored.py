"""Reads a sweep's folder for the analysis. A trial needs only its result.json."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from runner.analysis.slowdown import slowdown, timed_windows
from runner.common.text import format_command
from runner.errors import RequestError
from runner.records.files import DamagedError, read_record
from runner.records.machine_report import MachineReport
from runner.records.outputs import SweepFolder, TrialFolder
from runner.records.profile import Profile
from runner.records.result import Confusion, Event, Monitor, Result, Sweep, flatten
from runner.records.scores import judged_scores, ranking_score
from runner.records.tuning import Tuning

_MAX_POINTS = 200
# The only setting that a trial fills in itself, so config.yaml and result.json can disagree on it.
SIZE_KEY = "dataset.size"

Curve = list[tuple[float, float]]


@dataclass
class Trial:
    folder: TrialFolder
    result: Result
    # The requested settings, with dotted keys. `result.config` also has the values that the trial filled in.
    settings: dict[str, Any]
    # Curves such as `train/loss` and `val/accuracy` run over steps; the others over seconds.
    curves: dict[str, Curve] = field(default_factory=dict)
    epoch_steps: float | None = None
    slowdown: float | None = None
    profile: Profile | None = None
    damaged_files: list[str] = field(default_factory=list)

    @property
    def number(self) -> int:
        return self.folder.number

    @property
    def image_size(self) -> int | None:
        """The size that was really used, or None if the trial ended before it loaded its data."""
        return flatten(self.result.config).get(SIZE_KEY)

    @property
    def has_borrowed_peak(self) -> bool:
        """On the CPU, a warm process reports the peak memory of an earlier, fresh one."""
        return self.result.warm_start and self.result.environment.device == "cpu"

    @cached_property
    def scores(self) -> dict[str, float | None]:
        """The scores of the weights that the trial is judged by, under names such as `val_rmse`."""
        parts = judged_scores(self.result).items()
        return {f"{part}_{name}": value for part, scores in parts for name, value in scores.items()}

    @cached_property
    def monitor(self) -> Monitor | None:
        """The score that ranks this trial. A stored result of the first release does not name it."""
        if score := ranking_score(self.result):
            return Monitor(name=score.name, higher_is_better=score.higher_is_better)
        return self.result.monitor

    def metric(self, name: str) -> float | None:
        """A score by a name such as `val_rmse`, or else a field of `metrics`. None unless it is finite."""
        value = self.scores.get(name, getattr(self.result.metrics, name, None))
        return value if isinstance(value, int | float) and math.isfinite(value) else None

    def read_confusion(self) -> Confusion | None:
        """Read on demand, because the file can be large and the report shows only a few."""
        with self.skip_if_damaged(self.folder.confusion_file):
            return read_record(self.folder.confusion_file, Confusion)
        return None

    @contextmanager
    def skip_if_damaged(self, file: Path) -> Iterator[None]:
        """Ignore a missing file, and note a damaged one instead of raising."""
        try:
            yield
        except (FileNotFoundError, NotADirectoryError):  # The trials of a machine report have no folder.
            pass
        except (RequestError, OSError, TypeError, ValueError):
            self.damaged_files.append(file.name)


@dataclass(frozen=True)
class StoredSweep:
    folder: SweepFolder
    record: Sweep
    trials: list[Trial]  # Only the trials that have a result.
    unreadable: list[str]  # A message for each file that could not be read.
    tuning: Tuning | None = None
    # What went wrong in the checks of `doctor --report`. None for any other sweep.
    failed_checks: list[str] | None = None

    @property
    def is_machine_report(self) -> bool:
        return self.failed_checks is not None

    @property
    def is_complete(self) -> bool:
        return self.record.status == "finished" and len(self.trials) >= (self.record.trials or 0)


def read_sweep(folder: SweepFolder, with_curves: bool = True) -> StoredSweep:
    try:
        sweep = StoredSweep(folder, folder.read(), [], [])
        try:
            sweep = replace(sweep, tuning=read_record(folder.tuning_file, Tuning))
        except DamagedError as error:
            sweep.unreadable.append(str(error))
        for trial in folder.trials():
            try:
                if result := trial.read_result():
                    sweep.trials.append(_read_trial(trial, result, with_curves))
            except RequestError as error:
                again = f" Or run the trial again: {format_command(['resume', folder.argument])}"
                sweep.unreadable.append(f"{error}{again * isinstance(error, DamagedError)}")
    except OSError as error:
        raise RequestError(f"Cannot read {error.filename}: {error.strerror}. Copy the sweep again.") from None
    return sweep


def read_machine_report(file: Path) -> StoredSweep:
    try:
        report = read_record(file, MachineReport)
    except DamagedError:
        report = None
    except OSError as error:
        raise RequestError(f"Cannot read {file}: {error.strerror}.") from None
    if report is None:
        raise RequestError(f"{file} is not a whole file of `doctor --report`. Give one, or a sweep's folder.")
    folder = SweepFolder(file)
    trials = [
        Trial(folder.trial(number), result, comparable_settings(flatten(result.config)))
        for number, result in enumerate(report.results)
    ]
    return StoredSweep(folder, report.sweep, trials, [], failed_checks=report.failed_checks)


def comparable_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Makes flat settings from before the keys `task` and `mode` existed equal to today's defaults."""
    settings = settings | {"mode": settings.get("mode", "train")}
    if settings.get("task", "auto") != "auto":
        return settings
    return {key: value for key, value in settings.items() if not key.startswith("task.")} | {"task": "auto"}


def _read_trial(folder: TrialFolder, result: Result, with_curves: bool) -> Trial:
    trial = Trial(folder, result, comparable_settings(flatten(result.config)))
    with trial.skip_if_damaged(folder.config_file):
        trial.settings = comparable_settings(flatten(folder.read_config()))
    if not with_curves:
        return trial
    with trial.skip_if_damaged(folder.metrics_file):
        events = folder.read_history()
        trial.curves, trial.slowdown = curves(events), slowdown(timed_windows(events))
        trial.epoch_steps = next((e.values.get("epoch_steps") for e in events if e.kind == "start"), None)
    with trial.skip_if_damaged(folder.profile_file):
        trial.profile = read_record(folder.profile_file, Profile)
    return trial


def curves(events: Sequence[Event]) -> dict[str, Curve]:
    found: dict[str, Curve] = defaultdict(list)
    began = seconds = 0.0
    for event in events:
        if event.kind == "start" or event is events[0]:
            began = event.time - seconds  # Leave out the pause before a resume.
        values = {name: value for name, value in event.values.items() if value is not None}
        seconds = event.time - began
        if event.kind in ("train", "val"):
            for name, value in values.items():
                found[f"{event.kind}/{name}"].append((event.step, value))
        elif event.kind == "memory" and (held := values.get("allocated_bytes", values.get("rss_bytes"))):
            found["memory"].append((seconds, held))
        if event.kind == "memory" and "peak_bytes" in values:
            found["peak_memory"].append((seconds, values["peak_bytes"]))
        for window in timed_windows([event]):
            found["speed"].append((seconds, window.samples / window.seconds))
    return {name: downsample(curve, _MAX_POINTS) for name, curve in found.items()}


def downsample(curve: Curve, max_points: int) -> Curve:
    """Average neighbouring points until at most `max_points` are left."""
    size = math.ceil(len(curve) / max_points)
    if size <= 1:
        return curve
    chunks = (curve[start : start + size] for start in range(0, len(curve), size))
    return [(fmean(x for x, _ in chunk), fmean(y for _, y in chunk)) for chunk in chunks]
