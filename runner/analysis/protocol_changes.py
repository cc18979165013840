"""How the settings that ran depart from those that a recipe prescribes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from runner.analysis.comparison import Row
from runner.records.result import spell
from runner.spec import GROUPS

Flat = dict[str, Any]

# Settings that leave a protocol whole, and those that change only its time and memory.
_NEUTRAL = (
    *("device", "data_dir", "dataset.download.mirrors", "tracking", "mps", "repeats"),
    *("timeout", "stall_timeout", "checkpoint_every", "profile", "profiler", "verify"),
    *("objective", "launcher", "slurm", "keras.python"),
)
_SPEED_ONLY = (
    *("engine", "speedups", "compile", "workers", "persistent_workers", "threads", "parallel"),
    *("activations", "offload", "memory_limit", "untimed_steps", "log_every", "hooks"),
)
# Any other scheduler may follow the evaluations.
_FIXED_SCHEDULES = ("constant", "cosine", "one_cycle", "step")


class Change(NamedTuple):
    override: str
    is_speed_only: bool


class Departure(NamedTuple):
    nearest: Flat  # of the recipe's own trials
    changes: list[Change]


def departure(row: Row, protocol: Sequence[Flat], metrics: Sequence[str]) -> Departure:
    """`metrics` are those that the recipe has figures for."""
    return min(
        (Departure(own, list(_changes(row, own, metrics))) for own in protocol),
        key=lambda found: (sum(not change.is_speed_only for change in found.changes), len(found.changes)),
    )


def coverage(ran: Sequence[Departure], protocol: Sequence[Flat]) -> tuple[int, int]:
    """How many of the recipe's settings ran, and how many it has. Another framework's are a recipe apart."""

    def without_neutral(own: Flat) -> str:
        return repr({key: value for key, value in own.items() if not _is_among(key, _NEUTRAL)})

    frameworks = {found.nearest.get("framework") for found in ran}
    distinct = {repr(own): own for own in protocol if own.get("framework") in frameworks}
    asked = Counter(map(without_neutral, distinct.values()))
    return (asked & Counter(without_neutral(found.nearest) for found in ran)).total(), asked.total()


def _changes(row: Row, own: Flat, metrics: Sequence[str]) -> Iterator[Change]:
    settings = row.settings
    uses_target = settings["stop_at_target"] or any("to_target" in metric for metric in metrics)
    uses_evaluations = (
        uses_target
        or settings["scheduler"] not in _FIXED_SCHEDULES
        or any(metric.startswith("best_") for metric in metrics)
    )
    is_idle = {
        "target_accuracy": not uses_target,
        "epochs": settings["steps"] is not None,
        "tf32": row.trials[0].result.environment.device != "cuda",
    }
    swapped = [group for group in GROUPS if settings[group] != own[group]]
    for key in {**own, **settings}:
        goes_without_saying = key not in swapped and _is_among(key, swapped)
        is_neutral = is_idle.get(key) or _is_among(key, _NEUTRAL)
        if settings.get(key) != own.get(key) and not goes_without_saying and not is_neutral:
            is_speed_only = _is_among(key, _SPEED_ONLY) or (key == "eval_every" and not uses_evaluations)
            yield Change(f"{key}={spell(settings.get(key))}", is_speed_only)


def _is_among(key: str, keys: Sequence[str]) -> bool:
    return f"{key}.".startswith(tuple(f"{each}." for each in keys))
