"""Reading a sweep's folder into what the analysis works on. Only result.json must be there."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from runner.analysis.slowdown import slowdown, timed_windows
from runner.common.text import format_command
from runner.errors import RequestError
from runner.records.outputs import DamagedError, SweepFolder, TrialFolder, read_record
from runner.records.profile import Profile
from runner.records.result import Confusion, Event, Result, Sweep, flatten
from runner.records.tuning import Tuning

_MAX_POINTS = 200
# The one setting that a trial fills in, so that config.yaml and result.json can disagree on it.
SIZE = "dataset.size"

Curve = list[tuple[float, float]]


@dataclass
class Trial:
    folder: TrialFolder
    result: Result
    # As asked for, with dotted keys. The result's own copy gains values as far as the trial gets.
    settings: dict[str, Any]
    # Such as `train/loss` and `val/accuracy` by step, and `speed` and `memory` by seconds.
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
        """As it was used, if the trial got as far as its data."""
        return flatten(self.result.config).get(SIZE)

    def read_confusion(self) -> Confusion | None:
        """On demand: with many classes it is large, and few are shown."""
        with self.tolerating(self.folder.confusion_file):
            return read_record(self.folder.confusion_file, Confusion)
        return None

    @contextmanager
    def tolerating(self, file: Path) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass
        except (RequestError, OSError, TypeError, ValueError):
            self.damaged_files.append(file.name)


@dataclass(frozen=True)
class StoredSweep:
    folder: SweepFolder
    record: Sweep
    trials: list[Trial]  # those with a result
    unreadable: list[str]  # why others were left out
    tuning: Tuning | None = None


def read_sweep(folder: SweepFolder) -> StoredSweep:
    try:
        sweep = StoredSweep(folder, folder.read(), [], [])
        try:
            sweep = replace(sweep, tuning=read_record(folder.tuning_file, Tuning))
        except DamagedError as error:
            sweep.unreadable.append(str(error))
        for trial in folder.trials():
            try:
                if result := trial.read_result():
                    sweep.trials.append(_read_trial(trial, result))
            except RequestError as error:
                again = f" Or run the trial again: {format_command(['resume', folder.argument])}"
                sweep.unreadable.append(f"{error}{again * isinstance(error, DamagedError)}")
    except OSError as error:
        raise RequestError(f"Cannot read {error.filename}: {error.strerror}. Copy the sweep again.") from None
    return sweep


def _read_trial(folder: TrialFolder, result: Result) -> Trial:
    trial = Trial(folder, result, flatten(result.config))
    with trial.tolerating(folder.config_file):
        trial.settings = flatten(folder.read_config())
    with trial.tolerating(folder.metrics_file):
        events = folder.read_history()
        trial.curves, trial.slowdown = curves(events), slowdown(timed_windows(events))
        trial.epoch_steps = next((e.values.get("epoch_steps") for e in events if e.kind == "start"), None)
    with trial.tolerating(folder.profile_file):
        trial.profile = read_record(folder.profile_file, Profile)
    return trial


def curves(events: Sequence[Event]) -> dict[str, Curve]:
    found: dict[str, Curve] = defaultdict(list)
    began = seconds = 0.0
    for event in events:
        if event.kind == "start" or event is events[0]:
            began = event.time - seconds  # without the pause before a resumption
        values = {name: value for name, value in event.values.items() if value is not None}
        seconds = event.time - began
        if event.kind in ("train", "val"):
            for name, value in values.items():
                found[f"{event.kind}/{name}"].append((event.step, value))
        elif event.kind == "memory" and (held := values.get("allocated_bytes", values.get("rss_bytes"))):
            found["memory"].append((seconds, held))
        for window in timed_windows([event]):
            found["speed"].append((seconds, window.samples / window.seconds))
    return {name: thinned(curve, _MAX_POINTS) for name, curve in found.items()}


def thinned(curve: Curve, most: int) -> Curve:
    """At most so many points, each the mean of its neighbours."""
    size = -(-len(curve) // most)
    if size <= 1:
        return curve
    chunks = (curve[start : start + size] for start in range(0, len(curve), size))
    return [(fmean(x for x, _ in chunk), fmean(y for _, y in chunk)) for chunk in chunks]
