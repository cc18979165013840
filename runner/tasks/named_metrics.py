"""The metrics that have a name. torchmetrics computes them, set up so that they equal scikit-learn's."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from statistics import fmean
from typing import Any

import torchmetrics
from torch import Tensor
from torchmetrics import functional
from torchmetrics.functional.classification import binary_auroc, binary_average_precision

from runner.errors import RequestError
from runner.tasks.metric import Metric, OnAllRows, keep_local

# torchmetrics counts each batch in a table of classes by classes, of 200 MB at this size.
_MAX_CLASSES = 5000
_TOP = 5

ColumnScore = Callable[[Tensor, Tensor], Any]


def build_named_metric(name: str, arguments: Mapping[str, Any]) -> Metric:
    """`arguments` are the task's `metric_arguments`."""
    if name in _OF_NUMBERS:
        return OnAllRows(partial(_mean_over_targets, _OF_NUMBERS[name], arguments.get("num_outputs", 1)))
    if name in _OF_RANKINGS:
        return OnAllRows(partial(_mean_over_classes, name, arguments))
    if name == "top5_accuracy":
        if arguments.get("num_classes", 2) <= _TOP:
            raise RequestError(f"top5_accuracy needs more than {_TOP} classes. Leave it out of metrics.")
        return _Counted(name, torchmetrics.Accuracy(**arguments, top_k=_TOP, average="micro"), arguments)
    if name != "accuracy" and arguments.get("num_classes", 2) > _MAX_CLASSES:
        raise RequestError(
            f"{name} is limited to {_MAX_CLASSES:,} classes, and the task has {arguments['num_classes']:,}. "
            "Use accuracy or top5_accuracy."
        )
    return _Counted(name, _counting_metric(name, arguments), arguments)


def _counting_metric(name: str, arguments: Mapping[str, Any]) -> Any:
    if name in ("accuracy", "exact_match"):  # For several labels, scikit-learn's accuracy needs all right.
        if arguments["task"] == "multilabel":
            return torchmetrics.ExactMatch(**arguments)
        return torchmetrics.Accuracy(**arguments, average="micro")
    if name in ("mcc", "kappa"):
        return (torchmetrics.MatthewsCorrCoef if name == "mcc" else torchmetrics.CohenKappa)(**arguments)
    kinds = {
        "precision": torchmetrics.Precision,
        "recall": torchmetrics.Recall,
        "iou": torchmetrics.JaccardIndex,
    }
    return kinds.get(name, torchmetrics.F1Score)(**arguments, average="macro")  # Dice is F1 by another name.


class _Counted:
    """A metric of right and wrong answers."""

    def __init__(self, name: str, metric: Any, arguments: Mapping[str, Any]) -> None:
        self._name, self._metric = name, metric
        self._has_threshold = arguments["task"] != "multiclass"
        self.needs_only_answers = not self._has_threshold and name != "top5_accuracy"
        keep_local(metric)

    def reset(self) -> None:
        self._metric.reset()

    def update(self, predictions: Tensor, targets: Tensor) -> None:
        if self._has_threshold:
            predictions = _probabilities(self._name, predictions).reshape(targets.shape) > 0.5
        if targets.numel():
            self._metric.update(predictions, targets.long())

    def compute(self) -> Any:
        if self._name == "mcc":
            counts = self._metric.confmat
            if min(counts.sum(side).count_nonzero() for side in (0, 1)) < 2:
                return 0.0  # With one class on either side, torchmetrics gives anything from -1 to 1.
        return self._metric.compute()


def _probabilities(name: str, predictions: Tensor) -> Tensor:
    """torchmetrics would take a batch for logits only if one of its values lay outside 0 to 1."""
    if (predictions < 0).any() or (predictions > 1).any():
        raise RequestError(
            f"{name} needs probabilities, but the task's predictions run from {predictions.min():.3g} to "
            f"{predictions.max():.3g}. Apply sigmoid or softmax in its predict() or metric_inputs()."
        )
    return predictions


def _mean_over_classes(
    name: str, arguments: Mapping[str, Any], predictions: Tensor, targets: Tensor
) -> float:
    """Each class against the rest. torchmetrics would count a class without samples as 0."""
    if not predictions.is_floating_point():
        raise RequestError(f"{name} needs probabilities. Have the task's metric_inputs() return them.")
    if predictions.isnan().any():
        return math.nan
    columns = _probabilities(name, predictions).reshape(len(targets), -1).T
    if arguments["task"] == "multiclass":
        truths = [targets == number for number in range(len(columns))]
    else:
        truths = list(targets.reshape(len(targets), -1).T.bool())
    scores = [
        float(_OF_RANKINGS[name](column, true.long()))
        for column, true in zip(columns, truths, strict=True)
        if true.any() and not true.all()
    ]
    return fmean(scores) if scores else math.nan


def _mean_over_targets(score: ColumnScore, count: int, predictions: Tensor, targets: Tensor) -> float:
    if predictions.numel() != targets.numel():
        raise RequestError(
            f"The metrics cannot compare predictions of shape {tuple(predictions.shape)} with targets of "
            f"shape {tuple(targets.shape)}. Have the task's metric_inputs() give both one shape."
        )
    columns = (each.double().reshape(-1, count).T.contiguous() for each in (predictions, targets))
    return fmean(float(score(*pair)) for pair in zip(*columns, strict=True))


# torchmetrics takes small sums of squares for 0, and loses a small spread around a large mean.
# So scores that do not depend on the units are computed on standardised values.


def _standardised(values: Tensor, by: Tensor) -> Tensor:
    return (values - by.mean()) / by.std(correction=0)


def _explained(score: ColumnScore, predictions: Tensor, targets: Tensor) -> Any:
    if targets.min() == targets.max() or not predictions.isfinite().all():
        return math.nan
    return score(_standardised(predictions, targets), _standardised(targets, targets))


def _pearson(predictions: Tensor, targets: Tensor) -> Any:
    if any(each.min() == each.max() for each in (predictions, targets)):
        return math.nan
    return functional.pearson_corrcoef(*(_standardised(each, each) for each in (predictions, targets)))


def _spearman(predictions: Tensor, targets: Tensor) -> Any:
    """torchmetrics sums tied ranks in 32 bits, which overflow on large sets."""

    def ranks(values: Tensor) -> Tensor:
        _, places, counts = values.unique(return_inverse=True, return_counts=True)
        mean_ranks: Tensor = counts.cumsum(0) - (counts.double() - 1) / 2
        return mean_ranks[places]

    return math.nan if predictions.isnan().any() else _pearson(ranks(predictions), ranks(targets))


_OF_RANKINGS: dict[str, ColumnScore] = {"auroc": binary_auroc, "average_precision": binary_average_precision}
_OF_NUMBERS: dict[str, ColumnScore] = {
    "mse": functional.mean_squared_error,
    "rmse": partial(functional.mean_squared_error, squared=False),
    "mae": functional.mean_absolute_error,
    "mape": functional.mean_absolute_percentage_error,
    "r2": partial(_explained, functional.r2_score),
    "explained_variance": partial(_explained, functional.explained_variance),
    "pearson": _pearson,
    "spearman": _spearman,
}
