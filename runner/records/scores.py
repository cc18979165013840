"""The scores by which a stored trial is judged, whichever release stored it.

`checkpoint.pt` holds the weights that `result.scores` describe, and `best.pt` those of `result.best.scores`.
With `ema`, both are averaged weights. A trial is judged by its last weights. With `patience` it is judged by
its best, since it then trains on until it is past them.
"""

from dataclasses import dataclass
from typing import Literal

from runner.records.outputs import TrialFolder
from runner.records.result import Monitor, Result, Scores

# What the first release stored in `metrics`, in the order in which it is used to rank.
_RELEASED = {"accuracy": True, "perplexity": False, "loss": False}


@dataclass(frozen=True)
class RankingScore:
    name: str
    higher_is_better: bool
    value: float

    @property
    def cost(self) -> float:
        """Lower is better. Compare it only among scores of one name."""
        return -self.value if self.higher_is_better else self.value


def is_judged_by_best(result: Result) -> bool:
    """Whether `best.pt` is the trial's model, and not `checkpoint.pt`."""
    return result.best is not None and result.config.get("patience") is not None


def judged_weights(trial: TrialFolder) -> Literal["best", "last"]:
    result = trial.read_result()
    return "best" if result and is_judged_by_best(result) else "last"


def judged_scores(result: Result) -> Scores:
    if result.best and is_judged_by_best(result):
        return result.best.scores
    return result.scores or _released_scores(result)


def ranking_score(result: Result) -> RankingScore | None:
    """None if the trial has no such score. A trial that failed may have one, so check its status too."""
    scores = judged_scores(result).get("val", {})
    released = [Monitor(name=name, higher_is_better=higher) for name, higher in _RELEASED.items()]
    for monitor in [result.monitor] if result.monitor else released:
        if (value := scores.get(monitor.name)) is not None:
            return RankingScore(monitor.name, monitor.higher_is_better, value)
    return None


def _released_scores(result: Result) -> Scores:
    scores: Scores = {}
    for part in ("val", "test"):
        for name in sorted(_RELEASED, key=lambda name: name != "loss"):
            if (value := getattr(result.metrics, f"{part}_{name}", None)) is not None:
                scores.setdefault(part, {})[name] = value
    return scores
