"""What is known of a trial so far: its settings, the figures of its events and, in the end, its result."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from runner.errors import RequestError
from runner.records.files import read_record
from runner.records.outputs import TrialFolder, trial_name
from runner.records.result import Event, Result, Sweep, flatten
from runner.records.scores import ranking_score

# A loss that has grown this many times over would flatten every other curve in its chart.
_RUNAWAY_FACTOR = 100
# An evaluation's event also says when it happened.
_NOT_SCORES = ("epoch", "train_seconds")
_FOLD_KEY = "dataset.fold"
_LIVE_FIGURES = ("samples_per_second", "step_ms", "peak_memory_mb")


@dataclass
class Progress:
    """The events of one attempt, added up."""

    # The result's metrics as they stand, under the names that they will have in the end.
    figures: dict[str, float] = field(default_factory=dict)
    # The lowest and the highest point of each curve of a loss or a score.
    extents: dict[str, tuple[float, float]] = field(default_factory=dict)
    has_run_away: bool = False
    _first_loss: float | None = None
    _timed: dict[str, float] = field(default_factory=lambda: {"steps": 0, "samples": 0, "seconds": 0})

    def add(self, event: Event) -> None:
        values = {name: value for name, value in event.values.items() if value is not None}
        if event.kind == "window":
            timed = self._timed = {name: total + values[name] for name, total in self._timed.items()}
            self.figures["samples_per_second"] = timed["samples"] / timed["seconds"]
            self.figures["step_ms"] = 1000 * timed["seconds"] / timed["steps"]
        elif event.kind == "memory" and "peak_bytes" in values:
            self.figures["peak_memory_mb"] = values["peak_bytes"] / 1e6
        elif event.kind == "val":
            for name in (name for name in values if name not in _NOT_SCORES):
                self.figures[f"val_{name}"] = values[name]
                self._extend(f"val/{name}", values[name])
        elif event.kind == "train" and (loss := values.get("loss")) is not None:
            self._first_loss = self._first_loss or max(loss, 1)
            self.has_run_away |= loss > _RUNAWAY_FACTOR * self._first_loss
            self._extend("train/loss", loss)

    def _extend(self, curve: str, value: float) -> None:
        lowest, highest = self.extents.get(curve, (value, value))
        self.extents[curve] = min(lowest, value), max(highest, value)


def is_live(metric: str) -> bool:
    """Whether a run may hold this metric before its trial ends."""
    return metric in _LIVE_FIGURES or metric.startswith("val_")


@dataclass
class TrackedTrial:
    folder: TrialFolder
    config: dict[str, Any]
    sweep: Sweep
    result: Result | None = None
    progress: Progress = field(default_factory=Progress)
    _draft: Result | None = None

    @classmethod
    def read(cls, folder: TrialFolder, sweep: Sweep) -> Self:
        result = folder.read_result()
        try:
            return cls(folder, folder.read_config(), sweep, result)
        except (RequestError, FileNotFoundError):
            if result is None:
                raise
            return cls(folder, result.config, sweep, result)

    @property
    def number(self) -> int:
        return self.folder.number

    @cached_property
    def settings(self) -> dict[str, Any]:
        return flatten(self.config)

    @cached_property
    def setting(self) -> str:
        """The swept values, which a trial shares with its repeats and its other folds."""
        return trial_name(self.config, [key for key in self.sweep.keys if key != _FOLD_KEY])

    @property
    def is_repeated(self) -> bool:
        return bool(self.config.get("repeats", 1) != 1)

    @property
    def fold(self) -> int | None:
        return self.settings.get(_FOLD_KEY)

    @property
    def is_inference(self) -> bool:
        return self.config.get("mode") == "inference"

    @property
    def outcome(self) -> str:
        """The status, or why a trial that ended `ok` is not to be trusted."""
        if self.result is None:
            return "running"
        if self.result.status != "ok":
            return self.result.status
        if self.result.verified is False:
            return "failed check"
        # A trial that only probes the speed is stopped before it could learn.
        if self.result.learned is False and not self.config.get("stop_after"):
            return "learned nothing"
        return "busy machine" if self.result.busy else "ok"

    @property
    def score_name(self) -> str | None:
        """The validation score that ranks this trial, once it is known."""
        for result in filter(None, [self.result, self._draft]):
            if score := result.monitor or ranking_score(result):
                return score.name
        return None

    @property
    def chip(self) -> str | None:
        known = self.result or self._draft
        return known.environment.chip if known else None

    def follow(self, events: Iterable[Event]) -> None:
        for event in events:
            if event.kind == "start" and not event.step:
                self.progress = Progress()
            self.progress.add(event)
        if not self.result and self.score_name is None:
            with suppress(RequestError):
                self._draft = read_record(self.folder.draft_file, Result)
