"""Copying a sweep's files into MLflow as they grow. A failure here never stops training."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run as StoredRun
from mlflow.entities import ViewType
from mlflow.exceptions import MlflowException
from requests import exceptions as http

from runner.common.redaction import hide_secrets
from runner.common.text import first_line, format_command
from runner.errors import RequestError, StorageError
from runner.records.outputs import SweepFolder, TrialFolder, read_record, trial_name
from runner.records.recipe import Reproduction
from runner.records.result import Event, Result, Sweep
from runner.records.tuning import Tuning
from runner.tracking import entries
from runner.tracking.locations import is_remote, is_server, sweep_filter
from runner.tracking.run import Run
from runner.tracking.store import open_client, open_experiment

# Okabe and Ito's palette, which stays distinct for colour-blind readers.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#000000")
_RETRY_SECONDS = 30
# A server that kept us waiting is left alone for so many times as long. One that refuses is cheap to ask.
_PAUSE_FACTOR = 3
# Every run has this tag, but for the one that holds the report.
_LINK = "mlflow.note.content"


class Mirror:
    def __init__(self, folder: SweepFolder, sweep: Sweep, uri: str | None) -> None:
        self.notes: list[str] = []
        self.created = 0
        self._folder, self.sweep, self._uri = folder, sweep, uri
        self._open: dict[int, Run] = {}
        self._ids: dict[int, str] = {}
        self._report_run: str | None = None
        self._retry_at = 0.0
        # What has yet to be done for each trial, and whether anything else has failed.
        self._owed: dict[int, Callable[[], None]] = {}
        self._has_gap = False
        self._failure: str | None = None

    @property
    def problem(self) -> str | None:
        """Why MLflow lacks something, if it does."""
        return self._failure if self._owed or self._has_gap else None

    def remarks(self) -> list[str]:
        if self.problem is None:
            return self.notes
        lacking = f"MLflow did not get everything, but the files are whole. {self.problem.rstrip('.')}."
        return [*self.notes, f"{lacking} To bring it up to date: python -m runner sync"]

    def connect_if_local(self) -> bool:
        """Making a database is heavy, so it comes before any timing. A server is never waited for."""
        if not is_remote(self._uri):
            self._succeeds(lambda: self._client)
        return not is_remote(self._uri)

    def connect(self) -> None:
        self._attempt(lambda: self._client)

    def started(self, trial: TrialFolder) -> None:
        self._on_run(trial, lambda run: None)

    def progressed(self, trial: TrialFolder, events: list[Event]) -> None:
        self._on_run(trial, lambda run: run.add(events))

    def finished(self, trial: TrialFolder, result: Result) -> None:
        def finish(run: Run) -> None:
            (self._replace(run, trial) if run.holds_another_attempt(result) else run).finish(result)

        self._on_run(trial, finish)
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

        def log() -> None:
            if self._report_run and self._folder.report_file.is_file():
                self._client.log_artifact(self._report_run, str(self._folder.report_file))

        self._attempt(log)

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
        by_trial: dict[str, StoredRun] = {}
        for run in sorted(runs, key=lambda run: (not run.data.params, _is_deleted(run))):
            is_twin = by_trial.setdefault(run.data.tags.get("trial", ""), run) is not run
            if is_twin and not run.data.params and not _is_deleted(run):
                client.delete_run(run.info.run_id)  # A server made it after we had given up waiting.
        for run in by_trial.values():
            if _LINK not in run.data.tags and not _is_deleted(run):
                self._report_run = self._report_run or run.info.run_id
        return by_trial

    def _on_run(self, trial: TrialFolder, work: Callable[[Run], None]) -> None:
        def find_and_work() -> None:
            if run := self._open.get(trial.number) or self._find(trial):
                work(run)

        # It replaces any earlier debt, since finding a run brings it up to the files.
        self._owed[trial.number] = find_and_work
        self._pay_debts()

    def _pay_debts(self) -> None:
        for number in list(self._owed) if time.monotonic() >= self._retry_at else ():
            work = self._owed.pop(number)
            if not self._succeeds(work):
                self._owed[number] = work  # At the back, so that one bad trial cannot hold up the others.
                return

    def _find(self, trial: TrialFolder) -> Run | None:
        stored, result = self._stored.get(str(trial.number)), trial.read_result()
        if stored and _is_deleted(stored):
            if result:
                return None  # It was deleted on purpose, and there is nothing new to say.
            self._client.restore_run(stored.info.run_id)
        return self._begin(trial, stored)

    def _replace(self, old: Run, trial: TrialFolder) -> Run:
        """The old run goes to MLflow's deleted ones, where it can still be read."""
        client, held_report = self._client, self._report_run == old.id
        client.set_tag(old.id, "trial", f"{trial.number}, abandoned")
        client.delete_run(old.id)
        del self._stored[str(trial.number)]
        if held_report:
            self._report_run = None
        run = self._begin(trial, None)
        for other in self._stored.values() if held_report else ():
            if not _is_deleted(other):
                client.set_tag(other.info.run_id, _LINK, self._link())
        return run

    def _begin(self, trial: TrialFolder, stored: StoredRun | None) -> Run:
        config = _config_of(trial, trial.read_result())
        run = Run(self._client, stored or self._create(trial, trial_name(config, self.sweep.keys)), trial)
        self._open[trial.number], self._ids[trial.number] = run, run.id
        self._report_run = self._report_run or run.id
        run.open(config)
        return run

    def _create(self, trial: TrialFolder, name: str) -> StoredRun:
        tags = {
            "sweep": self.sweep.name,
            "trial": str(trial.number),
            "command": format_command(self.sweep.arguments),
            "mlflow.runColor": _COLOURS[trial.number % len(_COLOURS)],
        }
        if self._report_run:
            tags[_LINK] = self._link()
        # The files' own times do not survive being copied.
        started = next((event.time for event in trial.read_events()[0]), None) or trial.path.stat().st_mtime
        self.created += 1
        return self._client.create_run(str(self.sweep.experiment_id), int(started * 1000), tags, name)

    def _link(self) -> str:
        page = f"#/experiments/{self.sweep.experiment_id}/runs/{self._report_run}/artifacts"
        return f"[The report of this sweep]({page}/report.html?workflowType=machine_learning)"

    def _attempt(self, work: Callable[[], object]) -> None:
        self._pay_debts()
        if not self._succeeds(work):
            self._has_gap = True

    def _succeeds(self, work: Callable[[], object]) -> bool:
        if (started := time.monotonic()) < self._retry_at:
            return False
        try:
            work()
        except Exception as error:  # MLflow passes on those of SQLAlchemy, requests and the disk.
            self._failure = hide_secrets(self._explain(error))[:300]
            # What arrived is unknown, so the next attempt asks afresh and catches up from the files.
            self._open.clear()
            self.__dict__.pop("_stored", None)
            now = time.monotonic()
            pause = _PAUSE_FACTOR * (now - started) if is_server(self._uri) else _RETRY_SECONDS
            self._retry_at = now + min(pause, _RETRY_SECONDS)
            return False
        return True

    def _explain(self, error: Exception) -> str:
        cause = error.__context__ if isinstance(error, MlflowException) else error
        if is_server(self._uri) and isinstance(cause, http.ConnectionError | http.Timeout):
            return f"The server at {self._uri} did not answer."
        return first_line(error)


def _is_deleted(run: StoredRun) -> bool:
    return bool(run.info.lifecycle_stage == "deleted")


def _config_of(trial: TrialFolder, result: Result | None) -> dict[str, Any]:
    try:
        return trial.read_config()
    except (RequestError, FileNotFoundError):
        if result is None:
            raise
        return result.config
