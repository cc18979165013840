"""One trial's run in MLflow. Each method logs only what the run lacks, so it is safe to repeat."""

import math
import time
import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.entities import Run as StoredRun

from runner.records.outputs import TrialFolder
from runner.records.result import RESUMABLE, Event, Result
from runner.tracking import entries
from runner.tracking.progress import is_live

_STATUSES = {"ok": "FINISHED", **dict.fromkeys(RESUMABLE, "KILLED")}
# This tag is set last, so it identifies the result.json that the run holds completely.
_CHECKSUM_TAG = "result_checksum"


class Run:
    def __init__(self, client: MlflowClient, stored: StoredRun, trial: TrialFolder) -> None:
        self.id: str = stored.info.run_id
        self._client, self._stored, self._trial = client, stored, trial
        self._params = set(stored.data.params)
        self._figures: dict[str, float] = dict(stored.data.metrics)
        self._last_timestamp_ms = 0
        self.is_complete = (
            trial.result_file.exists() and stored.data.tags.get(_CHECKSUM_TAG) == self._checksum()
        )

    def catch_up(self, config: Mapping[str, Any]) -> None:
        """Log the settings and the curves so far, and clear how an earlier attempt ended."""
        if self.is_complete:
            return
        if self._stored.info.status != "RUNNING" and not self._trial.result_file.exists():
            self._client.update_run(self.id, "RUNNING")
        for key in {_CHECKSUM_TAG, "status", "reason", "warnings"} & self._stored.data.tags.keys():
            self._client.delete_tag(self.id, key)
        params, points = self._new_params(config), self._new_points(self._trial.read_events()[0])
        if params or points:
            self._log(metrics=points, params=params)

    def log_curves(self, events: Sequence[Event], figures: Mapping[str, float] | None = None) -> None:
        """Log each point once, although a resumed trial repeats the steps since its checkpoint.

        `figures` fill the table while the trial runs. They go in the same request, which costs least.
        """
        if self.is_complete:
            return
        points = self._new_points(events)
        if points := points + self._changed(entries.figures(figures or {}, self._timestamp_ms())):
            self._log(metrics=points)

    def holds_another_attempt(self, result: Result) -> bool:
        """Whether the trial restarted and gave other values than those logged, which MLflow cannot delete."""
        held = self._stored.data.metrics
        if self.is_complete or result.resumed_at_steps or not held:
            return False
        if result.status == "ok" and any(key.startswith("failed/") for key in held):
            return True
        events = _last_attempt(self._trial.read_events()[0])
        ours = {event.step: event.values["loss"] for event in events if event.kind == "train"}
        return any(
            ours[point.step] != point.value if point.step in ours else result.status not in RESUMABLE
            for point in self._client.get_metric_history(self.id, "train/loss")
        )

    def log_result(self, result: Result) -> None:
        if self.is_complete:
            return
        described = {"environment", "applied", "memory_method", "energy_method"}
        params = self._new_params(result.config | result.model_dump(include=described))
        summary = entries.summary(result, now := self._timestamp_ms())
        # MLflow cannot delete what a trial showed before it failed, but it sorts NaN behind every number.
        withdrawn = set(filter(is_live, self._figures)) - {metric.key for metric in summary}
        summary += [Metric(key, math.nan, now, 0) for key in sorted(withdrawn)]
        tags = {"status": result.status, "reason": result.reason, "warnings": "\n".join(result.warnings)}
        tags["energy_lacks"] = ", ".join(result.energy_lacks)
        self._log(metrics=self._changed(summary), params=params, tags=entries.tags(tags))
        seconds = result.metrics.total_seconds
        end_ms = (
            self._stored.info.start_time + 1000 * seconds
            if seconds
            else 1000 * self._trial.result_file.stat().st_mtime
        )
        self._client.set_terminated(self.id, _STATUSES.get(result.status, "FAILED"), int(end_ms))

    def upload_files(self) -> None:
        """The files that are most likely to be refused for their size go last."""
        trial = self._trial
        uploaded = {file.path for file in self._client.list_artifacts(self.id)} if self.is_complete else set()
        for path in (trial.result_file, trial.config_file, trial.log_file, trial.profile_dir):
            if path.name not in uploaded and path.is_dir():
                self._client.log_artifacts(self.id, str(path), path.name)
            elif path.name not in uploaded and path.is_file():
                self._client.log_artifact(self.id, str(path))
        if not self.is_complete:
            self._log(tags=entries.tags({_CHECKSUM_TAG: self._checksum()}))

    def _log(
        self, metrics: Sequence[Metric] = (), params: Sequence[Param] = (), tags: Sequence[RunTag] = ()
    ) -> None:
        # With MLFLOW_ENABLE_ASYNC_LOGGING set, a failed write would otherwise go unnoticed.
        self._client.log_batch(self.id, metrics, params, tags, synchronous=True)

    def _changed(self, figures: Sequence[Metric]) -> list[Metric]:
        changed = [figure for figure in figures if self._figures.get(figure.key) != figure.value]
        self._figures |= {figure.key: figure.value for figure in changed}
        return changed

    def _timestamp_ms(self) -> int:
        """Never the same twice, because MLflow would then show the larger of two values."""
        self._last_timestamp_ms = max(int(time.time() * 1000), self._last_timestamp_ms + 1)
        return self._last_timestamp_ms

    def _new_params(self, settings: Mapping[str, Any]) -> list[Param]:
        new = [param for param in entries.params(settings) if param.key not in self._params]
        self._params.update(param.key for param in new)
        return new

    def _new_points(self, events: Sequence[Event]) -> list[Metric]:
        points = []
        for point in (point for event in _last_attempt(events) for point in entries.curves(event)):
            if point.step > self._last_steps.get(point.key, -1):
                self._last_steps[point.key] = point.step
                points.append(point)
        return points

    @cached_property
    def _last_steps(self) -> dict[str, int]:
        """The last step of each curve that MLflow holds."""
        return {
            key: max(point.step for point in self._client.get_metric_history(self.id, key))
            for key in self._stored.data.metrics
            if "/" in key
        }

    def _checksum(self) -> str:
        return f"{zlib.crc32(self._trial.result_file.read_bytes()):08x}"


def _last_attempt(events: Sequence[Event]) -> Sequence[Event]:
    """The events since the trial last started from step 0."""
    fresh_starts = [index for index, event in enumerate(events) if event.kind == "start" and not event.step]
    return events[max(fresh_starts, default=0) :]
