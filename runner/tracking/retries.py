"""Sends updates to MLflow, and tries again later when it fails. No error gets past this module."""

import time
from collections.abc import Callable

import requests
from mlflow.exceptions import MlflowException

from runner.common.redaction import hide_secrets
from runner.common.text import first_line
from runner.tracking.locations import is_server

_MAX_BACKOFF_SECONDS = 30
# After a failed request, a server is left alone for this many times as long as the request took.
# So a server that hangs is asked rarely, and one that refuses at once is asked again soon.
_BACKOFF_FACTOR = 3

Action = Callable[[], object]


class Retries:
    def __init__(self, uri: str | None, after_failure: Action) -> None:
        self._uri, self._after_failure = uri, after_failure
        self._pending: dict[int, Action] = {}
        self._failed_uploads: list[Action] = []
        self._retry_at = 0.0
        self._lost_an_update = False
        self._last_error: str | None = None

    @property
    def problem(self) -> str | None:
        """Why MLflow lacks something, if it does."""
        return self._last_error if self._pending or self._failed_uploads or self._lost_an_update else None

    def queue(self, trial_number: int, action: Action) -> None:
        """Run the action now or later. It replaces the one that the same trial has waiting."""
        self._pending[trial_number] = action
        self._flush()

    def once(self, action: Action) -> None:
        self._flush()
        if not self.attempt(action):
            self._lost_an_update = True

    def give_up(self, reason: str) -> None:
        self._last_error, self._lost_an_update = reason, True

    def attempt(self, action: Action) -> bool:
        """Run the action unless we are backing off, and return whether it succeeded."""
        if (started := time.monotonic()) < self._retry_at:
            return False
        try:
            action()
        except Exception as error:  # MLflow lets through the errors of SQLAlchemy, requests and the disk.
            self._last_error = explain(error, self._uri)
            self._after_failure()
            now = time.monotonic()
            backoff = _BACKOFF_FACTOR * (now - started) if is_server(self._uri) else _MAX_BACKOFF_SECONDS
            self._retry_at = now + min(backoff, _MAX_BACKOFF_SECONDS)
            return False
        return True

    def upload(self, upload: Action) -> None:
        """Artifacts live in a separate store, so a failure there must not hold back any run's results."""
        try:
            upload()
        except Exception as error:
            self._last_error = f"Some files could not be uploaded: {explain(error, self._uri)}"
            self._failed_uploads.append(upload)

    def repeat_failed_uploads(self) -> None:
        uploads, self._failed_uploads = self._failed_uploads, []
        for upload in uploads:
            self.upload(upload)

    def _flush(self) -> None:
        for number in list(self._pending) if time.monotonic() >= self._retry_at else ():
            action = self._pending.pop(number)
            if not self.attempt(action):
                self._pending[number] = action  # It goes last, so one bad trial cannot block the others.
                return


def explain(error: Exception, uri: str | None) -> str:
    cause = error.__context__ if isinstance(error, MlflowException) else error
    if is_server(uri) and isinstance(cause, requests.ConnectionError | requests.Timeout):
        return hide_secrets(f"The server at {uri} did not answer.")
    return hide_secrets(first_line(error))[:300]
