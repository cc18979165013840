"""Groups trials into one row per setting, and finds the keys in which the rows differ."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from string import ascii_uppercase

from runner.analysis.judge import Judge, Verdict
from runner.analysis.row import FOLD_KEY, Row
from runner.analysis.stored import SIZE_KEY, StoredSweep, Trial
from runner.analysis.twins import changed_throughout, find_twins
from runner.records.result import spell
from runner.records.tuning import Tuning
from runner.spec import GROUPS
from runner.spec.repeats import DEFAULT_MARGIN

__all__ = ["Comparison", "Row", "compare", "letter"]

# These keys do not affect what is measured, so a difference in them gets no column.
_IGNORED_KEYS = (
    "data_dir",
    "dataset.download.",
    "keras.python",
    "tracking.",
    "repeats",
    "max_repeats",
    "margin",
    "timeout",
    "stall_timeout",
    "checkpoint_every",
    "state_limit",
    "objective",
    "metrics",
    "launcher",
    "slurm.",
)


@dataclass(frozen=True)
class Comparison:
    sweeps: list[StoredSweep]
    rows: list[Row]
    keys: list[str]
    # The smallest difference that matters, as a share.
    margin: float = DEFAULT_MARGIN

    @cached_property
    def baseline(self) -> Row | None:
        """The first row that has a speed, from a quiet machine if there is one."""
        return min((row for row in self.rows if row.speed), key=lambda row: row.is_busy, default=None)

    @cached_property
    def twins(self) -> dict[Row, Row]:
        """For the rows of later sweeps, the row of the first sweep that has the same settings."""
        before, *later = map(self.rows_of, self.sweeps)
        pairs = (find_twins(before, after, self.keys) for after in later if before and after)
        return {row: twin for found in pairs for row, twin in found.items()}

    @cached_property
    def near_twins(self) -> dict[Row, Row]:
        """For a sweep that changes a setting throughout, such as the device: the twins in all else."""
        before, *later = map(self.rows_of, self.sweeps)
        found: dict[Row, Row] = {}
        for after in later:
            if before and after and before[0].mode == after[0].mode and self.twins.keys().isdisjoint(after):
                changed = changed_throughout(before, after, self.keys)
                found |= find_twins(before, after, [key for key in self.keys if key not in changed])
        return found

    def reference(self, row: Row) -> Row | None:
        """What a row's speed is judged against: the baseline or, among several sweeps, its twin."""
        if len(self.sweeps) == 1:
            return self.baseline
        if row.sweep is self.sweeps[0]:
            return row if row.speed else None
        return self.twins.get(row) or self.near_twins.get(row)

    @cached_property
    def judge(self) -> Judge:
        judged = [row for row in self.rows if row.ok_trials and self.reference(row) not in (None, row)]
        return Judge(self.rows, self.margin, len(judged))

    @cached_property
    def speed_verdicts(self) -> dict[Row, Verdict]:
        """Against each row's reference, for the rows that have a verdict."""
        return {row: found for row in self.rows if (found := self.judge.speed(row, self.reference(row)))}

    @cached_property
    def score_verdicts(self) -> dict[Row, Verdict]:
        return {row: found for row in self.rows if (found := self.judge.score(row, self.reference(row)))}

    @cached_property
    def assumes_equal_noise(self) -> bool:
        return any(self.judge.assumes_equal_noise(row, self.reference(row)) for row in self.speed_verdicts)

    def rows_of(self, sweep: StoredSweep) -> list[Row]:
        return [row for row in self.rows if row.sweep is sweep]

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
    def eligible_by_mode(self) -> list[list[Row]]:
        modes = dict.fromkeys(row.mode for row in self.eligible_rows)
        return [[row for row in self.eligible_rows if row.mode == mode] for mode in modes]

    @cached_property
    def main_scores(self) -> list[str]:
        """The scores that rank the rows, and then those that `metrics` or `objective` asked for."""
        trials = [trial for row in self.rows for trial in row.ok_trials]
        monitors = [trial.monitor.name for trial in trials if trial.monitor]
        return list(dict.fromkeys([*monitors, *(name for trial in trials for name in _asked_for(trial))]))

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


