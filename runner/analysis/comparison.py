"""Groups trials into one row per setting, and finds the keys in which the rows differ."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from string import ascii_uppercase
from typing import Any

from runner.analysis.statistics import Estimate, Verdict, estimate, verdict
from runner.analysis.stored import SIZE_KEY, StoredSweep, Trial, main_score
from runner.records.result import Status, spell
from runner.records.tuning import Tuning
from runner.spec import GROUPS

# These keys do not affect what is measured, so a difference in them gets no column.
_IGNORED_KEYS = (
    "data_dir",
    "dataset.download.",
    "keras.python",
    "tracking.",
    "repeats",
    "timeout",
    "stall_timeout",
    "checkpoint_every",
    "objective",
    "launcher",
    "slurm.",
)


@dataclass(eq=False)
class Row:
    """The trials of one setting in one sweep. Its metrics come from the trials that ended `ok`."""

    sweep: StoredSweep
    letter: str  # Names the sweep if several are compared, and is empty otherwise.
    settings: dict[str, Any]
    trials: list[Trial]

    @property
    def label(self) -> str:
        return f"{self.letter}{self.trials[0].number}"

    @property
    def ok_trials(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.result.status == "ok"]

    @property
    def status(self) -> Status:
        return "ok" if self.ok_trials else self.trials[0].result.status

    @property
    def failed_check(self) -> bool:
        return any(trial.result.verified is False for trial in self.trials)

    @property
    def learned(self) -> bool | None:
        known = [trial.result.learned for trial in self.ok_trials if trial.result.learned is not None]
        return any(known) if known else None

    @property
    def target(self) -> float | None:
        return self.settings.get("target_accuracy")

    @property
    def reached_target(self) -> bool | None:
        """Whether every `ok` trial reached the target. None without a target or without an `ok` trial."""
        if self.target is None or not self.ok_trials:
            return None
        return all(trial.result.metrics.time_to_target_seconds is not None for trial in self.ok_trials)

    @property
    def image_size(self) -> int | None:
        return next(filter(None, (trial.image_size for trial in self.trials)), None)

    @property
    def memory_is_lower_bound(self) -> bool:
        return any(trial.result.memory_is_lower_bound for trial in self.ok_trials)

    @property
    def reasons(self) -> list[str]:
        return list(dict.fromkeys(trial.result.reason for trial in self.trials if trial.result.reason))

    @cached_property
    def speed(self) -> Estimate | None:
        return self.metric("samples_per_second")

    def metric(self, name: str) -> Estimate | None:
        return estimate([value for trial in self.ok_trials if (value := trial.metric(name)) is not None])

    def value(self, key: str) -> str:
        value = self.settings.get(key, "-")
        # A search samples floats with 17 digits, which are too long for a table.
        return f"{value:.5g}" if isinstance(value, float) and len(repr(value)) > 12 else spell(value)

    def describe(self, keys: Sequence[str]) -> str:
        return " ".join(f"{key}={self.value(key)}" for key in keys if key in self.settings)

    def ratio_to(self, other: "Row | None") -> float | None:
        if other and self.speed and other.speed and other.speed.mean:
            return self.speed.mean / other.speed.mean
        return None

    def verdict_against(self, other: "Row | None") -> Verdict | None:
        if other and other is not self and self.speed and other.speed:
            return verdict(self.speed, other.speed)
        return None


@dataclass(frozen=True)
class Comparison:
    sweeps: list[StoredSweep]
    rows: list[Row]
    keys: list[str]

    @cached_property
    def baseline(self) -> Row | None:
        """The first row that has a speed."""
        return next((row for row in self.rows if row.speed), None)

    @cached_property
    def is_repeated(self) -> bool:
        return any(row.speed and row.speed.count > 1 for row in self.rows)

    @cached_property
    def eligible_rows(self) -> list[Row]:
        """The rows that can be named best: verified or unchecked, and not at chance if another learned."""
        valid = [row for row in self.rows if row.status == "ok" and not row.failed_check]
        any_learned = any(row.learned for row in valid)
        return [row for row in valid if not (any_learned and row.learned is False)]

    @cached_property
    def main_scores(self) -> list[str]:
        """The scores that stand in for accuracy, for the rows that have none."""
        scores = (main_score(trial.result) for row in self.rows for trial in row.ok_trials)
        return list(dict.fromkeys(name for name, _ in filter(None, scores)))

    @property
    def trials(self) -> list[Trial]:
        return [trial for sweep in self.sweeps for trial in sweep.trials]

    @property
    def tuning(self) -> Tuning | None:
        """What `tune` found, if these are the trials of one search."""
        return self.sweeps[0].tuning if len(self.sweeps) == 1 else None

    def sweep_name(self, sweep: StoredSweep) -> str:
        """The name of the sweep's folder, or its full path if two folders have the same name."""
        path = sweep.folder.path
        same_name = sum(other.folder.path.name == path.name for other in self.sweeps)
        return path.name if same_name == 1 else str(path)

    def name(self, row: Row) -> str:
        """How a sentence refers to a row."""
        setting = row.describe(self.keys) or row.value("model")
        return f"{setting} ({row.letter})" if row.letter else setting


