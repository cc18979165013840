"""Taking up a sweep where it stopped."""

from collections.abc import Mapping
from typing import Any

from runner.config.plan import Task
from runner.config.stored import stored_spec
from runner.errors import RequestError
from runner.locks import is_held
from runner.outputs import DamagedError, SweepFolder, TrialFolder
from runner.redaction import hide_secrets
from runner.result import RESUMABLE
from runner.sweep import recovery
from runner.sweep.execute import Display, Outcome, Work, conduct, preparing
from runner.tracking.locations import stored_uri


def resume(folder: SweepFolder, changes: Mapping[str, Any], display: Display, started: float) -> Outcome:
    """Each trial runs as its stored config.yaml says, whatever has become of conf/ since."""
    sweep = folder.read()
    uri = stored_uri(sweep, changes.get("tracking.uri"))
    sweep.tracking_uri = uri and hide_secrets(uri)
    with recovery.claiming(folder):
        recovery.settle(folder)
        left = [trial for trial in folder.trials() if _is_unfinished(trial)]
        if running := [trial.number for trial in left if is_held(trial.marker)]:
            raise RequestError(
                f"Trial {running[0]} of {folder.argument} is still running. Wait for it to end."
            )
        specs = {trial.number: stored_spec(trial, changes) for trial in left}

        def launch(task: Task) -> None:
            for number, spec in specs.items():
                task(number, spec)

        with preparing(list(specs.values()), display, is_local=True) as children:
            return conduct(folder, sweep, Work(launch, uri, children, again=specs.keys()), display, started)


def _is_unfinished(trial: TrialFolder) -> bool:
    try:
        result = trial.read_result()
    except DamagedError:
        return True
    return result is None or result.status in RESUMABLE
