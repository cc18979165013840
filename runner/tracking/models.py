"""Has trials' models logged, by a process that may import torch."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from runner.common.redaction import hide_secrets
from runner.common.targets import finding_runner
from runner.records.outputs import TrialFolder
from runner.tracking.progress import TrackedTrial

# A run's tag that holds its model's URI. It is set last, so a run that has it has the whole model.
MODEL_TAG = "model_uri"


def has_model_to_log(trial: TrackedTrial) -> bool:
    """A trial has no weights if it only measured speed, or once `clean` has removed them."""
    files = (trial.folder.checkpoint_file, trial.folder.best_file)
    has_weights = any(any(file.parent.glob(f"{file.stem}.*")) for file in files)  # Keras has another suffix.
    is_ok = trial.result is not None and trial.result.status == "ok"
    return bool(trial.settings.get("tracking.log_model")) and is_ok and has_weights


def log_models(trials: Mapping[str, TrialFolder], uri: str | None) -> str | None:
    """Log each trial's model to the run with that id, and return what went wrong, if anything did."""
    # MLflow would copy a uv.lock into the model, and that may name `runner` as a package to install.
    variables = finding_runner() | {"MLFLOW_UV_AUTO_DETECT": "false"}
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "answer.json")
        paths = {run_id: str(trial.path) for run_id, trial in trials.items()}
        done = subprocess.run(
            [sys.executable, "-P", "-m", "runner.serving"],
            input=json.dumps(
                {"uri": uri, "trials": paths, "answer": str(answer), "path": list(map(str, sys.path))}
            ),
            env=os.environ | variables,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if not answer.exists():
            last_line = done.stderr.strip().rpartition("\n")[2][:300]
            return hide_secrets(
                f"The process that logs models ended with code {done.returncode}. {last_line}"
            )
        failures: dict[str, str] = json.loads(answer.read_text())
    if not failures:
        return None
    return f"No model was logged for trial {', '.join(failures)}: {next(iter(failures.values()))}"
