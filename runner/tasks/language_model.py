"""The next token at every position of a text."""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from runner.tasks.base import Observed, Score, Task
from runner.tasks.classification import Classification


class LanguageModel(Classification):
    """Each position is classified, with the vocabulary as the classes."""

    modality = "text"
    target_kind = "tokens"
    supports_cuda_graphs = True
    frameworks = ("torch", "mlx")

    def __init__(
        self, loss_function: Callable[..., Any], classes: list[str], label_counts: Tensor, context: int
    ) -> None:
        super().__init__(loss_function, classes, label_counts)
        self.tokens_per_sample = context
        # Any other loss is not in nats per token.
        self._has_perplexity = (
            type(loss_function) is nn.CrossEntropyLoss
            and loss_function.label_smoothing == 0
            and loss_function.weight is None
            and not self.sums_gradients
        )

    def split(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        """A batch holds windows of one token more than the context."""
        return batch[:, :-1].long(), batch[:, 1:].long()

    def fits(self, tensor: Tensor) -> bool:
        return tensor.ndim == 3 and tensor.shape[-1] >= len(self.classes)

    def predict(self, outputs: Tensor) -> Tensor:
        return self.predictions_in(outputs).argmax(-1)

    def metric_inputs(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return super().metric_inputs(self.predictions_in(outputs).flatten(0, 1), targets.flatten())

    def observe(self, outputs: Tensor, targets: Tensor) -> Observed:
        counts = targets != self.ignored_label
        return {"right": ((self.predict(outputs) == targets) & counts).sum(-1), "counted": counts.sum(-1)}

    def scores(self, observed: Observed) -> dict[str, float]:
        tokens = self._count_targets(observed)
        return {"accuracy": int(observed["right"].sum()) / tokens if tokens else math.nan}

    def summarize(self, loss: float, samples: int, observed: Observed) -> Score:
        score = Task.summarize(self, loss, samples, observed)  # Without a confusion matrix of the vocabulary.
        if self._has_perplexity and loss < math.log(sys.float_info.max):
            score.values["perplexity"] = math.exp(loss)
        return replace(score, targets=self._count_targets(observed))

    def _count_targets(self, observed: Observed) -> int:
        return int(observed["counted"].sum())
