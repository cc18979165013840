"""The child process's side of `predict`, `evaluate` and `export`. Failures are answered, not raised."""

import json
import pkgutil
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from runner.devices import failures
from runner.errors import JobError, RequestError, StorageError, TrialWarning
from runner.records.files import replacing
from runner.records.inference import Answer, ChosenTrial, progress_file

# Is told how many inputs are done, and how many there are if that is known.
Progress = Callable[[int, int | None], None]

_REPORT_SECONDS = 0.1


def answer(file: Path, job: str, chosen: dict[str, Any], options: dict[str, Any]) -> None:
    trial, found, reported = ChosenTrial.model_validate(chosen), Answer(), 0.0

    def progress(done: int, total: int | None) -> None:
        nonlocal reported
        reported = reported or time.monotonic()  # Quick work shows no bar.
        if time.monotonic() - reported > _REPORT_SECONDS:
            progress_file(file).write_text(json.dumps([done, total]))
            reported = time.monotonic()

    with warnings.catch_warnings(record=True, action="default", category=TrialWarning) as caught:
        try:
            if trial.spec.threads:
                torch.set_num_threads(trial.spec.threads)
            found.content = pkgutil.resolve_name(job)(trial, progress, **options)
        except (RequestError, JobError, StorageError) as error:
            found.reason, found.is_wrong_request = str(error), isinstance(error, RequestError)
        except Exception as error:
            traceback.print_exc()
            found.reason = failures.explain(error, trial.spec, None)[1].removesuffix(failures.SEE_LOG)
    found.warnings = [*dict.fromkeys(str(w.message) for w in caught or () if w.category is TrialWarning)]
    with replacing(file) as scratch:
        scratch.write_text(json.dumps(found.model_dump()))  # Unlike pydantic's, it takes any file's name.
