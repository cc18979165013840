"""The cost that a search minimises, and the finding that names its best trial."""

import math
from collections.abc import Callable, Iterator

from runner.analysis.comparison import Comparison
from runner.common.text import format_bytes, format_number
from runner.records.result import Result
from runner.records.scores import judged_scores
from runner.spec.objective import ObjectiveName, objective_of

_PHRASES: dict[ObjectiveName, Callable[[float], str]] = {
    "loss": "a validation loss of {:#.3g}".format,
    "accuracy": "{:.1%} accuracy".format,
    "speed": lambda speed: f"{format_number(speed)} samples/s",
    "time_to_target": lambda seconds: f"{format_number(seconds)} s to the target",
    "memory": lambda size: f"{format_bytes(size)} of memory",
}


def cost(result: Result | None, name: ObjectiveName) -> float:
    """Lower is better. A trial that failed, or lacks the figure, is worse than any other."""
    value = _figure(result, name) if result and result.status == "ok" else None
    if value is None:
        return math.inf
    return -value if objective_of(name).maximises else value


def _figure(result: Result, name: ObjectiveName) -> float | None:
    objective = objective_of(name)
    if objective.score:
        return judged_scores(result).get("val", {}).get(objective.score)
    value: float | None = getattr(result.metrics, objective.metric)
    return value


def best_found(comparison: Comparison) -> Iterator[str]:
    if len(comparison.sweeps) != 1 or not (search := comparison.sweeps[0].record.search):
        return
    name, trials = search.objective, comparison.trials
    best = min(trials, key=lambda trial: cost(trial.result, name), default=None)
    if best is None or cost(best.result, name) == math.inf:
        yield f"No trial gave a figure for objective={name}."
        return
    row = next(row for row in comparison.rows if best in row.trials)
    value = _figure(best.result, name)
    assert value is not None
    figure = (
        _PHRASES[name](value) if name in _PHRASES else f"{objective_of(name).score} {format_number(value)}"
    )
    # Keep the sweeper's pick even if it learned nothing, so that it agrees with optimization_results.yaml.
    figure += ", but it learned nothing" * (best.result.learned is False)
    yield f"Best of {len(trials)} for objective={name}: #{row.label}, {comparison.name(row)}, with {figure}."
