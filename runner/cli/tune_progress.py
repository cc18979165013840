"""The progress of `tune`, as one line per trial."""

from contextlib import nullcontext

from runner.cli.progress import ProgressDisplay
from runner.common.text import format_bytes, format_number
from runner.records.outputs import TrialFolder
from runner.records.result import Event, Result

_EXPECTED = {"oom": "does not fit", "timeout": "too slow, stopped"}


class TuneProgressDisplay(ProgressDisplay):
    def started(self, trial: TrialFolder) -> None:
        with nullcontext() if self._live else self._console.capture():  # In a pipe, print only the outcome.
            super().started(trial)

    def progressed(self, trial: TrialFolder, events: list[Event]) -> None:
        """A probe ends after a fixed time, so its step count does not show its progress."""

    def finished(self, trial: TrialFolder, result: Result) -> None:
        metrics = result.metrics
        if result.status == "ok" and metrics.samples_per_second and metrics.peak_memory_bytes is not None:
            text = f"{format_number(metrics.samples_per_second)}/s, {format_bytes(metrics.peak_memory_bytes)}"
        elif result.status in _EXPECTED:
            text = _EXPECTED[result.status]
        else:
            super().finished(trial, result)
            return
        label = self._trials.pop(trial.number).label
        self._remove(label)
        self._console.print(f"{label}: {text}", soft_wrap=True)
