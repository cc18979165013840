"""The verdicts between the rows of a comparison. docs/verdicts.md has the method and its error rates."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from runner.analysis.row import Row, is_timing
from runner.analysis.shared_noise import SharedNoise
from runner.analysis.statistics import Difference
from runner.analysis.twins import score_kind
from runner.spec.repeats import stages
from runner.spec.scores import ScoreName

Verdict = Literal["faster", "slower", "higher", "lower", "better", "worse", "same", "cannot tell"]
TIES = ("same", "cannot tell")

# How often a sweep may call any equal settings different. It is short of 5%, because a t-test of a few runs
# errs somewhat more often than it should where their noise is unequal.
_RISK = 0.04
# What is left for the pairs that are clear beyond doubt, where shared noise has taken the rest.
_SPARE_RISK = 0.002
# Each row is another chance for a noisy baseline to look different. Past this many, the pairs share that.
_MANY_VERDICTS = 5
_SPEED = "samples_per_second"
# The scores that count right answers, and the tasks that give many answers for each sample.
_COUNTS = (
    *("accuracy", "balanced_accuracy", "top5_accuracy", "exact_match"),
    *("precision", "recall", "f1", "dice", "iou", "mcc", "kappa"),
)
_MANY_PER_SAMPLE = ("segmentation", "language_model")


class _Rule(NamedTuple):
    """When two rows that share their noise differ. A noisy row can pass for a quiet one in a few runs."""

    # By their own noise alone, at this risk for all the verdicts.
    alone: float
    # Or by the shared noise, at this risk for all the verdicts,
    shared: float
    # if their own noise agrees at this risk, and the gap is this many margins.
    agreeing: float
    margins: float = 1


# By the runs of the row that has fewer. Three runs cannot both guard against unequal noise and find a
# difference of 1.2x 95 times in 100, so they ask for a wide gap instead.
_RULES = {
    2: _Rule(alone=_SPARE_RISK, shared=0.01, agreeing=0.03),
    3: _Rule(alone=_SPARE_RISK, shared=0.05, agreeing=1, margins=2.1),
    4: _Rule(alone=_SPARE_RISK, shared=0.01, agreeing=0.035),
    5: _Rule(alone=0.02, shared=0.01, agreeing=0.02),
}


class Judge:
    def __init__(self, rows: Sequence[Row], margin: float, comparisons: int) -> None:
        """`comparisons` is how many verdicts share the risk."""
        self._rows, self._margin, self._comparisons = rows, margin, max(1, comparisons)
        self._noises: dict[object, SharedNoise[Row]] = {}

    def speed(self, row: Row, other: Row | None) -> Verdict | None:
        """None unless both rows were timed at least twice, on a quiet machine."""
        found = self.figure(row, other, _SPEED) if other else None
        return "faster" if found == "higher" else "slower" if found == "lower" else found

    def figure(self, row: Row, other: Row, metric: str) -> Verdict | None:
        """For a speed, a time or a size: `higher`, `lower`, `same` or `cannot tell`."""
        if row is other or row.mode != other.mode:
            return None
        sides = row.beside(other), other.beside(row)
        if is_timing(metric) and any(side.is_busy for side in sides):
            return None
        mine, theirs = (side.metric(metric) for side in sides)
        if not (mine and theirs and mine.is_log and theirs.is_log and (own := Difference.of(mine, theirs))):
            return None
        margin, risk = math.log1p(self._margin), _RISK / max(map(_looks, sides))
        shared = self._shared_difference(row, other, metric)
        # Here shared noise makes the error better known, but never smaller.
        tests = [own, replace(shared, error=max(shared.error, own.error))] if shared else [own]
        if any(test.is_within(margin, risk) for test in tests):
            return "same"
        if shared is None:
            is_clear = own.is_clear(risk / self._comparisons)
        else:
            rule = _RULES[min(mine.count, theirs.count)]
            agreeing = rule.agreeing * min(1, _MANY_VERDICTS / self._comparisons)
            is_likely = abs(own.gap) > rule.margins * margin and own.is_clear(agreeing)
            is_clear = (
                own.is_clear(rule.alone / self._comparisons)
                or tests[-1].is_clear(_SPARE_RISK / self._comparisons)
                or (is_likely and self._separates(row, other, metric, shared, rule.shared))
            )
        if is_clear and abs(own.gap) > margin:
            return "higher" if own.gap > 0 else "lower"
        return "cannot tell"

    def assumes_equal_noise(self, row: Row, other: Row | None) -> bool:
        """Whether a verdict on speed would be unsafe if one of the two were far noisier than the rest."""
        if not (other and row.speed and other.speed and self.speed(row, other) in ("faster", "slower")):
            return False
        own = Difference.of(row.speed, other.speed)
        is_shared = self._shared_difference(row, other, _SPEED) is not None
        return is_shared and own is not None and not own.is_clear(_RISK)

    def score(self, row: Row, other: Row | None) -> Verdict | None:
        """By the `monitor` score. None unless both rows finished several seeds or folds, and lost none."""
        if other is None or row is other or not (row.monitor and row.score and other.score):
            return None
        if score_kind(row) != score_kind(other):
            return None
        if not all(side.is_whole and side.planned_draws > 1 for side in (row, other)):
            return None
        name = row.monitor.name
        known = ScoreName.parse(name).known
        # 5% of an accuracy of 98% would be twice its errors, so the margin is a share of what it lacks.
        margin = self._margin * abs(other.score.mean - bool(known and known.higher_is_better))
        if row.by_draw(f"val_{name}") == other.by_draw(f"val_{name}"):
            return "same"
        tests = _score_differences(row, other, name)
        risk = _RISK / max(1, len(tests))
        if any(test.is_within(margin, risk) for test in tests):
            return "same"
        for test in tests:
            if abs(test.gap) > margin and test.is_clear(risk / self._comparisons):
                return "better" if (test.gap > 0) == row.monitor.higher_is_better else "worse"
        return "cannot tell" if tests else None

    def _shared_difference(self, row: Row, other: Row, metric: str) -> Difference | None:
        mine, theirs = self._noise(row, metric), self._noise(other, metric)
        if row not in mine.estimates or other not in theirs.estimates:
            return None
        if mine is theirs:
            return mine.difference(row, other)
        return Difference.of(mine.estimates[row], theirs.estimates[other])

    def _separates(self, row: Row, other: Row, metric: str, shared: Difference, risk: float) -> bool:
        noise = self._noise(row, metric)
        if other not in noise.estimates:
            return shared.is_clear(min(risk, _RISK) / self._comparisons)
        share = min(1, (len(noise.estimates) - 1) / self._comparisons)
        return noise.separates(row, other, risk * share)

    def _noise(self, row: Row, metric: str) -> SharedNoise[Row]:
        """`repeats=auto` shares none, since it can run on until a row's own noise is known."""
        if (key := (metric, _kind(row))) not in self._noises:
            can_share = is_timing(metric) and not row.max_repeats
            alike = [
                each for each in self._rows if can_share and _kind(each) == _kind(row) and not each.is_busy
            ]
            self._noises[key] = SharedNoise.of({each: own for each in alike if (own := each.metric(metric))})
        return self._noises[key]


