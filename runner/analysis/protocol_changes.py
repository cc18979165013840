"""Finds the protocol changes of a row: where its settings differ from those that its recipe prescribes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from runner.analysis.row import FOLD_KEY, Row
from runner.analysis.stored import comparable_settings
from runner.records.result import spell
from runner.spec import GROUPS

FlatSettings = dict[str, Any]

# Overriding these is no protocol change.
_NEUTRAL = (
    *("device", "data_dir", "dataset.download.mirrors", "tracking", "mps"),
    *("repeats", "max_repeats", "margin"),
    *("timeout", "stall_timeout", "checkpoint_every", "state_limit", "profile", "profiler", "verify"),
    *("objective", "launcher", "slurm", "keras.python"),
    *("experiment", "dataset.folds", "dataset.fold", "metrics"),
)
# Overriding these changes time and memory, but not what the model learns.
_SPEED_ONLY = (
    *("engine", "speedups", "compile", "workers", "persistent_workers", "threads", "parallel", "streams"),
    *("activations", "offload", "memory_limit", "untimed_steps", "log_every", "hooks"),
)
# These schedulers ignore the evaluations. Any other one may depend on them, as `plateau` does.
_FIXED_SCHEDULES = ("constant", "cosine", "one_cycle", "step")


class Change(NamedTuple):
    override: str
    is_speed_only: bool


class ProtocolDiff(NamedTuple):
    nearest: FlatSettings  # The recipe's trial that the row differs from least.
    changes: list[Change]


def diff_from_protocol(row: Row, protocol: Sequence[FlatSettings], metrics: Sequence[str]) -> ProtocolDiff:
    """`protocol` holds the settings of the recipe's trials, and `metrics` those with published figures."""
    return min(
        (ProtocolDiff(trial, list(_changes(row, comparable_settings(trial), metrics))) for trial in protocol),
        key=lambda diff: (sum(not change.is_speed_only for change in diff.changes), len(diff.changes)),
    )


def coverage(ran: Sequence[ProtocolDiff], protocol: Sequence[FlatSettings]) -> tuple[int, int]:
    """How many of the recipe's settings ran, and how many it has for the frameworks that ran."""

    def without_neutral(trial: FlatSettings) -> str:
        return repr({key: value for key, value in trial.items() if not _is_under(key, _NEUTRAL)})

    frameworks = {diff.nearest.get("framework") for diff in ran}
    distinct = {
        repr(trial | {FOLD_KEY: None}): trial for trial in protocol if trial.get("framework") in frameworks
    }
    prescribed = Counter(map(without_neutral, distinct.values()))
    covered = prescribed & Counter(without_neutral(diff.nearest) for diff in ran)
    return covered.total(), prescribed.total()


def _changes(row: Row, prescribed: FlatSettings, metrics: Sequence[str]) -> Iterator[Change]:
    settings = row.settings
    uses_target = settings["stop_at_target"] or any("to_target" in metric for metric in metrics)
    uses_evaluations = (
        uses_target
        or settings["scheduler"] not in _FIXED_SCHEDULES
        or any(metric.startswith("best_") for metric in metrics)
    )
    has_no_effect = {
        "target_accuracy": not uses_target,
        "seed": len(row.seeds) > 1,  # A mean over seeds is a better estimate of the same figure.
        "epochs": settings["steps"] is not None,
        "tf32": row.trials[0].result.environment.device != "cuda",
    }
    swapped = [group for group in GROUPS if settings.get(group) != prescribed.get(group)]
    for key in {**prescribed, **settings}:
        # For `model=lenet`, report that choice alone and not each of the model's arguments.
        follows_from_swap = key not in swapped and _is_under(key, swapped)
        is_neutral = has_no_effect.get(key) or _is_under(key, _NEUTRAL)
        if settings.get(key) != prescribed.get(key) and not follows_from_swap and not is_neutral:
            is_speed_only = _is_under(key, _SPEED_ONLY) or (key == "eval_every" and not uses_evaluations)
            yield Change(f"{key}={spell(settings.get(key))}", is_speed_only)


def _is_under(key: str, parents: Sequence[str]) -> bool:
    """Whether `key` is one of `parents`, or is nested in one."""
    return f"{key}.".startswith(tuple(f"{parent}." for parent in parents))
