"""One trial's run in MLflow. It adds only what the run lacks, so any step can be repeated."""

import time
import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run as StoredRun

from runner.records.outputs import TrialFolder
from runner.records.result import RESUMABLE, Event, Result
from runner.tracking import entries

_STATUSES = {"ok": "FINISHED", **dict.fromkeys(RESUMABLE, "KILLED")}
# Set last of all, so it says which result.json the run holds in full.
_MIRRORED = "result_checksum"


class Run:
    def __init__(self, client: MlflowClient, stored: StoredRun, trial: TrialFolder) -> None:
        self.id: str = stored.info.run_id
        self._client, self._stored, self._trial = client, stored, trial
        self._params = set(stored.data.params)
        self.is_whole = trial.result_file.exists() and stored.data.tags.get(_MIRRORED) == self._checksum()

    def open(self, config: Mapping[str, Any]) -> None:
        if self.is_whole:
            return
        if self._stored.info.status != "RUNNING" and not self._trial.result_file.exists():
            self._client.update_run(self.id, "RUNNING")
        for key in {_MIRRORED, "status", "reason", "warnings"} & self._stored.data.tags.keys():
            self._client.delete_tag(self.id, key)
        self._add_params(config)
        self.add(self._trial.read_events()[0])

    def add(self, events: Sequence[Event]) -> None:
        """A resumed trial repeats the steps since its checkpoint. Each point is logged once."""
        if self.is_whole:
            return
        points = []
        for point in (point for event in _last_attempt(events) for point in entries.curves(event)):
            if point.step > self._last_steps.get(point.key, -1):
                self._last_steps[point.key] = point.step
                points.append(point)
        if points:
            self._client.log_batch(self.id, metrics=points)

    def holds_another_attempt(self, result: Result) -> bool:
        """Whether the trial began again and went another way. MLflow cannot take a figure back."""
        held = self._stored.data.metrics
        if self.is_whole or result.resumed_at_steps or not held:
            return False
        if result.status == "ok" and any(key.startswith("failed/") for key in held):
            return True
        events = _last_attempt(self._trial.read_events()[0])
        ours = {event.step: event.values["loss"] for event in events if event.kind == "train"}
        return any(
            ours[point.step] != point.value if point.step in ours else result.status not in RESUMABLE
            for point in self._client.get_metric_history(self.id, "train/loss")
        )

    def finish(self, result: Result) -> None:
        trial = self._trial
        self.add_files(trial.config_file, trial.log_file, trial.result_file, trial.profile_dir)
        if self.is_whole:
            return
        self._add_params(
            result.config | result.model_dump(include={"environment", "applied", "memory_method"})
        )
        held = self._stored.data.metrics
        summary = [m for m in entries.summary(result, int(time.time() * 1000)) if held.get(m.key) != m.value]
        tags = {"status": result.status, "reason": result.reason, "warnings": "\n".join(result.warnings)}
        self._client.log_batch(self.id, metrics=summary, tags=entries.tags(tags))
        seconds = result.metrics.total_seconds
        end_ms = (
            self._stored.info.start_time + 1000 * seconds
            if seconds
            else 1000 * trial.result_file.stat().st_mtime
        )
        self._client.set_terminated(self.id, _STATUSES.get(result.status, "FAILED"), int(end_ms))
        self._client.set_tag(self.id, _MIRRORED, self._checksum())

    def add_files(self, *paths: Path) -> None:
        held = {file.path for file in self._client.list_artifacts(self.id)} if self.is_whole else set()
        for path in paths:
            if path.name not in held and path.is_dir():
                self._client.log_artifacts(self.id, str(path), path.name)
            elif path.name not in held and path.is_file():
                self._client.log_artifact(self.id, str(path))

    def _add_params(self, settings: Mapping[str, Any]) -> None:
        if new := [param for param in entries.params(settings) if param.key not in self._params]:
            self._client.log_batch(self.id, params=new)
            self._params.update(param.key for param in new)

    @cached_property
    def _last_steps(self) -> dict[str, int]:
        curves = (key for key in self._stored.data.metrics if "/" in key)
        return {
            key: max(point.step for point in self._client.get_metric_history(self.id, key)) for key in curves
        }

    def _checksum(self) -> str:
        return f"{zlib.crc32(self._trial.result_file.read_bytes()):08x}"


def _last_attempt(events: Sequence[Event]) -> Sequence[Event]:
    fresh_starts = [place for place, event in enumerate(events) if event.kind == "start" and not event.step]
    return events[max(fresh_starts, default=0) :]
