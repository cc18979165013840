"""Continuing a sweep from where it stopped."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from runner.common.locks import is_held
from runner.common.redaction import hide_secrets, with_secrets
from runner.config.multirun import Multirun
from runner.config.plan import MAX_TRIALS, Plan, PlannedTrial
from runner.config.stored import stored_spec
from runner.errors import RequestError
from runner.records.outputs import SweepFolder
from runner.records.result import Sweep
from runner.spec import Spec
from runner.sweep import recovery
from runner.sweep.auto_repeats import repeat_undecided, to_repeat
from runner.sweep.conclusion import is_unfinished
from runner.sweep.execute import Display, Outcome, Workload, preparing, run_sweep
from runner.sweep.launchers import torchrun
from runner.sweep.launchers.choice import choose_launcher
from runner.sweep.launchers.slurm import queue
from runner.sweep.search import Search, with_changes
from runner.sweep.trial_runner import TrialRunner
from runner.tracking.locations import stored_uri

MORE_TRIALS = "hydra.sweeper.n_trials"


def resume(
    folder: SweepFolder,
    changes: Mapping[str, Any],
    plan_of: Callable[[SweepFolder], Plan],
    display: Display,
    started: float,
) -> Outcome:
    """Each trial runs as its stored config.yaml says, even if conf/ has changed.

    Only a search, which has yet to pick its further trials, is planned again from its arguments.
    """
    sweep, changes = folder.read(), dict(changes)
    plan = plan_of(folder) if sweep.search else None
    if MORE_TRIALS in changes:
        _set_trial_count(sweep, folder, changes.pop(MORE_TRIALS), plan.trials_per_pick if plan else 1)
    uri = stored_uri(sweep, changes.get("tracking.uri"))
    sweep.tracking_uri = uri and hide_secrets(uri)
    with recovery.claiming(folder):
        on_slurm = queue.queued(folder).keys()
        recovery.finalize(folder)
        unfinished = [trial for trial in folder.trials() if is_unfinished(trial)]
        earlier = with_secrets(sweep.changes)
        if "dataset.path" in changes:
            _check_one_dataset([stored_spec(trial, earlier) for trial in unfinished])
        changes = earlier | changes
        sweep.changes = {key: value for key, value in changes.items() if key != "tracking.uri"}
        trials = [PlannedTrial(trial.number, stored_spec(trial, changes)) for trial in unfinished]
        # A search's further trials are not known yet, so the plan's samples stand in for them.
        samples = [with_changes(spec, changes) for spec in plan.specs] if plan else []
        # So do the trials that `repeats=auto` is about to repeat.
        samples += [stored_spec(folder.trial(number), changes) for number in to_repeat(folder)]
        needed = [*(trial.spec for trial in trials), *samples]
        is_local = all(spec.launcher == "local" for spec in needed)
        for trial in unfinished:
            # The Slurm launcher can wait for a queued job. No launcher can take over a local process.
            if is_local if trial.number in on_slurm else is_held(trial.marker):
                raise RequestError(
                    f"Trial {trial.number} of {folder.argument} is still running. Wait for it to end."
                )
        torchrun.check_one_trial(needed, is_local and plan is None)

        def launch(trial_runner: TrialRunner) -> None:
            if not needed:
                return
            launcher = choose_launcher(needed[0], trial_runner, display.warn)
            launcher.launch(trials)
            repeat_undecided(folder, sweep, launcher, display.warn)
            if plan:
                with Multirun(plan, folder.path) as multirun:
                    Search(multirun, folder, sweep, launcher, changes).run(display.warn)

        with preparing(needed, display, is_local) as children:
            work = Workload(launch, uri, children, resumed=[trial.number for trial in trials])
            return run_sweep(folder, sweep, work, display, started)


def _check_one_dataset(specs: Sequence[Spec]) -> None:
    if len({spec.dataset.path for spec in specs} - {None}) > 1:
        raise RequestError(
            "The unfinished trials read different data, so one dataset.path cannot serve them. "
            "Put the data back, or correct the path in each trial's config.yaml."
        )


def _set_trial_count(sweep: Sweep, folder: SweepFolder, trials: object, per_pick: int) -> None:
    if sweep.search is None:
        raise RequestError(f"{folder.argument} is not a search. Leave out {MORE_TRIALS}.")
    lowest = max(folder.numbers(), default=0) // per_pick + 1
    if type(trials) is not int or not lowest <= trials <= MAX_TRIALS:
        raise RequestError(
            f"{MORE_TRIALS} counts the search's trials in all. Give a number from {lowest} to {MAX_TRIALS:,}."
        )
    sweep.search.trials = trials
