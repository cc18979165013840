"""One class for each sample."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.data.loaded import Examples
from runner.errors import RequestError
from runner.records.diagnostics import Diagnostics
from runner.records.result import Confusion
from runner.spec.task_traits import TargetKind
from runner.tasks.base import Observed, Score
from runner.tasks.class_losses import (
    ELEMENTWISE,
    TAKE_LOGITS,
    TAKE_PROBABILITIES,
    check_last_layer,
    check_values,
    kind_and_options,
)
from runner.tasks.mistakes import MAX_CURVES, worst_mistakes
from runner.tasks.ranking import Ranking
from runner.tasks.supervised import Supervised

# Losses built on a similarity go down to -1. No sound loss of classes goes far below that.
_LOWEST_PLAUSIBLE_LOSS = -10


class Classification(Supervised):
    monitor = "accuracy"
    higher_is_better = True
    modality = "images"
    target_kind: ClassVar[TargetKind | None] = "classes"
    supports_cuda_graphs = True
    frameworks: ClassVar[tuple[str, ...]] = ("torch", "keras", "mlx")

    # What each class adds to the divisor of the mean loss. None where each adds 1.
    class_weights: Tensor | None

    def __init__(
        self, loss_function: Callable[..., Any], classes: list[str], label_counts: Tensor | None = None
    ) -> None:
        """`label_counts` are those of the validation set. They are None if the labels are random."""
        super().__init__()
        self.classes, self._label_counts = classes, label_counts
        self._loss_kind, options = kind_and_options(loss_function)
        self.sums_gradients = options.get("reduction") == "sum"
        self.ignored_label = options.get("ignore_index", -100)
        self._has_checked_outputs = False

        class_weights = None
        if self._loss_kind in (nn.CrossEntropyLoss, nn.NLLLoss) and options["reduction"] == "mean":
            class_weights = self._weights_of_classes(loss_function)
        if class_weights is not None:
            # We divide by the weights ourselves: torch gives NaN for a batch that weighs nothing.
            loss_function = copy.copy(loss_function)
            loss_function.reduction = "sum"  # type: ignore[attr-defined]
        self.register_buffer("class_weights", class_weights, persistent=False)
        self.loss_function = loss_function
        self._is_weighted = class_weights is not None
        self._takes_one_hot = isinstance(loss_function, ELEMENTWISE)

    def fits(self, tensor: Tensor) -> bool:
        return tensor.shape[1:] == (len(self.classes),) or self._is_single_logit(tensor)

    def loss(self, outputs: Any, targets: Tensor) -> Tensor:
        outputs = self.predictions_in(outputs)
        is_single = self._is_single_logit(outputs)
        if not self._has_checked_outputs and not torch.compiler.is_compiling():
            check_last_layer(self._loss_kind, outputs)
        outputs = self._per_class(outputs)
        are_mixed = targets.is_floating_point()  # A row of the classes' shares for each sample.
        self._check_shape(outputs, targets[:, 0] if are_mixed else targets)
        scores = outputs.float().flatten(0, -2)
        spare = scores.shape[1] - len(self.classes)
        labels = functional.pad(targets, [0, spare]) if are_mixed else targets.flatten()
        if not self._has_checked_outputs and not torch.compiler.is_compiling():
            self._has_checked_outputs = True
            check_values(self._loss_kind, scores.detach()[:, int(is_single) :])
        if self._takes_one_hot and not are_mixed:
            labels = torch.zeros_like(scores).scatter_(1, labels[:, None], 1.0)
        function = self.loss_function
        if is_single and self._loss_kind not in TAKE_LOGITS:
            scores, labels = scores[:, 1:], labels[:, 1:] if are_mixed else targets.float().view(-1, 1)
            if type(function) is nn.BCEWithLogitsLoss and function.pos_weight is not None:
                # With a value for each class, as balance=weights gives, the second class's applies.
                function = partial(
                    functional.binary_cross_entropy_with_logits,
                    weight=function.weight,
                    reduction=function.reduction,
                    pos_weight=function.pos_weight.flatten()[-1:],
                )
        loss = function(scores, labels)
        if not isinstance(loss, Tensor):
            raise RequestError(f"The loss returned {type(loss).__name__}. Have it return one tensor.")
        if self._is_weighted:
            return loss / self._summed_class_weights(targets)
        if self.sums_gradients:
            return loss / len(targets)
        return loss.mean() if loss.ndim else loss

    def loss_denominator(self, targets: Tensor) -> Tensor:
        return self._summed_class_weights(targets)

    def _summed_class_weights(self, targets: Tensor) -> Tensor:
        """Never 0, so that it cancels even for a micro-batch whose labels all weigh nothing."""
        assert self.class_weights is not None
        weights = self.class_weights * targets if targets.is_floating_point() else self.class_weights[targets]
        return weights.sum().clamp_min(1e-12)

    def why_no_mixing(self) -> str | None:
        if type(self).loss is not Classification.loss:
            return super().why_no_mixing()
        if self.ignored_label >= 0:
            return "a mixed sample cannot be ignored in part. Leave out loss.ignore_index"
        if self._loss_kind in TAKE_LOGITS or self._takes_one_hot:
            return None
        return "its loss may take only one class for each sample. Use loss=cross_entropy"

    @property
    def is_weighted(self) -> bool:
        return self._is_weighted or type(self).loss_denominator is not Classification.loss_denominator

    def predict(self, outputs: Tensor) -> Tensor:
        return self._of_known_classes(outputs).argmax(-1)

    def probabilities(self, outputs: Tensor) -> Tensor:
        scores = self._of_known_classes(outputs).float()
        return scores if self._loss_kind in TAKE_PROBABILITIES else scores.softmax(-1)

    def answers(self, outputs: Tensor) -> dict[str, list[Any]]:
        return {
            "prediction": [self.classes[number] for number in self.predict(outputs).tolist()],
            "probability": self.probabilities(outputs).amax(-1).tolist(),
        }

    def observe(self, outputs: Tensor, targets: Tensor) -> Observed:
        probabilities = self.probabilities(outputs)
        # With many classes, only each sample's highest is kept.
        kept = probabilities if len(self.classes) <= MAX_CURVES else probabilities.amax(-1, keepdim=True)
        return {"label": targets, "prediction": self.predict(outputs), "probabilities": kept}

    def metric_inputs(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        counts = targets != self.ignored_label
        probabilities = self.probabilities(outputs)[counts]
        return probabilities[:, 1] if len(self.classes) == 2 else probabilities, targets[counts]

    def metric_arguments(self) -> dict[str, Any]:
        count = len(self.classes)
        return {"task": "binary"} if count == 2 else {"task": "multiclass", "num_classes": count}

    def diagnose(self, observed: Observed, examples: Examples) -> Diagnostics | None:
        if "probabilities" not in observed:  # A subclass observes something else.
            return None
        labels, predictions, probabilities = (
            observed[name] for name in ("label", "prediction", "probabilities")
        )
        counts, confidence, curves = labels != self.ignored_label, probabilities.amax(-1), []
        if len(self.classes) <= MAX_CURVES:
            first = int(len(self.classes) == 2)  # Of two classes, the second is the positive one.
            for number in range(first, len(self.classes)):
                if ranking := Ranking.of(probabilities[counts, number], labels[counts] == number):
                    curves.append(ranking.curves(self.classes[number]))

        def describe(row: int) -> tuple[str, str, str]:
            return self.classes[labels[row]], self.classes[predictions[row]], f"{confidence[row]:.0%} sure"

        badness = confidence * (counts & (labels != predictions))
        return Diagnostics(curves=curves, mistakes=worst_mistakes(badness, examples, describe))

    def scores(self, observed: Observed) -> dict[str, float]:
        labels, predictions = self._counted(observed)
        is_right = labels == predictions
        totals = labels.bincount()
        recalls = labels[is_right].bincount(minlength=len(totals))[totals > 0].double() / totals[totals > 0]
        return {
            "accuracy": int(is_right.sum()) / len(labels) if len(labels) else math.nan,
            "balanced_accuracy": float(recalls.mean()),
        }

    def baseline(self, observed: Observed) -> float | None:
        """The accuracy of always naming the commonest class."""
        if self._label_counts is None:
            return None
        counts = self._label_counts[torch.arange(len(self._label_counts)) != self.ignored_label]
        return int(counts.max()) / int(counts.sum()) if counts.count_nonzero() > 1 else None

    def standard_error(self, observed: Observed, baseline: float) -> float:
        return math.sqrt(baseline * (1 - baseline) / self._count_targets(observed))

    def summarize(self, loss: float, samples: int, observed: Observed) -> Score:
        score = super().summarize(loss, samples, observed)
        labels, predictions = self._counted(observed)
        side = len(self.classes)
        cells, counts = (labels * side + predictions).unique(return_counts=True)
        rows = torch.stack([cells // side, cells % side, counts], dim=1).tolist()
        return replace(
            score, targets=len(labels), sparse_confusion=Confusion(classes=self.classes, counts=rows)
        )

    def has_learned(self, score: Score) -> bool | None:
        """Whether accuracy, or else balanced accuracy, is clearly above that of guessing."""
        if (verdict := super().has_learned(score)) is not False or "balanced_accuracy" not in score.values:
            return verdict
        # A model trained with class weights gives up plain accuracy to find the rare classes.
        assert self._label_counts is not None
        counts = [
            n for label, n in enumerate(self._label_counts.tolist()) if n and label != self.ignored_label
        ]
        chance = 1 / len(counts)
        standard_error = chance * math.sqrt(sum(chance * (1 - chance) / count for count in counts))
        # The margin is wider, because a second test is a second chance of a false positive.
        return score.values["balanced_accuracy"] > chance + 3 * standard_error

    def describe_failure_to_learn(self, score: Score) -> str:
        return (
            f"The model is at chance: {score.accuracy:.1%} accuracy, where guessing gives "
            f"{score.baseline:.1%}."
        )

    def warnings(self, score: Score) -> list[str]:
        if score.loss >= _LOWEST_PLAUSIBLE_LOSS:
            return super().warnings(score)
        return [
            f"The validation loss is {score.loss:.3g}, so the loss seems to have no minimum. "
            "If it takes log-probabilities, end the model with log_softmax."
        ]

    def _is_single_logit(self, outputs: Tensor) -> bool:
        return len(self.classes) == 2 and outputs.shape[1:] in ((), (1,))

    def _per_class(self, outputs: Any) -> Any:
        """A single output is the second class's. A 0 beside it makes cross-entropy the binary one."""
        if not self._is_single_logit(outputs):
            return outputs
        second = outputs.reshape(-1)
        return torch.stack(
            [1 - second if self._loss_kind in TAKE_PROBABILITIES else torch.zeros_like(second), second],
            dim=1,
        )

    def _of_known_classes(self, outputs: Tensor) -> Tensor:
        scores: Tensor = self._per_class(self.predictions_in(outputs))
        return scores[..., : len(self.classes)]  # A model may have spare outputs.

    def _count_targets(self, observed: Observed) -> int:
        return int((observed["label"] != self.ignored_label).sum())

    def _counted(self, observed: Observed) -> tuple[Tensor, Tensor]:
        counts = observed["label"] != self.ignored_label
        return observed["label"][counts], observed["prediction"][counts]

    def _weights_of_classes(self, function: Any) -> Tensor | None:
        ignores = 0 <= self.ignored_label < len(self.classes)
        if function.weight is None and not ignores:
            return None
        given = torch.ones(len(self.classes)) if function.weight is None else function.weight
        weights: Tensor = given.to("cpu", copy=True)
        if ignores:
            weights[self.ignored_label] = 0
        return weights

    def _check_shape(self, outputs: Tensor, targets: Tensor) -> None:
        classes = len(self.classes)
        if outputs.shape[:-1] != targets.shape or outputs.shape[-1] < classes:
            raise RequestError(
                f"The model returned shape {tuple(outputs.shape)}, but a score for each of {classes} "
                f"classes needs {(*targets.shape, classes)}. Size its last layer by num_classes."
            )
