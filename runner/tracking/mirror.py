"""Copies a sweep's files into MLflow as they grow. A failure here never stops training."""

import json
import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import requests
from mlflow import MlflowClient
from mlflow.entities import Run as StoredRun
from mlflow.exceptions import MlflowException

from runner.common.redaction import hide_secrets
from runner.common.text import first_line, format_command
from runner.errors import RequestError, StorageError
from runner.records.outputs import SweepFolder, TrialFolder, read_record, trial_name
from runner.records.recipe import Reproduction
from runner.records.result import Event, Result, Sweep
from runner.records.tuning import Tuning
from runner.tracking import entries
from runner.tracking.experiment import is_denied, open_experiment, search_runs
from runner.tracking.locations import is_remote, is_server, sweep_filter
from runner.tracking.run import Run
from runner.tracking.store import open_client

# Okabe and Ito's palette, which stays distinct for colour-blind readers.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#000000")
_MAX_BACKOFF_SECONDS = 30
# After a failed request, a server is left alone for this many times as long as the request took.
# So a server that hangs is asked rarely, and one that refuses at once is asked again soon.
_BACKOFF_FACTOR = 3
# A run's description. It links to the report in every run but the one that holds the report.
_DESCRIPTION_TAG = "mlflow.note.content"

Action = Callable[[], object]


