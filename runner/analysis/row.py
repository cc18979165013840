"""The trials of one setting, and their means over repeats, seeds and folds."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from statistics import fmean
from typing import Any

from runner.analysis.statistics import Estimate, Verdict, estimate, fold_estimate, log_estimate, verdict
from runner.analysis.stored import StoredSweep, Trial
from runner.records.result import Monitor, Status, spell

FOLD_KEY = "dataset.fold"
_IS_SCORE = re.compile(r"(val|test|best_val)_(?!samples$)|train_loss$")
_IS_COST = re.compile(r"second|_ms(_|$)|_bytes|joules|watts|ceiling")

# A seed and a fold. Repeats share both, so together they are one sample of what a setting learns.
Draw = tuple[int, int | None]


@dataclass(eq=False)
class Row:
    """The trials of one setting in one sweep. Its metrics come from the trials that ended `ok`."""

    sweep: StoredSweep
    letter: str  # Names the sweep if several are compared, and is empty otherwise.
    settings: dict[str, Any]  # `seed` is a list if the row has several.
    trials: list[Trial]
    _metrics: dict[str, Estimate | None] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, sweep: StoredSweep, letter: str, trials: list[Trial]) -> "Row":
        row = cls(sweep, letter, dict(trials[0].settings), trials)
        if len(row.seeds) > 1:
            row.settings["seed"] = row.seeds
        if row.folds:  # The key `folds` says it all.
            row.settings |= {FOLD_KEY: None, "dataset.folds": None}
        return row

    def where(self, settings: Mapping[str, Any]) -> "Row | None":
        """The part of this row that has these settings."""
        trials = [
            t for t in self.trials if settings.items() <= (self.settings | {"seed": _draw(t)[0]}).items()
        ]
        return Row(self.sweep, self.letter, self.settings | dict(settings), trials) if trials else None

    @property
    def label(self) -> str:
        return f"{self.letter}{self.trials[0].number}"

    @property
    def ok_trials(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.result.status == "ok"]

    @property
    def timed_trials(self) -> list[Trial]:
        """The trials whose timings count. Those from a busy machine do only if there are no others."""
        return [trial for trial in self.ok_trials if not trial.result.busy] or self.ok_trials

    @property
    def is_busy(self) -> bool:
        """Whether all its timings come from a busy machine, so that they cannot be ranked."""
        return any(trial.result.busy for trial in self.timed_trials)

    @property
    def status(self) -> Status:
        return "ok" if self.ok_trials else self.trials[0].result.status

    @property
    def mode(self) -> str:
        """Training and inference are different work, so rows are compared only within a mode."""
        return str(self.settings.get("mode", "train"))

    @cached_property
    def seeds(self) -> list[int]:
        return sorted({_draw(trial)[0] for trial in self.trials})

    @property
    def folds(self) -> int | None:
        """None also for a sweep that was given one fold, as `rerun` of a single trial is."""
        folds: int | None = self.settings.get("folds")
        if folds and FOLD_KEY not in self.sweep.record.keys and len({_draw(t)[1] for t in self.trials}) == 1:
            return None
        return folds

    @cached_property
    def planned_draws(self) -> int:
        return len(self.seeds) * (self.folds or 1)

    @property
    def ok_draws(self) -> int:
        return len(set(map(_draw, self.ok_trials)))

    @property
    def is_whole(self) -> bool:
        """Whether every seed and every fold has a trial that ended `ok`."""
        return self.ok_draws == self.planned_draws

    @cached_property
    def runs(self) -> list[list[Trial]]:
        """The trials of each of its seeds and folds."""
        found: dict[Draw, list[Trial]] = defaultdict(list)
        for trial in self.trials:
            found[_draw(trial)].append(trial)
        return list(found.values())

    @property
    def repeats(self) -> int:
        """How many times every one of its seeds and folds has run."""
        return min(map(len, self.runs))

    @property
    def max_repeats(self) -> int:
        """The budget of `repeats=auto`, or 0 without that."""
        return int(self.settings["max_repeats"]) if self.settings.get("repeats") == "auto" else 0

    def beside(self, other: "Row") -> "Row":
        """`repeats=auto` runs some rows for longer. Only the rounds that both ran in are free of drift."""
        if self.max_repeats and self.sweep is other.sweep and other.repeats < self.repeats:
            return replace(self, trials=[trial for own in self.runs for trial in own[: other.repeats]])
        return self

    @property
    def monitor(self) -> Monitor | None:
        """The validation score that ranks this row, with its direction."""
        return next(filter(None, (trial.monitor for trial in self.ok_trials)), None)

    @cached_property
    def score(self) -> Estimate | None:
        return self.metric(f"val_{self.monitor.name}") if self.monitor else None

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
        if name not in self._metrics:
            self._metrics[name] = self._estimate(name)
        return self._metrics[name]

    def _estimate(self, name: str) -> Estimate | None:
        """A score's samples are the seeds or folds, if there are several. Otherwise they are processes."""
        if _IS_SCORE.match(name) and self.planned_draws > 1:
            return self.mean_over(self.by_draw(name))
        trials = self.timed_trials if is_timing(name) else self.ok_trials
        if name == "peak_memory_bytes":  # Copies of one figure would look like runs that agree exactly.
            trials = [trial for trial in trials if not trial.has_borrowed_peak] or trials[:1]
        values = [value for trial in trials if (value := trial.metric(name)) is not None]
        return log_estimate(values) if _is_cost(name) else estimate(values)

    def by_draw(self, name: str) -> dict[Draw, float]:
        values: dict[Draw, list[float]] = defaultdict(list)
        for trial in self.ok_trials:
            if (value := trial.metric(name)) is not None:
                values[_draw(trial)].append(value)
        return {draw: fmean(repeats) for draw, repeats in values.items()}

    def mean_over(self, values: Mapping[Draw, float]) -> Estimate | None:
        """Folds differ in difficulty, so a seed that lacks one of its folds is left out."""
        if not self.folds:
            return estimate(list(values.values()))
        folds = range(self.folds)
        if not (seeds := [seed for seed in self.seeds if all((seed, fold) in values for fold in folds)]):
            return None
        return fold_estimate([fmean(values[seed, fold] for seed in seeds) for fold in folds])

    def value(self, key: str) -> str:
        value = self.settings.get(key, "-")
        return _short_float(value) if isinstance(value, float) else spell(value)

    def describe(self, keys: Sequence[str]) -> str:
        return " ".join(f"{key}={self.value(key)}" for key in keys if key in self.settings)

    def ratio_to(self, other: "Row | None") -> float | None:
        if other is None or other.mode != self.mode:
            return None
        mine, theirs = self.beside(other).speed, other.beside(self).speed
        return mine.mean / theirs.mean if mine and theirs and theirs.mean else None

    def verdict_against(self, other: "Row | None") -> Verdict | None:
        """Of these two rows alone. `Comparison.judge` also heeds the margin and the other rows."""
        if other and other is not self and other.mode == self.mode and self.speed and other.speed:
            return None if self.is_busy or other.is_busy else verdict(self.speed, other.speed)
        return None


def is_timing(metric: str) -> bool:
    """Whether other programs can change this metric."""
    return _is_cost(metric) and "_bytes" not in metric


def lowest(rows: Iterable[Row], metric: str, sign: int = 1) -> Row:
    """Or the highest, with a `sign` of -1. Two rows are compared in the rounds that both ran in."""

    def mean(row: Row, other: Row) -> float:
        found = row.beside(other).metric(metric)
        return sign * found.mean if found else math.inf

    return reduce(lambda best, row: row if mean(row, best) < mean(best, row) else best, rows)


def _is_cost(metric: str) -> bool:
    """A score may have any name, such as `rmse_watts`."""
    return bool(_IS_COST.search(metric)) and not _IS_SCORE.match(metric)


def _draw(trial: Trial) -> Draw:
    return trial.settings.get("seed", 0), trial.settings.get(FOLD_KEY)


def _short_float(value: float) -> str:
    """As people type it, such as 1e9 or 1e-8. A search's floats have 17 digits, of which five are kept."""
    text = f"{value:.5g}"
    if len(repr(value)) <= 12 and (float(text) != value or "e" not in text):
        return repr(value)
    return re.sub(r"e\+?(-?)0*", r"e\1", text)
