"""Copying a sweep's files into MLflow as they grow. A failure here never stops training."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run as StoredRun
from mlflow.entities import ViewType

from runner.errors import RequestError, StorageError
from runner.outputs import SweepFolder, TrialFolder, read_record, trial_name
from runner.recipe import Reproduction
from runner.redaction import hide_secrets
from runner.result import Event, Result, Sweep
from runner.text import first_line, format_command
from runner.tracking import entries
from runner.tracking.locations import is_server, sweep_filter
from runner.tracking.run import Run
from runner.tracking.store import open_client, open_experiment
from runner.tuning import Tuning

# Okabe and Ito's palette, which stays distinct for colour-blind readers.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#000000")
_RETRY_SECONDS = 30


class Mirror:
    def __init__(self, folder: SweepFolder, sweep: Sweep, uri: str | None) -> None:
        self.problem: str | None = None
        self.notes: list[str] = []
        self.created = 0
        self._folder, self.sweep, self._uri = folder, sweep, uri
        self._open: dict[int, Run] = {}
        self._ids: dict[int, str] = {}
        self._retry_at = 0.0

    def remarks(self) -> list[str]:
        if self.problem is None:
            return self.notes
        lacking = f"MLflow did not get everything, but the files are whole. {self.problem.rstrip('.')}."
        return [*self.notes, f"{lacking} To bring it up to date: python -m runner sync"]

    def connect_if_local(self) -> bool:
        """Making a database is heavy, so it comes before any timing. A server is never waited for."""
        if not is_server(self._uri):
            self.connect()
        return not is_server(self._uri)

    def connect(self) -> None:
        self._attempt(lambda: self._client)

    def started(self, trial: TrialFolder) -> None:
        self._on_run(trial, lambda run: None)

    def progressed(self, trial: TrialFolder, events: list[Event]) -> None:
        self._on_run(trial, lambda run: run.add(events))

    def finished(self, trial: TrialFolder, result: Result) -> None:
        self._on_run(trial, lambda run: run.finish(result))
        self._open.pop(trial.number, None)

    def log_verdict(self, reproduction: Reproduction) -> None:
        overall = {
            "recipe": reproduction.name,
            "verdict": reproduction.verdict,
            "verdict.why": reproduction.why,
        }

        def log() -> None:
            for number, run_id in self._ids.items():
                checks = [check for check in reproduction.checks if number in check.trials]
                self._client.log_batch(run_id, tags=entries.tags(overall | entries.published(checks)))

        self._attempt(log)

    def log_tuning(self) -> None:
        def log() -> None:
            if tuning := read_record(self._folder.tuning_file, Tuning):
                for number, run_id in self._ids.items():
                    self._client.log_batch(run_id, tags=entries.tags(tuning.tags(number)))

        self._attempt(log)

    def log_report(self) -> None:
        """With the first run, to which the others link: a copy in each would grow as the sweep squared."""
        if self._ids and (file := self._folder.report_file).is_file():
            self._attempt(lambda: self._client.log_artifact(self._ids[min(self._ids)], str(file)))

    @cached_property
    def _client(self) -> MlflowClient:
        client, sweep = open_client(self._uri, self.notes.append), self.sweep
        experiment_id = open_experiment(client, sweep.experiment, self._uri, self.notes.append)
        if sweep.experiment_id != experiment_id:
            sweep.experiment_id = experiment_id
            with suppress(StorageError):
                self._folder.write(sweep)  # so that `ui` can open the sweep while it runs
        client.set_experiment_tag(
            experiment_id, f"mlflow.sharedViewState.{sweep.name}", entries.saved_view(sweep)
        )
        return client

    @cached_property
    def _stored(self) -> dict[str, StoredRun]:
        """The sweep's runs that MLflow held when asked, by trial number."""
        client, runs, token = self._client, list[StoredRun](), None
        experiments, chosen = [str(self.sweep.experiment_id)], sweep_filter(self.sweep)
        while True:
            page = client.search_runs(experiments, chosen, ViewType.ALL, page_token=token)
            runs += page
            if not (token := page.token):
                break
        return {run.data.tags.get("trial", ""): run for run in runs}

    def _on_run(self, trial: TrialFolder, work: Callable[[Run], None]) -> None:
        def find_and_work() -> None:
            if run := self._open.get(trial.number) or self._find(trial):
                work(run)

        self._attempt(find_and_work)

    def _find(self, trial: TrialFolder) -> Run | None:
        stored, result = self._stored.get(str(trial.number)), trial.read_result()
        if stored and stored.info.lifecycle_stage == "deleted":
            if result:
                return None  # It was deleted on purpose, and there is nothing new to say.
            self._client.restore_run(stored.info.run_id)
        config = _config_of(trial, result)
        run = Run(self._client, stored or self._create(trial, trial_name(config, self.sweep.keys)), trial)
        self._open[trial.number], self._ids[trial.number] = run, run.id
        run.open(config)
        return run

    def _create(self, trial: TrialFolder, name: str) -> StoredRun:
        tags = {
            "sweep": self.sweep.name,
            "trial": str(trial.number),
            "command": format_command(self.sweep.arguments),
            "mlflow.runColor": _COLOURS[trial.number % len(_COLOURS)],
        }
        if self._ids:
            page = f"#/experiments/{self.sweep.experiment_id}/runs/{self._ids[min(self._ids)]}/artifacts"
            link = f"{page}/report.html?workflowType=machine_learning"
            tags["mlflow.note.content"] = f"[The report of this sweep]({link})"
        # The files' own times do not survive being copied.
        started = next((event.time for event in trial.read_events()[0]), None) or trial.path.stat().st_mtime
        self.created += 1
        return self._client.create_run(str(self.sweep.experiment_id), int(started * 1000), tags, name)

    def _attempt(self, work: Callable[[], object]) -> None:
        if time.monotonic() < self._retry_at:
            return
        try:
            work()
        except Exception as error:  # MLflow passes on those of SQLAlchemy, requests and the disk.
            self.problem = self.problem or hide_secrets(first_line(error))[:300]
            # What arrived is unknown, so the next attempt asks afresh and catches up from the files.
            self._open.clear()
            self.__dict__.pop("_stored", None)
            self._retry_at = time.monotonic() + _RETRY_SECONDS


def _config_of(trial: TrialFolder, result: Result | None) -> dict[str, Any]:
    try:
        return trial.read_config()
    except (RequestError, FileNotFoundError):
        if result is None:
            raise
        return result.config
