"""The cost that a search minimises, and the finding that names its best trial."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from statistics import fmean

from runner.analysis.comparison import Comparison
from runner.analysis.stored import Trial
from runner.common.text import format_bytes, format_number
from runner.records.result import Result
from runner.records.scores import judged_scores
from runner.spec.objective import ENERGY_OBJECTIVES, ObjectiveName, objective_of

_PHRASES: dict[ObjectiveName, Callable[[float], str]] = {
    "loss": "a validation loss of {:#.3g}".format,
    "accuracy": "{:.1%} accuracy".format,
    "speed": lambda speed: f"{format_number(speed)} samples/s",
    "latency": lambda ms: f"a median latency of {format_number(ms)} ms",
    "time_to_target": lambda seconds: f"{format_number(seconds)} s to the target",
    "memory": lambda size: f"{format_bytes(size)} of memory",
    "energy": lambda joules: f"{format_number(joules)} J per sample",
    "power": lambda watts: f"{format_number(watts)} W",
}


def cost(result: Result | None, name: ObjectiveName, sweep: Iterable[Result | None] = ()) -> float:
    """Lower is better. A trial that failed, also in `verify=true`, or lacks the figure, is the worst.

    `sweep` gives all results in order. A counter that stalls would flatter a trial, so its energy must be
    measured as the first one's was.
    """
    value = _figure(result, name) if result and _is_sound(result) else None
    if result and name in ENERGY_OBJECTIVES:
        bases = (other.energy_basis for other in sweep if other and other.status == "ok")
        value = value if result.energy_basis == next(filter(None, bases), result.energy_basis) else None
    if value is None:
        return math.inf
    return -value if objective_of(name).maximises else value


def _is_sound(result: Result) -> bool:
    return result.status == "ok" and result.verified is not False


def _figure(result: Result, name: ObjectiveName) -> float | None:
    objective = objective_of(name)
    if objective.score:
        return judged_scores(result).get("val", {}).get(objective.score)
    value: float | None = getattr(result.metrics, objective.metric)
    return value


def best_found(comparison: Comparison) -> Iterator[str]:
    if len(comparison.sweeps) != 1 or not (search := comparison.sweeps[0].record.search):
        return
    name, rows = search.objective, {trial.number: row for row in comparison.rows for trial in row.trials}
    # With folds, each pick of the sweeper has that many trials in a row, and is judged by their mean.
    size = next((row.folds for row in comparison.rows if row.folds), 1)
    picks: dict[int, list[Trial]] = defaultdict(list)
    for trial in comparison.trials:
        picks[trial.number // size].append(trial)
    results = [trial.result for trial in comparison.trials]
    costs = {
        pick: fmean(cost(t.result, name, results) for t in own)
        for pick, own in picks.items()
        if len(own) == size
    }
    if min(costs.values(), default=math.inf) == math.inf:
        yield f"No trial gave a figure for objective={name}."
        return
    best = picks[min(costs, key=costs.__getitem__)]
    row, value = rows[best[0].number], fmean(_figure(trial.result, name) or 0 for trial in best)
    figure = (
        _PHRASES[name](value) if name in _PHRASES else f"{objective_of(name).score} {format_number(value)}"
    )
    figure += " as a partial sum" * (name in ENERGY_OBJECTIVES and bool(best[0].result.energy_lacks))
    figure += f" as the mean of {size} folds" * (size > 1)
    is_timed = not objective_of(name).score and name != "memory"
    figure += " on a busy machine" * (is_timed and any(trial.result.busy for trial in best))
    # Keep the sweeper's pick even if it learned nothing, so that it agrees with optimization_results.yaml.
    figure += ", but it learned nothing" * all(trial.result.learned is False for trial in best)
    # The row bears the number of its first trial, which may be another seed's.
    winner = f"#{best[0].number}, {comparison.name(row)}"
    yield f"Best of {len(picks)} for objective={name}: {winner}, with {figure}."
    finished = [result for result in results if _is_sound(result)]
    if name in ENERGY_OBJECTIVES and (left := sum(cost(r, name, results) == math.inf for r in finished)):
        yield f"{left} of the trials counted as failed: their energy is unknown, or was measured otherwise."
    if is_timed and (busy := sum(r.busy for r in finished)):
        yield f"{busy} of the trials ran on a busy machine, which may have misled the search."
