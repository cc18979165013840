"""Any number of labels for each sample."""

import math
from collections.abc import Callable
from statistics import fmean
from typing import Any

from torch import Tensor, nn

from runner.data.loaded import Examples
from runner.records.diagnostics import Diagnostics
from runner.records.targets import TargetInfo
from runner.tasks.base import Observed
from runner.tasks.losses import mean_loss
from runner.tasks.mistakes import MAX_CURVES, worst_mistakes
from runner.tasks.outputs import as_rows
from runner.tasks.ranking import Ranking
from runner.tasks.supervised import Supervised

_THRESHOLD = 0.5


class Multilabel(Supervised):
    """AUROC leads, since a model that ranks rare labels well may still put none above the threshold."""

    monitor = "auroc"
    higher_is_better = True
    modality = "images"
    target_kind = "labels"
    default_loss = "bce"
    supports_cuda_graphs = True
    frameworks = ("torch", "mlx")

    def __init__(self, loss_function: Callable[..., Any], target_info: TargetInfo) -> None:
        super().__init__()
        self.loss_function, self.labels = loss_function, target_info.names
        self.sums_gradients = getattr(loss_function, "reduction", None) == "sum"

    def fits(self, tensor: Tensor) -> bool:
        return (tensor.shape[1:] or (1,)) == (len(self.labels),)

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        return mean_loss(self.loss_function, self._rows(outputs), targets, self.sums_gradients)

    def probabilities(self, outputs: Any) -> Tensor:
        rows = self._rows(outputs)
        return rows if isinstance(self.loss_function, nn.BCELoss) else rows.sigmoid()

    def why_no_mixing(self) -> str | None:
        return None

    def predict(self, outputs: Any) -> Tensor:
        return self.probabilities(outputs) > _THRESHOLD

    def answers(self, outputs: Any) -> dict[str, list[Any]]:
        columns = zip(self.labels, self.probabilities(outputs).T.tolist(), strict=True)
        return {
            "prediction": [self._listed(marks) for marks in self.predict(outputs)],
            **{f"probability_{label}": column for label, column in columns},
        }

    def observe(self, outputs: Any, targets: Tensor) -> Observed:
        return {"probabilities": self.probabilities(outputs), "true": targets > 0.5}

    def scores(self, observed: Observed) -> dict[str, float]:
        """Means over the labels, leaving out those for which a score is undefined."""
        true, predicted = observed["true"], observed["probabilities"] > _THRESHOLD
        rankings = self._rankings(observed).values()
        return {
            "auroc": _mean([ranking.auroc for ranking in rankings]),
            "average_precision": _mean([ranking.average_precision for ranking in rankings]),
            "f1": float(
                (2 * (true & predicted).sum(0).double() / (true.sum(0) + predicted.sum(0))).nanmean()
            ),
            "exact_match": float((true == predicted).all(1).double().mean()),
        }

    def baseline(self, observed: Observed) -> float | None:
        return 0.5 if self._rankings(observed) else None

    def standard_error(self, observed: Observed, baseline: float) -> float:
        """The labels may go together, so their errors are not assumed to cancel."""
        return _mean([ranking.chance_error for ranking in self._rankings(observed).values()])

    def metric_inputs(self, outputs: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
        return self.probabilities(outputs), targets.long()

    def metric_arguments(self) -> dict[str, Any]:
        return {"task": "multilabel", "num_labels": len(self.labels)}

    def diagnose(self, observed: Observed, examples: Examples) -> Diagnostics:
        probabilities, true = observed["probabilities"], observed["true"]
        predicted = probabilities > _THRESHOLD
        weakest = sorted(self._rankings(observed).items(), key=lambda each: each[1].auroc)[:MAX_CURVES]

        def describe(row: int) -> tuple[str, str, str]:
            wrong = int((true[row] != predicted[row]).sum())
            return (
                self._listed(true[row]),
                self._listed(predicted[row]),
                f"{wrong} of {len(self.labels)} labels wrong",
            )

        badness = ((probabilities - true.float()).abs() * (true != predicted)).sum(1)
        return Diagnostics(
            curves=[ranking.curves(label) for label, ranking in weakest],
            mistakes=worst_mistakes(badness, examples, describe),
        )

    def _rows(self, outputs: Any) -> Tensor:
        return as_rows(self.predictions_in(outputs), len(self.labels), "labels")

    def _listed(self, marks: Tensor) -> str:
        return ";".join(self.labels[n] for n in marks.nonzero().flatten().tolist())

    def _rankings(self, observed: Observed) -> dict[str, Ranking]:
        columns = zip(self.labels, observed["probabilities"].T, observed["true"].T, strict=True)
        return {label: ranking for label, *column in columns if (ranking := Ranking.of(*column))}


def _mean(values: list[float]) -> float:
    return fmean(values) if values else math.nan
