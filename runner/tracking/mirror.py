"""Copying a sweep's files into MLflow as they grow. A failure here never stops training."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from mlflow import MlflowClient

from runner.outputs import SweepFolder, TrialFolder, trial_name
from runner.recipe import Reproduction
from runner.result import Event, Result, Sweep
from runner.text import first_line, format_command, hide_passwords
from runner.tracking import entries
from runner.tracking.locations import is_server
from runner.tracking.store import open_client, open_experiment

_STATUSES = {"ok": "FINISHED", "timeout": "KILLED", "killed": "KILLED", "interrupted": "KILLED"}
# Okabe and Ito's palette, which stays distinct for colour-blind readers.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#000000")


class Mirror:
    def __init__(self, folder: SweepFolder, sweep: Sweep, uri: str | None) -> None:
        self.problem: str | None = None
        self._folder, self._sweep, self._uri = folder, sweep, uri
        self._runs: dict[int, str] = {}

    def connect_if_local(self) -> None:
        """Making a database is heavy, so it comes before any timing. A server is never waited for."""
        if not is_server(self._uri):
            with self._noting_failure():
                _ = self._client

    @cached_property
    def _client(self) -> MlflowClient:
        client, sweep = open_client(self._uri), self._sweep
        sweep.experiment_id = open_experiment(client, sweep.experiment, self._uri)
        self._folder.write(sweep)  # so that `ui` can open the sweep while it runs
        view = entries.saved_view(sweep)
        client.set_experiment_tag(sweep.experiment_id, f"mlflow.sharedViewState.{sweep.name}", view)
        return client

    def started(self, trial: TrialFolder) -> None:
        if self.problem and self._sweep.experiment_id is None:
            return
        with self._noting_failure():
            config, client = trial.read_config(), self._client
            tags = {
                "sweep": self._sweep.name,
                "trial": str(trial.number),
                "command": format_command(self._sweep.arguments),
                "mlflow.runColor": _COLOURS[trial.number % len(_COLOURS)],
            }
            if self._runs:
                page = f"#/experiments/{self._sweep.experiment_id}/runs/{self._first_run}/artifacts"
                link = f"{page}/report.html?workflowType=machine_learning"
                tags["mlflow.note.content"] = f"[The report of this sweep]({link})"
            start_ms = int(trial.config_file.stat().st_mtime * 1000)
            name = trial_name(config, self._sweep.keys)
            run = client.create_run(str(self._sweep.experiment_id), start_ms, tags, name)
            self._runs[trial.number] = run.info.run_id
            client.log_batch(run.info.run_id, params=entries.params(config))

    def progressed(self, trial: TrialFolder, events: list[Event]) -> None:
        if run := self._runs.get(trial.number):
            with self._noting_failure():
                self._client.log_batch(run, metrics=[point for e in events for point in entries.curves(e)])

    def finished(self, trial: TrialFolder, result: Result) -> None:
        if (run := self._runs.get(trial.number)) is None:
            return
        tags = {"status": result.status, "reason": result.reason, "warnings": "\n".join(result.warnings)}
        described = result.model_dump(include={"environment", "applied", "memory_method"})
        with self._noting_failure():
            self._client.log_batch(
                run,
                metrics=entries.summary(result, int(time.time() * 1000)),
                params=entries.params(result.config | described),
                tags=entries.tags(tags),
            )
            for file in (trial.config_file, trial.log_file, trial.result_file):
                self._client.log_artifact(run, str(file))
            if trial.profile_dir.is_dir():
                self._client.log_artifacts(run, str(trial.profile_dir), "profile")
        with self._noting_failure():
            end_ms = int(trial.result_file.stat().st_mtime * 1000)
            self._client.set_terminated(run, _STATUSES.get(result.status, "FAILED"), end_ms)

    def log_verdict(self, reproduction: Reproduction) -> None:
        for number, run in self._runs.items():
            tags = {
                "recipe": reproduction.name,
                "verdict": reproduction.verdict,
                "verdict.why": reproduction.why,
            }
            checks = [check for check in reproduction.checks if number in check.trials]
            with self._noting_failure():
                self._client.log_batch(run, tags=entries.tags(tags | entries.published(checks)))

    def log_report(self, file: Path) -> None:
        """With the first run, to which the others link: a copy in each would grow as the sweep squared."""
        if self._runs:
            with self._noting_failure():
                self._client.log_artifact(self._first_run, str(file))

    @property
    def _first_run(self) -> str:
        return next(iter(self._runs.values()))

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # MLflow passes on those of SQLAlchemy, requests and the disk.
            self.problem = self.problem or hide_passwords(first_line(error))[:300]
