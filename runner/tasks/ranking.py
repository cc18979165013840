"""How well scores rank the positives above the negatives."""

from dataclasses import dataclass

import torch
from torch import Tensor

from runner.records.diagnostics import RankingCurves

_CURVE_POINTS = 100


@dataclass(frozen=True)
class Ranking:
    """The true and false positives at each threshold, from the strictest down. Tied scores share one."""

    hits: Tensor
    false_alarms: Tensor

    @classmethod
    def of(cls, scores: Tensor, is_positive: Tensor) -> "Ranking | None":
        """None unless there are positives and negatives."""
        if is_positive.all() or not is_positive.any():
            return None
        scores, order = scores.sort(descending=True)
        ends = scores.unique_consecutive(return_counts=True)[1].cumsum(0)
        hits = is_positive[order].cumsum(0)[ends - 1]
        return cls(hits.double(), (ends - hits).double())

    @property
    def recall(self) -> Tensor:
        return _from(0, self.hits / self.hits[-1])

    @property
    def precision(self) -> Tensor:
        return _from(1, self.hits / (self.hits + self.false_alarms))

    @property
    def false_positive_rate(self) -> Tensor:
        return _from(0, self.false_alarms / self.false_alarms[-1])

    @property
    def auroc(self) -> float:
        return float(torch.trapezoid(self.recall, self.false_positive_rate))

    @property
    def average_precision(self) -> float:
        return float(self.recall.diff() @ self.precision[1:])

    @property
    def chance_error(self) -> float:
        """The standard error of the AUROC of random scores."""
        positives, negatives = float(self.hits[-1]), float(self.false_alarms[-1])
        return float(((positives + negatives + 1) / (12 * positives * negatives)) ** 0.5)

    def curves(self, name: str) -> RankingCurves:
        """Points at equal distances along the ROC curve, so that a rare class keeps its steep start."""
        way = self.recall + self.false_positive_rate
        marks = torch.linspace(0, 2, _CURVE_POINTS, dtype=way.dtype)
        kept = torch.searchsorted(way, marks).clamp_max(len(way) - 1).unique()

        def points(x: Tensor, y: Tensor) -> list[tuple[float, float]]:
            return [
                (round(a, 4), round(b, 4)) for a, b in zip(x[kept].tolist(), y[kept].tolist(), strict=True)
            ]

        return RankingCurves(
            name=name,
            roc=points(self.false_positive_rate, self.recall),
            precision_recall=points(self.recall, self.precision),
            auroc=self.auroc,
            average_precision=self.average_precision,
        )


def _from(first: float, values: Tensor) -> Tensor:
    return torch.cat([values.new_tensor([first]), values])