class Mirror:
    """Observes a sweep's trials (see `Watcher`) and keeps one MLflow run for each."""

    def __init__(self, folder: SweepFolder, sweep: Sweep, uri: str | None) -> None:
        self.notes: list[str] = []
        self.created = 0
        self._folder, self.sweep, self._uri = folder, sweep, uri
        # These three are keyed by trial number.
        self._open_runs: dict[int, Run] = {}
        self._run_ids: dict[int, str] = {}
        self._pending: dict[int, Action] = {}
        self._failed_uploads: list[Action] = []
        self._report_run_id: str | None = None
        self._retry_at = 0.0
        self._lost_an_update = False
        self._last_error: str | None = None

    @property
    def problem(self) -> str | None:
        """Why MLflow lacks something, if it does."""
        return self._last_error if self._pending or self._failed_uploads or self._lost_an_update else None

    def remarks(self) -> list[str]:
        if self.problem is None:
            return self.notes
        lacking = f"MLflow did not get everything, but the files are whole. {self.problem.rstrip('.')}."
        return [*self.notes, f"{lacking} To bring it up to date: python -m runner sync"]

    def connect_if_local(self) -> bool:
        """Open a local store now, since creating one would disturb a timed trial. Skip a remote one."""
        if not is_remote(self._uri):
            self._try(lambda: self._client)
        return not is_remote(self._uri)

    def connect(self) -> None:
        self._try_once(lambda: self._client)

    def started(self, trial: TrialFolder) -> None:
        self._update(trial, lambda run: None)

    def progressed(self, trial: TrialFolder, events: list[Event]) -> None:
        self._update(trial, lambda run: run.log_curves(events))

    def finished(self, trial: TrialFolder, result: Result) -> None:
        def finish(run: Run) -> None:
            if run.holds_another_attempt(result):
                run = self._replace(run, trial)
            run.log_result(result)
            self._upload(run.upload_files)

        self._update(trial, finish)
        self._open_runs.pop(trial.number, None)

    def log_verdict(self, reproduction: Reproduction) -> None:
        overall = {
            "recipe": reproduction.name,
            "verdict": reproduction.verdict,
            "verdict.why": reproduction.why,
        }

        def log() -> None:
            for number, run_id in self._run_ids.items():
                checks = [check for check in reproduction.checks if number in check.trials]
                self._set_tags(run_id, overall | entries.published(checks))

        self._try_once(log)

    def log_tuning(self) -> None:
        def log() -> None:
            if tuning := read_record(self._folder.tuning_file, Tuning):
                for number, run_id in self._run_ids.items():
                    self._set_tags(run_id, tuning.tags(number))

        self._try_once(log)

    def log_report(self) -> None:
        """End the sweep: upload the report, and give the uploads that failed a second try.

        Only the first run gets the report. A copy in every run would grow with the square of the sweep.
        """

        def upload_report() -> None:
            if self._report_run_id and self._folder.report_file.is_file():
                self._client.log_artifact(self._report_run_id, str(self._folder.report_file))

        def upload_all() -> None:
            uploads, self._failed_uploads = [upload_report, *self._failed_uploads], []
            for upload in uploads:
                self._upload(upload)

        self._try_once(upload_all)

    @cached_property
    def _client(self) -> MlflowClient:
        client, sweep = open_client(self._uri, self._note), self.sweep
        experiment = open_experiment(client, sweep, self._uri, self._note)
        if (sweep.experiment, sweep.experiment_id) != (experiment.name, experiment.experiment_id):
            sweep.experiment, sweep.experiment_id = experiment.name, experiment.experiment_id
            with suppress(StorageError):
                self._folder.write(sweep)  # Written now so that `ui` can open the sweep while it runs.
        return client

    @cached_property
    def _stored_runs(self) -> dict[str, StoredRun]:
        """The runs that MLflow already had for this sweep, by their `trial` tag."""
        runs = search_runs(self._client, str(self.sweep.experiment_id), sweep_filter(self.sweep))
        by_trial: dict[str, StoredRun] = {}
        for run in sorted(runs, key=lambda run: (not run.data.params, _is_deleted(run))):
            is_duplicate = by_trial.setdefault(run.data.tags.get("trial", ""), run) is not run
            if is_duplicate and not run.data.params and not _is_deleted(run):
                self._discard(run.info.run_id)  # The server created it after our request had timed out.
        for run in by_trial.values():
            if _DESCRIPTION_TAG not in run.data.tags and not _is_deleted(run):
                self._report_run_id = self._report_run_id or run.info.run_id
        return by_trial

    def _update(self, trial: TrialFolder, change: Callable[[Run], None]) -> None:
        def apply() -> None:
            if run := self._open_runs.get(trial.number) or self._find(trial):
                change(run)

        # An earlier pending update can be dropped, because reopening a run catches it up from the files.
        self._pending[trial.number] = apply
        self._flush()

    def _flush(self) -> None:
        for number in list(self._pending) if time.monotonic() >= self._retry_at else ():
            action = self._pending.pop(number)
            if not self._try(action):
                self._pending[number] = action  # It goes last, so one bad trial cannot block the others.
                return

    def _find(self, trial: TrialFolder) -> Run | None:
        """Open the trial's run, creating it if needed. None if the user deleted it and the trial is over."""
        stored = self._stored_runs.get(str(trial.number))
        if stored and _is_deleted(stored):
            if trial.read_result():
                return None
            run_id = stored.info.run_id
            if not _if_permitted(lambda: self._client.restore_run(run_id)):
                stored = None
        return self._open(trial, stored)

    def _replace(self, old: Run, trial: TrialFolder) -> Run:
        """Give the trial a new run. The old one can still be read among MLflow's deleted runs."""
        held_report = self._report_run_id == old.id
        self._set_tags(old.id, {"trial": f"{trial.number}, abandoned"})
        self._discard(old.id)
        del self._stored_runs[str(trial.number)]
        if held_report:
            self._report_run_id = None
        run = self._open(trial, None)
        for other in self._stored_runs.values() if held_report else ():
            if not _is_deleted(other):
                self._set_tags(other.info.run_id, {_DESCRIPTION_TAG: self._report_link()})
        return run

    def _discard(self, run_id: str) -> None:
        """Delete a run. MLflow's EDIT permission does not allow that, so else take it out of the sweep."""
        if not _if_permitted(lambda: self._client.delete_run(run_id)):
            self._client.set_terminated(run_id, "KILLED")
            self._set_tags(run_id, {"sweep": f"{self.sweep.name}, abandoned"})

    def _open(self, trial: TrialFolder, stored: StoredRun | None) -> Run:
        config = _config_of(trial, trial.read_result())
        run = Run(self._client, stored or self._create(trial, trial_name(config, self.sweep.keys)), trial)
        self._open_runs[trial.number], self._run_ids[trial.number] = run, run.id
        self._report_run_id = self._report_run_id or run.id
        run.catch_up(config)
        return run

    def _create(self, trial: TrialFolder, name: str) -> StoredRun:
        tags = _tags_from_environment() | {
            "sweep": self.sweep.name,
            "trial": str(trial.number),
            "command": format_command(self.sweep.arguments),
            "mlflow.runColor": _COLOURS[trial.number % len(_COLOURS)],
            _DESCRIPTION_TAG: self._report_run_id and self._report_link(),
        }
        # The first event's time is preferred, since copying a folder changes its modification time.
        started = next((event.time for event in trial.read_events()[0]), None) or trial.path.stat().st_mtime
        self.created += 1
        return self._client.create_run(
            str(self.sweep.experiment_id),
            int(started * 1000),
            {tag.key: tag.value for tag in entries.tags(tags)},
            entries.text(name, entries.MAX_KEY_LENGTH),
        )

    def _set_tags(self, run_id: str, tags: Mapping[str, str | None]) -> None:
        self._client.log_batch(run_id, tags=entries.tags(tags), synchronous=True)

    def _report_link(self) -> str:
        page = f"#/experiments/{self.sweep.experiment_id}/runs/{self._report_run_id}/artifacts"
        return f"[The report of this sweep]({page}/report.html?workflowType=machine_learning)"

    def _note(self, sentence: str) -> None:
        if sentence not in self.notes:  # Connecting may take several tries.
            self.notes.append(sentence)

    def _upload(self, upload: Action) -> None:
        """Artifacts live in a separate store, so a failure there must not hold back any run's results."""
        try:
            upload()
        except Exception as error:
            self._last_error = f"Some files could not be uploaded: {self._explain(error)}"
            self._failed_uploads.append(upload)

    def _try_once(self, action: Action) -> None:
        self._flush()
        if not self._try(action):
            self._lost_an_update = True

    def _try(self, action: Action) -> bool:
        """Run the action unless we are backing off, and return whether it succeeded."""
        if (started := time.monotonic()) < self._retry_at:
            return False
        try:
            action()
        except Exception as error:  # MLflow lets through the errors of SQLAlchemy, requests and the disk.
            self._last_error = self._explain(error)
            # Part of the update may have arrived, so the next try asks MLflow again what it has.
            self._open_runs.clear()
            self.__dict__.pop("_stored_runs", None)
            now = time.monotonic()
            backoff = _BACKOFF_FACTOR * (now - started) if is_server(self._uri) else _MAX_BACKOFF_SECONDS
            self._retry_at = now + min(backoff, _MAX_BACKOFF_SECONDS)
            return False
        return True

    def _explain(self, error: Exception) -> str:
        cause = error.__context__ if isinstance(error, MlflowException) else error
        if is_server(self._uri) and isinstance(cause, requests.ConnectionError | requests.Timeout):
            return hide_secrets(f"The server at {self._uri} did not answer.")
        return hide_secrets(first_line(error))[:300]


def _if_permitted(action: Action) -> bool:
    """Run the action, and return False if the server denies the user that right."""
    try:
        action()
    except MlflowException as error:
        if is_denied(error):
            return False
        raise
    return True


def _tags_from_environment() -> dict[str, str | None]:
    """The tags in MLFLOW_RUN_CONTEXT, which MLflow itself adds only in `start_run`."""
    try:
        tags = json.loads(os.environ.get("MLFLOW_RUN_CONTEXT") or "{}")
        return {key: hide_secrets(str(value)) for key, value in tags.items() if key != "mlflow.runName"}
    except (ValueError, AttributeError):
        raise RequestError('MLFLOW_RUN_CONTEXT must be a JSON object, such as {"team": "vision"}.') from None


def _is_deleted(run: StoredRun) -> bool:
    return bool(run.info.lifecycle_stage == "deleted")


def _config_of(trial: TrialFolder, result: Result | None) -> dict[str, Any]:
    try:
        return trial.read_config()
    except (RequestError, FileNotFoundError):
        if result is None:
            raise
        return result.config
