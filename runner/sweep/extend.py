"""Adding values to a finished grid."""

import json
from collections.abc import Sequence
from typing import Any

from runner.common.redaction import with_secrets, without_secrets
from runner.common.text import format_command
from runner.config.plan import MAX_TRIALS, SWEEP_WIDE, Plan, PlannedTrial, by_fold, interleave, key_of
from runner.config.stored import stored_spec
from runner.errors import RequestError
from runner.records.outputs import SweepFolder
from runner.records.result import Sweep, flatten, spell
from runner.spec import Spec
from runner.sweep import preflight, provenance, recovery
from runner.sweep.auto_repeats import repeat_undecided
from runner.sweep.execute import Display, Outcome, Workload, preparing, run_sweep
from runner.sweep.launchers import torchrun
from runner.sweep.launchers.choice import choose_launcher
from runner.sweep.search import with_changes
from runner.sweep.trial_runner import TrialRunner
from runner.tracking.locations import stored_uri

_FIXED = (*SWEEP_WIDE, "repeats", "folds", "tracking", "hydra")


def check_is_grid(folder: SweepFolder) -> None:
    sweep, resume = folder.read(), format_command(["resume", folder.argument])
    if sweep.search:
        raise RequestError(
            f"{folder.argument} is a search. For more trials: {resume} hydra.sweeper.n_trials=N"
        )
    if folder.tuning_file.exists() or folder.protocol_file.exists():
        raise RequestError(f"`tune` or a recipe chose the trials of {folder.argument}. Start a new sweep.")
    if sweep.origin and sweep.origin.command == "continue":
        raise RequestError(f"{folder.argument} continues a trial. Run `continue` again with the new values.")
    if sweep.status != "finished":
        raise RequestError(f"{folder.argument} is not finished. Let it end first, or go on with it: {resume}")


def extend(
    folder: SweepFolder, plan: Plan, overrides: Sequence[str], display: Display, started: float
) -> Outcome:
    """`plan` is the sweep's first request. The new trials get the numbers after the old ones."""
    keys = [key_of(word) for word in overrides]
    if fixed := [key for key in keys if key.replace("/", ".").partition(".")[0] in _FIXED]:
        raise RequestError(
            f"{fixed[0]} holds for the whole sweep, so it cannot be extended. Start a new one."
        )
    sweep, numbers = folder.read(), folder.numbers()
    specs = _new_specs(folder, sweep, plan, overrides)
    order = interleave(len(specs), specs[0].planned_repeats)
    if len(numbers) + len(order) > MAX_TRIALS:
        raise RequestError(f"The sweep would have more than {MAX_TRIALS:,} trials. Add fewer values.")
    trials = [PlannedTrial(n, specs[index]) for n, index in enumerate(order, max(numbers, default=-1) + 1)]
    uri, is_local = stored_uri(sweep), specs[0].launcher == "local"
    torchrun.check_one_trial(specs, is_local)

    def launch(trial_runner: TrialRunner) -> None:
        launcher = choose_launcher(specs[0], trial_runner, display.warn)
        launcher.launch(trials)
        repeat_undecided(folder, sweep, launcher, display.warn)

    with preparing(specs, display, is_local) as children:
        if is_local:
            preflight.check_devices(specs, ["extend", folder.argument, *overrides], children)
            preflight.check_signatures([plan.specs[0], *specs], children)
        with recovery.claiming(folder):
            if folder.numbers() != numbers:
                raise RequestError(f"Another command has just extended {folder.argument}. Run this again.")
            for trial in trials:
                folder.trial(trial.number).write_config(trial.spec.as_config())
            provenance.store_yaml(plan.composer.used_files, folder)
            sweep.keys = list(dict.fromkeys([*sweep.keys, *keys]))
            sweep.trials = len(numbers) + len(trials)
            sweep.extensions = [*sweep.extensions, without_secrets(list(overrides))]
            return run_sweep(folder, sweep, Workload(launch, uri, children), display, started)


def _new_specs(folder: SweepFolder, sweep: Sweep, plan: Plan, overrides: Sequence[str]) -> list[Spec]:
    changes = with_secrets(sweep.changes)

    def specs_of(jobs: list[list[str]]) -> dict[str, Spec]:
        runs = [with_changes(spec, changes) for job in jobs for spec, _ in by_fold(plan.spec_of(job), job)]
        return {_identity(spec): spec for spec in runs}

    jobs = plan.jobs
    for earlier in sweep.extensions:
        jobs = plan.widened(jobs, earlier)
    stored = {_identity(spec): spec for spec in (stored_spec(trial, changes) for trial in folder.trials())}
    planned = specs_of(jobs)
    if unplanned := [spec for identity, spec in stored.items() if identity not in planned]:
        raise _changed_error(folder, _settings(unplanned[0]), [_settings(spec) for spec in planned.values()])
    try:
        wider = specs_of(plan.widened(jobs, overrides))
    except RequestError as error:
        raise RequestError(
            f"{error} The new values are added to: {format_command(sweep.arguments)}"
        ) from None
    if not (new := [spec for identity, spec in wider.items() if identity not in planned]):
        raise RequestError(f"{folder.argument} has {' '.join(overrides)} already. Give other values.")
    return [spec.model_copy(update={"tracking": next(iter(stored.values()), spec).tracking}) for spec in new]


def _settings(spec: Spec) -> dict[str, Any]:
    """Without `tracking`, which the environment may have filled in."""
    return flatten(without_secrets(spec.as_config()) | {"tracking": None})


def _identity(spec: Spec) -> str:
    return json.dumps(_settings(spec), sort_keys=True)


def _changed_error(
    folder: SweepFolder, stored: dict[str, Any], planned: list[dict[str, Any]]
) -> RequestError:
    def differing(now: dict[str, Any]) -> list[str]:
        return [key for key in stored | now if stored.get(key, ...) != now.get(key, ...)]

    nearest = min(planned, key=lambda now: len(differing(now)))
    key = differing(nearest)[0]
    return RequestError(
        f"{folder.argument} ran with {key}={spell(stored.get(key))}, but its command now gives "
        f"{spell(nearest.get(key))}, so new trials would not match it. Start a new sweep, or use `rerun`."
    )