def compare(sweeps: Sequence[StoredSweep], margin: float | None = None) -> Comparison:
    """Sweeps are never pooled: the same setting, before and after a change, is two rows.

    Without a `margin`, that of the first sweep holds.
    """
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
    pooled = {"seed", FOLD_KEY} - set(differing)
    swept = [key for key in swept if key not in pooled and any(key in row.settings for row in rows)]
    if margin is None:
        margin = rows[0].settings.get("margin", DEFAULT_MARGIN) if rows else DEFAULT_MARGIN
    return Comparison(list(sweeps), rows, list(dict.fromkeys([*swept, *differing])), margin)


def letter(index: int) -> str:
    """A to Z, then AA, AB and so on, like a spreadsheet's columns."""
    before, last = divmod(index, len(ascii_uppercase))
    return (letter(before - 1) if before else "") + ascii_uppercase[last]


def _rows(sweep: StoredSweep, letter: str) -> list[Row]:
    rows = [Row.of(sweep, letter, trials) for trials in _group_trials(sweep)]
    # `auto` means another device on another machine, so show the device that was used.
    # If `device` is swept, keep `auto`, or its row would look like the row of that device.
    used = next(filter(None, (trial.result.environment.device for trial in sweep.trials)), None)
    for row in rows:
        if used and row.settings.get("device") == "auto" and "device" not in sweep.record.keys:
            row.settings["device"] = used
    return rows


def _asked_for(trial: Trial) -> Iterator[str]:
    asked = list(trial.result.config.get("metrics") or ())
    if (objective := str(trial.settings.get("objective"))) != "loss":  # That is the default, and no request.
        asked.append(objective.rpartition(":")[2])
    scores = [name.removeprefix("val_") for name in trial.scores if name.startswith("val_")]
    for metric in asked:
        if isinstance(metric, dict):  # The user's own metric has a score for each key that it returns.
            yield from (name for name in scores if f"{name}_".startswith(f"{metric.get('name')}_"))
        elif metric in scores:
            yield metric


def _group_trials(sweep: StoredSweep) -> list[list[Trial]]:
    """Trials that differ only in their seed or their fold are samples of one setting."""

    known = _keys_of_every_version(sweep)

    def requested(trial: Trial) -> str:
        # What `resume` changed, such as the timeout, does not make another setting of the later repeats.
        ignored = ["seed", *(key for key in sweep.record.changes if key not in sweep.record.keys)]
        ignored += [FOLD_KEY] if trial.settings.get("folds") else []
        ignored += [] if SIZE_KEY in sweep.record.keys else [SIZE_KEY]
        return repr([None if key in ignored else trial.settings.get(key) for key in known])

    # A trial that failed before it knew its image size belongs with the repeats that got further.
    sizes = {requested(trial): trial.image_size for trial in sweep.trials if trial.image_size}
    groups: dict[object, list[Trial]] = defaultdict(list)
    for trial in sweep.trials:
        setting = requested(trial), trial.image_size or sizes.get(requested(trial))
        groups[trial.number if sweep.tuning else setting].append(trial)
    return list(groups.values())


def _keys_of_every_version(sweep: StoredSweep) -> list[str]:
    """`resume` and `extend` may add trials with keys that the first ones' version did not have yet."""
    fewest = min((len(trial.result.config) for trial in sweep.trials), default=0)
    oldest = {key for trial in sweep.trials if len(trial.result.config) == fewest for key in trial.settings}
    # A swept key such as `hooks` has its values in the keys below it.
    below = tuple(f"{key}." for key in sweep.record.keys if key not in GROUPS)
    swept = {key for trial in sweep.trials for key in trial.settings if key.startswith(below)}
    return list({*oldest, *sweep.record.keys, *swept})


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