def _kind(row: Row) -> object:
    """Rows that differ in these have no reason to be equally noisy."""
    return row.letter, *(row.settings.get(key) for key in ("mode", "device", "framework", "processes"))


def _looks(row: Row) -> int:
    """How often `repeats=auto` may judge the row. Each time is another chance of a false alarm."""
    return len(stages(row.max_repeats)) if row.max_repeats else 1


def _score_differences(row: Row, other: Row, name: str) -> list[Difference]:
    """Pairing cancels the luck of a shared seed or fold. Where there is little, Welch's test finds more."""
    mine, theirs = row.by_draw(f"val_{name}"), other.by_draw(f"val_{name}")
    found = [Difference.of(row.score, other.score)] if row.score and other.score else []
    if mine.keys() == theirs.keys() and (
        gaps := row.mean_over({key: mine[key] - theirs[key] for key in mine})
    ):
        found.append(Difference.paired(gaps))
    # A count moves in steps of one sample, so a few seeds can agree exactly by chance.
    result = row.ok_trials[0].result
    samples = name in _COUNTS and result.task not in _MANY_PER_SAMPLE and result.metrics.val_samples
    rounding = 1 / (samples * math.sqrt(len(mine))) if samples else 0.0
    return [replace(test, error=max(test.error, rounding)) for test in found if test]
