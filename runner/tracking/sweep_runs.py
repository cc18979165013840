"""A sweep's runs in MLflow: finds, creates and replaces them, so that each trial has exactly one."""

import json
import os
from collections.abc import Callable, Mapping
from functools import cached_property

from mlflow import MlflowClient
from mlflow.entities import Run as StoredRun
from mlflow.exceptions import MlflowException

from runner.common.redaction import hide_secrets
from runner.common.text import format_command
from runner.errors import RequestError
from runner.records.result import Sweep
from runner.tracking import entries, labels
from runner.tracking.experiment import is_deleted, is_denied, runs_of
from runner.tracking.locations import report_page, table_page
from runner.tracking.progress import TrackedTrial
from runner.tracking.run import Run

_DESCRIPTION_TAG = "mlflow.note.content"
_COLOUR_TAG = "mlflow.runColor"
_NAME_TAG = "mlflow.runName"
# The id of the run that holds the sweep's report.
_REPORT_TAG = "report_run"


class SweepRuns:
    def __init__(self, client: MlflowClient, sweep: Sweep) -> None:
        self.created = 0
        self.report_run_id: str | None = None
        # These three are keyed by trial number.
        self.ids: dict[int, str] = {}
        self._open_runs: dict[int, Run] = {}
        self._tags: dict[int, dict[str, str]] = {}
        self._client, self._sweep = client, sweep

    def find(self, trial: TrackedTrial) -> Run | None:
        """Open the trial's run, creating it if needed. None if the user deleted it and the trial is over."""
        if run := self._open_runs.get(trial.number):
            return run
        stored = self._stored.get(str(trial.number))
        if stored and is_deleted(stored):
            if trial.result:
                return None
            run_id = stored.info.run_id
            if not _if_permitted(lambda: self._client.restore_run(run_id)):
                stored = None
        return self._open(trial, stored or self._create(trial))

    def replace(self, old: Run, trial: TrackedTrial) -> Run:
        """Give the trial a new run. The old one can still be read among MLflow's deleted runs."""
        held_report = self.report_run_id == old.id
        self.set_tags(old.id, {"trial": f"{trial.number}, abandoned"})
        self._discard(old.id)
        del self._stored[str(trial.number)]
        if held_report:
            self.report_run_id = None
        run = self._open(trial, self._create(trial))
        for other in self._stored.values() if held_report else ():
            if not is_deleted(other):
                self.set_tags(other.info.run_id, self._links())
        return run

    def close(self, trial: TrackedTrial) -> None:
        self._open_runs.pop(trial.number, None)

    def forget(self) -> None:
        """Part of a failed update may have arrived, so ask MLflow again what it has."""
        self._open_runs.clear()
        self.__dict__.pop("_stored", None)

    def label(self, trial: TrackedTrial, group: str) -> None:
        """Bring the run's name and the tags of the table up to date."""
        if (held := self._tags.get(trial.number)) is not None:
            tags = {"outcome": trial.outcome, "setting": group}
            if labels.is_our_name(held.get(_NAME_TAG, ""), trial):
                tags[_NAME_TAG] = entries.text(labels.run_name(trial), entries.MAX_KEY_LENGTH)
            self._change_tags(trial.number, tags)

    def lacks_tag(self, trial: TrackedTrial, tag: str) -> bool:
        """False for a trial that has no run."""
        return trial.number in self._tags and tag not in self._tags[trial.number]

    def set_tags(self, run_id: str, tags: Mapping[str, str | None]) -> None:
        self._client.log_batch(run_id, tags=entries.tags(tags), synchronous=True)

    @cached_property
    def _stored(self) -> dict[str, StoredRun]:
        """The runs that MLflow already had for this sweep, by their `trial` tag."""
        by_trial: dict[str, StoredRun] = {}
        runs = runs_of(self._client, self._sweep)
        for run in sorted(runs, key=lambda run: (not run.data.params, is_deleted(run))):
            is_duplicate = by_trial.setdefault(run.data.tags.get("trial", ""), run) is not run
            if is_duplicate and not run.data.params and not is_deleted(run):
                self._discard(run.info.run_id)  # The server created it after our request had timed out.
        holders = (run.info.run_id for run in by_trial.values() if _holds_report(run))
        self.report_run_id = self.report_run_id or next(holders, None)
        return by_trial

    def _open(self, trial: TrackedTrial, stored: StoredRun) -> Run:
        run = self._open_runs[trial.number] = Run(self._client, stored, trial.folder)
        held = self._tags[trial.number] = dict(stored.data.tags)
        self.ids[trial.number] = run.id
        self.report_run_id = self.report_run_id or run.id
        tags = {} if held.get(_REPORT_TAG) == self.report_run_id else self._links()
        if "outcome" not in held:  # The first release made this run, in a colour that may be black.
            tags[_COLOUR_TAG] = labels.colour(self._sweep, trial.number)
        if not held.get(_DESCRIPTION_TAG, "[The report").startswith("[The report"):
            tags.pop(_DESCRIPTION_TAG, None)  # The user wrote it.
        self._change_tags(trial.number, tags)
        run.catch_up(trial.config)
        return run

    def _create(self, trial: TrackedTrial) -> StoredRun:
        tags = (
            _tags_from_environment() | self._identity(trial) | (self._links() if self.report_run_id else {})
        )
        # The first event's time is preferred, since copying a folder changes its modification time.
        first_event = next((event.time for event in trial.folder.read_events()[0]), None)
        self.created += 1
        return self._client.create_run(
            str(self._sweep.experiment_id),
            int(1000 * (first_event or trial.folder.path.stat().st_mtime)),
            {tag.key: tag.value for tag in entries.tags(tags)},
            entries.text(labels.run_name(trial), entries.MAX_KEY_LENGTH),
        )

    def _identity(self, trial: TrackedTrial) -> dict[str, str]:
        return {
            "sweep": self._sweep.name,
            "name": self._sweep.label or "",
            "trial": str(trial.number),
            "command": format_command(self._sweep.arguments),
            "outcome": trial.outcome,
            _COLOUR_TAG: labels.colour(self._sweep, trial.number),
        }

    def _links(self) -> dict[str, str]:
        report = report_page(self._sweep, str(self.report_run_id))
        description = f"[The report of this sweep]({report}), and [its table]({table_page([self._sweep])})"
        return {_REPORT_TAG: str(self.report_run_id), _DESCRIPTION_TAG: description}

    def _change_tags(self, number: int, tags: Mapping[str, str]) -> None:
        held = self._tags[number]
        if changed := {key: value for key, value in tags.items() if held.get(key) != value}:
            self.set_tags(self.ids[number], changed)
            held.update(changed)

    def _discard(self, run_id: str) -> None:
        """Delete a run. MLflow's EDIT permission does not allow that, so else take it out of the sweep."""
        if not _if_permitted(lambda: self._client.delete_run(run_id)):
            self._client.set_terminated(run_id, "KILLED")
            self.set_tags(run_id, {"sweep": f"{self._sweep.name}, abandoned"})


def _holds_report(run: StoredRun) -> bool:
    tags = run.data.tags
    # The first release left the description out of that one run.
    holds = tags[_REPORT_TAG] == run.info.run_id if _REPORT_TAG in tags else _DESCRIPTION_TAG not in tags
    return holds and not is_deleted(run)


def _if_permitted(action: Callable[[], object]) -> bool:
    """Run the action, and return False if the server denies the user that right."""
    try:
        action()
    except MlflowException as error:
        if is_denied(error):
            return False
        raise
    return True


def _tags_from_environment() -> dict[str, str]:
    """The tags in MLFLOW_RUN_CONTEXT, which MLflow itself adds only in `start_run`."""
    try:
        tags = json.loads(os.environ.get("MLFLOW_RUN_CONTEXT") or "{}")
        return {key: hide_secrets(str(value)) for key, value in tags.items() if key != _NAME_TAG}
    except (ValueError, AttributeError):
        raise RequestError('MLFLOW_RUN_CONTEXT must be a JSON object, such as {"team": "vision"}.') from None
