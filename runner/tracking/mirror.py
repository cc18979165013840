"""Copies a sweep's files into MLflow as they grow. A failure here never stops training."""

from collections.abc import Callable, Mapping
from contextlib import suppress

from mlflow import MlflowClient

from runner.errors import RequestError, StorageError
from runner.records.files import read_record
from runner.records.outputs import SweepFolder, TrialFolder
from runner.records.recipe import Reproduction
from runner.records.result import Event, Result, Sweep
from runner.records.tuning import Tuning
from runner.tracking import entries, labels, models
from runner.tracking.experiment import open_experiment, save_view
from runner.tracking.locations import is_remote
from runner.tracking.progress import TrackedTrial
from runner.tracking.retries import Retries
from runner.tracking.run import Run
from runner.tracking.store import open_client
from runner.tracking.sweep_runs import SweepRuns
from runner.tracking.view import saved_view


class Mirror:
    """Observes a sweep's trials (see `Watcher`) and keeps one MLflow run for each."""

    def __init__(self, folder: SweepFolder, sweep: Sweep, uri: str | None) -> None:
        self.notes: list[str] = []
        self._folder, self.sweep, self._uri = folder, sweep, uri
        self._trials: dict[int, TrackedTrial] = {}
        self._retries = Retries(uri, after_failure=lambda: self._runs.forget() if self._runs else None)
        self._client: MlflowClient
        self._runs: SweepRuns | None = None
        self._saved_view: str | None = None
        self._show_link: Callable[[Sweep], None] | None = None

    @property
    def created(self) -> int:
        return self._runs.created if self._runs else 0

    @property
    def problem(self) -> str | None:
        """Why MLflow lacks something, if it does."""
        return self._retries.problem

    def remarks(self) -> list[str]:
        if self.problem is None:
            return self.notes
        lacking = f"MLflow did not get everything, but the files are whole. {self.problem.rstrip('.')}."
        return [*self.notes, f"{lacking} To bring it up to date: python -m runner sync"]

    def connect_if_local(self) -> bool:
        """Open a local store now, since creating one would disturb a timed trial. Skip a remote one."""
        if not is_remote(self._uri):
            self._retries.attempt(self._connected)
        return not is_remote(self._uri)

    def connect(self) -> None:
        self._retries.once(self._connected)

    def announce(self, show_link: Callable[[Sweep], None]) -> None:
        """Have the sweep's link shown as soon as it works: now, or when a server that is down is back."""
        self._show_link = show_link
        self._retries.attempt(self._connected)

    def started(self, trial: TrialFolder) -> None:
        self._trials.pop(trial.number, None)
        self._update(trial, lambda runs, run, tracked: None)

    def progressed(self, trial: TrialFolder, events: list[Event]) -> None:
        if tracked := self._trials.get(trial.number):
            tracked.follow(events)

        def log(runs: SweepRuns, run: Run, tracked: TrackedTrial) -> None:
            run.log_curves(events, {} if trial.result_file.exists() else tracked.progress.figures)

        self._update(trial, log)

    def finished(self, trial: TrialFolder, result: Result) -> None:
        def finish(runs: SweepRuns, run: Run, tracked: TrackedTrial) -> None:
            if run.holds_another_attempt(result):
                run = runs.replace(run, tracked)
            run.log_result(result)
            runs.close(tracked)
            self._retries.upload(run.upload_files)

        if tracked := self._trials.get(trial.number):
            tracked.result = result
        self._update(trial, finish)

    def log_verdict(self, reproduction: Reproduction) -> None:
        overall = {
            "recipe": reproduction.name,
            "verdict": reproduction.verdict,
            "verdict.why": reproduction.why,
        }

        def tags(number: int) -> dict[str, str]:
            return overall | entries.published(
                check for check in reproduction.checks if number in check.trials
            )

        def log() -> None:
            runs = self._connected()
            for number, run_id in runs.ids.items():
                runs.set_tags(run_id, tags(number))

        self._retries.once(log)

    def log_tuning(self) -> None:
        def log() -> None:
            if tuning := read_record(self._folder.tuning_file, Tuning):
                runs = self._connected()
                for number, run_id in runs.ids.items():
                    runs.set_tags(run_id, tuning.tags(number))

        self._retries.once(log)

    def log_tags(self, by_trial: Mapping[int, Mapping[str, str]]) -> None:
        def log() -> None:
            runs = self._connected()
            for number in by_trial.keys() & runs.ids:
                runs.set_tags(runs.ids[number], by_trial[number])

        if by_trial:
            self._retries.once(log)

    def log_report(self) -> None:
        """End the sweep: upload the report, and give the uploads that failed a second try.

        Only the first run gets the report. A copy in every run would grow with the square of the sweep.
        """

        def upload_report() -> None:
            if self._runs and self._runs.report_run_id and self._folder.report_file.is_file():
                self._client.log_artifact(self._runs.report_run_id, str(self._folder.report_file))

        def upload_all() -> None:
            self._retries.repeat_failed_uploads()
            self._retries.upload(upload_report)

        self._retries.once(upload_all)

    def log_models(self) -> None:
        """Call it when no trial runs, since loading and uploading a model would slow one down."""

        def log() -> None:
            runs = self._connected()
            lacking = {runs.ids[t.number]: t.folder for t in wanted if runs.lacks_tag(t, models.MODEL_TAG)}
            if lacking and (failure := models.log_models(lacking, self._uri)):
                self._retries.give_up(failure)

        if wanted := list(filter(models.has_model_to_log, self._trials.values())):
            try:
                self._retries.once(log)
            except KeyboardInterrupt:
                self._retries.give_up("Logging the models was interrupted.")

    def _connected(self) -> SweepRuns:
        if self._runs is None:
            self._client, sweep = open_client(self._uri, self._note), self.sweep
            view = self._view()
            experiment = open_experiment(self._client, sweep, self._uri, self._note, view)
            self._runs, self._saved_view = SweepRuns(self._client, sweep), view
            if (sweep.experiment, sweep.experiment_id) != (experiment.name, experiment.experiment_id):
                sweep.experiment, sweep.experiment_id = experiment.name, experiment.experiment_id
                # A server's sweep that is copied here for a comparison still belongs to that server.
                if self._uri or not sweep.tracking_uri:
                    with suppress(StorageError):
                        self._folder.write(sweep)  # Now, so that `ui` can open the sweep while it runs.
        show_link, self._show_link = self._show_link, None
        if show_link:
            show_link(self.sweep)
        return self._runs

    def _update(self, trial: TrialFolder, change: Callable[[SweepRuns, Run, TrackedTrial], None]) -> None:
        def apply() -> None:
            tracked = self._track(trial)
            runs = self._connected()
            if run := runs.find(tracked):
                change(runs, run, tracked)
                self._label(runs, tracked)
                self._save_view()

        with suppress(RequestError, OSError):  # `apply` reports it.
            self._track(trial)
        # An earlier pending update can be dropped, because reopening a run catches it up from the files.
        self._retries.queue(trial.number, apply)

    def _track(self, trial: TrialFolder) -> TrackedTrial:
        if trial.number not in self._trials:
            self._trials[trial.number] = TrackedTrial.read(trial, self.sweep)
        return self._trials[trial.number]

    def _label(self, runs: SweepRuns, changed: TrackedTrial) -> None:
        """One trial's outcome can change the name of the group that it shares with its repeats."""
        same_setting = [trial for trial in self._trials.values() if trial.setting == changed.setting]
        for trial in same_setting:
            runs.label(trial, labels.group_name(trial, same_setting))

    def _view(self) -> str:
        trials = list(self._trials.values())
        if (
            not trials
        ):  # The link is opened before a trial starts, so the first one's settings shape the view.
            with suppress(RequestError, OSError):
                trials = [TrackedTrial.read(self._folder.trial(0), self.sweep)]
        return saved_view(self.sweep, trials=trials)

    def _save_view(self) -> None:
        if (view := self._view()) != self._saved_view:
            save_view(self._client, str(self.sweep.experiment_id), [self.sweep], view)
            self._saved_view = view

    def _note(self, sentence: str) -> None:
        if sentence not in self.notes:  # Connecting may take several tries.
            self.notes.append(sentence)
