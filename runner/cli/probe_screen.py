"""What shows while `tune` runs: a line for each trial."""

from contextlib import nullcontext

from runner.cli.progress import Screen
from runner.common.text import format_bytes, format_number
from runner.records.outputs import TrialFolder
from runner.records.result import Event, Result

_EXPECTED = {"oom": "does not fit", "timeout": "too slow, stopped"}


class ProbeScreen(Screen):
    def started(self, trial: TrialFolder) -> None:
        with nullcontext() if self._live else self._console.capture():  # A pipe needs only the outcome.
            super().started(trial)

    def progressed(self, trial: TrialFolder, events: list[Event]) -> None:
        """A probe ends by the clock, so its steps say nothing of how far it is."""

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
