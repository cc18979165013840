"""`python -m runner continue TRIAL epochs=N`: train a finished trial further, in a new sweep."""

from collections.abc import Sequence
from functools import partial

from runner.cli import rerun
from runner.cli.flags import Parser
from runner.cli.trained import shown_path
from runner.common.text import format_command
from runner.config.plan import Plan, key_of
from runner.config.stored import stored_spec
from runner.errors import RequestError
from runner.optim import schedules
from runner.records.outputs import TrialFolder
from runner.records.result import Result
from runner.spec import Spec, factories
from runner.spec.trial import CHANGEABLE
from runner.sweep import final_states

# The stored state fixes all else, such as the model, the optimizer and the order of the batches.
_LENGTH = ("epochs", "steps", "patience", "stop_at_target")
_RATE = ("lr", "scheduler")
_OTHERS = ("name", "code", "device", "threads", "eval_every", "log_every", "tracking", "hydra.sweep.dir")


def main(arguments: Sequence[str]) -> int:
    parser = Parser("continue", "Train a finished trial on, with its optimizer and random state.")
    trial, settings = rerun.parse(parser, arguments)
    keys = set(map(key_of, settings))
    allowed = (*_LENGTH, *_RATE, *_OTHERS, *CHANGEABLE)
    for key in sorted(keys):
        if key not in allowed and key.partition(".")[0] not in allowed:
            raise RequestError(
                f"{key} cannot change in a trial that is trained on: only {', '.join(_LENGTH + _RATE)} "
                "and where it runs can. Use `rerun` to train from the start."
            )
    result = _finished(trial)
    if "epochs" in keys and "steps" not in keys and result.config.get("steps"):
        settings = [*settings, "steps=null"]
    return rerun.run("continue", trial, settings, partial(_check, trial, result))


def _finished(trial: TrialFolder) -> Result:
    name, result = shown_path(trial.path), trial.read_result()
    if result is None or result.status != "ok":
        status = result.status if result else "unfinished"
        raise RequestError(f"{name} is {status}, and only an `ok` trial can go on. Use `resume` or `rerun`.")
    if not final_states.files_of(trial):
        raise RequestError(
            f"{name} has no optimizer state. A trial keeps it only within its sweep's state_limit, without "
            "stop_after, and until `clean`; the first release kept none. To train for longer from the start: "
            f"{format_command(['rerun', name, 'epochs=N'])}"
        )
    return result


def _check(trial: TrialFolder, result: Result, plan: Plan) -> list[str]:
    before, done = stored_spec(trial, {}), result.metrics.steps or 0
    lengths = (event.values.get("epoch_steps") for event in trial.read_events()[0] if event.kind == "start")
    if not (epoch_steps := int(next(lengths, None) or 0)):
        raise RequestError(f"{trial.metrics_file} is missing or cut off. Restore it from a copy.")
    for spec in plan.specs:
        if spec.total_steps(epoch_steps) <= done:
            raise RequestError(
                f"The trial has trained {done / epoch_steps:.4g} epochs, or {done:,} steps. "
                f"Give a higher total, as in epochs={done // epoch_steps * 2 or 1}."
            )
        if result.stopped_early and spec.patience and spec.patience <= (before.patience or 0):
            raise RequestError("The trial ran out of patience. Raise it, or add patience=null.")
        if spec.stop_at_target and result.metrics.steps_to_target is not None:
            raise RequestError("The trial has reached its target. Add stop_at_target=false.")
    return list(dict.fromkeys(_rate(before, spec, done, epoch_steps) for spec in plan.specs))


def _rate(before: Spec, spec: Spec, done: int, epoch_steps: int) -> str:
    """What the learning rate will do."""
    name, total = f"scheduler={spec.scheduler.name}", spec.total_steps(epoch_steps)
    if (schedule := _built_in(spec, epoch_steps)) is None:
        if (spec.scheduler, spec.lr) != (before.scheduler, before.lr):
            raise RequestError(
                "Only a built-in schedule can take over, or change lr. Add scheduler=constant."
            )
        if spec.scheduler.target.endswith(".OneCycleLR"):
            raise RequestError("OneCycleLR cannot step past its end. Add scheduler=constant and an lr.")
        return (
            f"{name} goes on from step {done:,} with the length that it first had. Past that, most schedules "
            "stay at their last rate, which may be 0, and torch's cosine rises again. "
            "scheduler=constant replaces it."
        )
    first, last, earlier = schedule(done), schedule(total - 1), _built_in(before, epoch_steps)
    if first == last and earlier and earlier(done - 1) == first:
        return f"The learning rate stays at {first:.3g}."
    ended = f", having ended at {earlier(done - 1):.3g}" if earlier else ""
    return (
        f"{name} now spans all {total:,} steps. The rate goes on from {first:.3g}{ended}, and ends at "
        f"{last:.3g}. The steps so far keep the rates that they had."
    )


def _built_in(spec: Spec, epoch_steps: int) -> schedules.Schedule | None:
    """None for any other, since this process runs none of the user's code."""
    if spec.scheduler.target.rpartition(".")[0] != schedules.__name__:
        return None
    lengths = {"total_steps": spec.total_steps(epoch_steps), "epoch_steps": epoch_steps}
    offered = {"lr": spec.lr, "unit": spec.scheduler.arguments.get("unit"), **lengths}
    made: schedules.Schedule = factories.call(
        spec.scheduler, factories.resolve_scheduler(spec.scheduler), **offered
    )
    return made
