"""The progress of a sweep: live bars in a terminal, and plain lines in a pipe."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.padding import Padding
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.table import Column
from rich.text import Text

from runner.analysis.columns import score_column
from runner.common.text import format_bytes, format_number
from runner.records.outputs import TrialFolder, trial_name
from runner.records.result import Event, Result, Sweep
from runner.records.scores import ranking_score
from runner.spec.advice import wear
from runner.sweep.tokenizing import Preview
from runner.tracking.links import link_to_sweep

_LINE_EVERY_SECONDS = 10
_REDRAW_SECONDS = 0.1


@dataclass
class _TrialProgress:
    label: str
    step: int = 0
    total_steps: int | None = None
    loss: float | None = None
    is_shared: bool = False
    steady: dict[str, float] = field(default_factory=lambda: {"steps": 0, "samples": 0, "seconds": 0})

    def update(self, event: Event) -> None:
        self.step = event.step
        if event.kind == "start":
            self.total_steps = int(event.values["total_steps"] or 0)
            self.is_shared = "shared" in event.values
        elif event.kind == "train":
            self.loss = event.values["loss"]
        elif event.kind == "window":
            self.steady = {key: total + (event.values[key] or 0) for key, total in self.steady.items()}

    def status(self) -> str:
        if self.total_steps is None:
            return "starting"
        parts = [] if self.loss is None else [f"loss {self.loss:.3g}"]
        if seconds := self.steady["seconds"]:
            left = (self.total_steps - self.step) * seconds / self.steady["steps"]
            speed = format_number(self.steady["samples"] / seconds)
            return "  ".join([*parts, f"{speed} samples/s", f"{timedelta(seconds=round(left))} left"])
        return "  ".join([*parts, "side by side" if self.is_shared else "warming up"])


class ProgressDisplay:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = console.is_interactive and not console.quiet
        self._bars = Progress(
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, max_width=26)),
            BarColumn(bar_width=None),
            TextColumn("{task.fields[status]}", markup=False),
            console=console,
            auto_refresh=False,  # Redrawing takes CPU time from the trial, so redraw only on a change.
            transient=True,
            disable=not self._live,
        )
        self._tasks: dict[str, TaskID] = {}
        self._shown: dict[str, float] = {}
        self._trials: dict[int, _TrialProgress] = {}

    def __enter__(self) -> Self:
        if self._live:
            self._bars.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._live:
            self._bars.stop()

    def downloading(self, name: str, done: int, size: int | None) -> None:
        status = format_bytes(done) + (f" of {format_bytes(size)}" if size else "")
        self._show(f"Downloading {name}", done, size, status)
        if done == size:
            self._remove(f"Downloading {name}")
            self._console.print(f"Downloaded {name}, {format_bytes(done)}", soft_wrap=True)

    def decoding(self, done: int, total: int) -> None:
        self._show("Decoding the data", done, total, f"{done:,} of {total:,} samples")

    def counting(self, label: str, done: int, total: int | None) -> None:
        self._show(label, done, total, f"{done:,} of {total:,}" if total else f"{done:,}")

    def warn(self, sentence: str) -> None:
        self._console.print(sentence, style="yellow", soft_wrap=True)

    def show_sample(self, preview: Preview) -> None:
        self._console.print(f"{preview.summary} The first, with what is trained on in ⟦ ⟧:", soft_wrap=True)
        sample = Text()
        for piece in preview.sample:
            # Its text may hold a terminal's escape codes.
            shown = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in piece.text)
            sample.append(f"⟦{shown}⟧" if piece.is_trained else shown, "green" if piece.is_trained else "dim")
        sample.rstrip()
        self._console.print(Padding(sample, (0, 0, 1, 2), expand=False))
        for sentence in preview.warnings:
            self.warn(sentence)

    @contextmanager
    def following(self, sweep: Sweep) -> Iterator[Self]:
        self._sweep = sweep
        for label in list(self._tasks):
            self._remove(label)
        count = "a search" if sweep.trials is None else f"{sweep.trials} trial{'s' * (sweep.trials != 1)}"
        self._console.print(f"Sweep {sweep.title}: {count}", style="bold")
        yield self

    def show_link(self, sweep: Sweep) -> None:
        if link := link_to_sweep(sweep):
            self._console.print(f"{link.heading}\n{link.url}", soft_wrap=True)

    def started(self, trial: TrialFolder) -> None:
        state = _TrialProgress(f"#{trial.number} {trial_name(trial.read_config(), self._sweep.keys)}")
        self._trials[trial.number] = state
        self._show(state.label, 0, None, state.status())

    def progressed(self, trial: TrialFolder, events: list[Event]) -> None:
        state = self._trials[trial.number]
        for event in events:
            state.update(event)
            if event.kind == "wear":
                sentence = wear(event.values["planned_bytes"] or 0)
                self._console.print(f"{state.label}: {sentence}", style="yellow", soft_wrap=True)
        steps = "" if self._live else f"step {state.step}/{state.total_steps}  "
        self._show(state.label, state.step, state.total_steps, steps + state.status())

    def finished(self, trial: TrialFolder, result: Result) -> None:
        label = self._trials.pop(trial.number).label
        self._remove(label)
        if result.status != "ok":
            self._console.print(f"{label}: {result.status}. {result.reason}", style="red", soft_wrap=True)
            return
        metrics, parts = result.metrics, ["ok"]
        if metrics.samples_per_second is not None:
            parts.append(f"{format_number(metrics.samples_per_second)} samples/s")
        if score := ranking_score(result):
            column = score_column(score.name)
            parts.append(f"{column.heading} {column.format(score.value)}")
        self._console.print(f"{label}: {', '.join(parts)}", soft_wrap=True)

    def _show(self, label: str, done: int, total: int | None, status: str) -> None:
        pause = _REDRAW_SECONDS if self._live else _LINE_EVERY_SECONDS
        if label in self._shown and time.monotonic() - self._shown[label] < pause:
            return
        self._shown[label] = time.monotonic()
        if not self._live:
            self._console.print(f"{label}: {status}", soft_wrap=True)
            return
        if label not in self._tasks:
            self._tasks[label] = self._bars.add_task(label, total=total, status=status)
        self._bars.update(self._tasks[label], completed=done, total=total, status=status, refresh=True)

    def _remove(self, label: str) -> None:
        self._shown.pop(label, None)
        if label in self._tasks:
            self._bars.remove_task(self._tasks.pop(label))