def compare(sweeps: Sequence[StoredSweep]) -> Comparison:
    """Sweeps are never pooled: the same setting, before and after a change, is two rows."""
    several = len(sweeps) > 1
    rows = [row for n, sweep in enumerate(sweeps) for row in _rows(sweep, letter(n) if several else "")]
    swept = [key for sweep in sweeps for key in sweep.record.keys]
    # The trials of `tune` also differ in their length, which is not worth a column.
    differing = [] if not several and sweeps[0].tuning else _differing_keys(rows)
    if SIZE_KEY in differing and (several or SIZE_KEY not in swept):
        for row in rows:
            row.settings[SIZE_KEY] = row.image_size
    if several:
        swept = [key for key in swept if len({row.value(key) for row in rows}) > 1]
    swept = [key for key in swept if any(key in row.settings for row in rows)]
    return Comparison(list(sweeps), rows, list(dict.fromkeys([*swept, *differing])))


def letter(index: int) -> str:
    """A to Z, then AA, AB and so on, like a spreadsheet's columns."""
    before, last = divmod(index, len(ascii_uppercase))
    return (letter(before - 1) if before else "") + ascii_uppercase[last]


def _rows(sweep: StoredSweep, letter: str) -> list[Row]:
    rows = [Row(sweep, letter, dict(trials[0].settings), trials) for trials in _group_repeats(sweep)]
    # `auto` means another device on another machine, so show the device that was used.
    # If `device` is swept, keep `auto`, or its row would look like the row of that device.
    used = next(filter(None, (trial.result.environment.device for trial in sweep.trials)), None)
    for row in rows:
        if used and row.settings.get("device") == "auto" and "device" not in sweep.record.keys:
            row.settings["device"] = used
    return rows


def _group_repeats(sweep: StoredSweep) -> list[list[Trial]]:
    def requested(trial: Trial) -> str:
        settings = trial.settings if SIZE_KEY in sweep.record.keys else trial.settings | {SIZE_KEY: None}
        return repr(sorted(settings.items()))

    # A trial that failed before it knew its image size belongs with the repeats that got further.
    sizes = {requested(trial): trial.image_size for trial in sweep.trials if trial.image_size}
    groups: dict[object, list[Trial]] = defaultdict(list)
    for trial in sweep.trials:
        setting = requested(trial), trial.image_size or sizes.get(requested(trial))
        groups[trial.number if sweep.tuning else setting].append(trial)
    return list(groups.values())


def _differing_keys(rows: Sequence[Row]) -> list[str]:
    every_key = dict.fromkeys(key for row in rows for key in row.settings)
    return [key for key in every_key if not key.startswith(_IGNORED_KEYS) and _differs(key, rows)]


def _differs(key: str, rows: Sequence[Row]) -> bool:
    if key == SIZE_KEY:
        return _sizes_differ(rows)
    group, dot, _ = key.partition(".")
    if not (dot and group in GROUPS):
        # A key that one version of runner lacks is no difference.
        return len({spell(row.settings[key]) for row in rows if key in row.settings}) > 1
    # An argument such as `model.hidden` counts only if it differs between rows with the same model.
    choices = {row.value(group) for row in rows}
    return len({(row.value(group), spell(row.settings.get(key))) for row in rows}) > len(choices)


def _sizes_differ(rows: Sequence[Row]) -> bool:
    """Compares the sizes that were used. Within one sweep, different models may use different sizes."""
    sizes: dict[object, set[int]] = defaultdict(set)
    for row in rows:
        if size := row.image_size:
            sizes[row.value("dataset"), None if row.letter else row.value("model")].add(size)
    return any(len(found) > 1 for found in sizes.values())
