"""One optimizer step, written in Keras's operators.

`fit` is not used, because it cannot weigh micro-batches of unequal size, or be timed in windows of steps.
"""

from typing import Any

import keras
import numpy as np
from keras import ops

from runner.backends.keras.worker.backends import Backend


class Step:
    def __init__(
        self,
        model: Any,
        backend: Backend,
        outputs_probabilities: bool,
        optimizer: tuple[str, dict[str, Any]],
        penalty: float,
        decays_vectors: bool,
        clip: float | None,
        label_smoothing: float,
    ) -> None:
        """`penalty` is L2 weight decay, added to the gradient. Keras's own weight decay is decoupled."""
        self._model, self._backend, self._outputs_probabilities = model, backend, outputs_probabilities
        self._penalty, self._clip, self._smoothing = penalty, clip, label_smoothing
        self._weights = list(model.trainable_weights)
        self._decays = [decays_vectors or len(weight.shape) > 1 for weight in self._weights]
        self.optimizer = getattr(keras.optimizers, optimizer[0])(**optimizer[1])
        not_decayed = [
            weight for weight, decays in zip(self._weights, self._decays, strict=True) if not decays
        ]
        self.optimizer.exclude_from_weight_decay(var_list=not_decayed)
        if keras.config.dtype_policy().name == "mixed_float16":
            self.optimizer = keras.optimizers.LossScaleOptimizer(self.optimizer)
        self.optimizer.build(self._weights)
        self._traced_accumulate, self._traced_update = (
            backend.traced(self._accumulate),
            backend.traced(self._accumulate_and_update),
        )
        self.score = backend.traced(self._score)

    def __call__(self, samples: tuple[np.ndarray, np.ndarray], sizes: list[int]) -> Any:
        """Train on `samples` in micro-batches of these sizes. Returns the mean loss, still on the device."""
        (inputs, labels), totals, start = samples, None, 0
        for size in sizes[:-1]:
            part = slice(start, start + size)
            totals, start = (
                self._traced_accumulate(inputs[part], labels[part], size / len(labels), totals),
                part.stop,
            )
        return self._traced_update(inputs[start:], labels[start:], sizes[-1] / len(labels), totals)

    def _accumulate(self, inputs: Any, labels: Any, share: float, totals: list[Any] | None) -> list[Any]:
        """Add one micro-batch's loss and gradients to `totals`, which is [loss, *gradients]."""

        def losses() -> tuple[Any, Any]:
            loss = ops.mean(self._losses(self._logits(inputs, training=True), labels))
            loss = sum((ops.cast(ops.sum(extra), "float32") for extra in self._model.losses), loss) * share
            return loss, self.optimizer.scale_loss(loss)

        loss, gradients = self._backend.gradients(losses, self._weights)
        found = [loss, *gradients]
        if totals is None:
            return found
        return [new if old is None else old + new for old, new in zip(totals, found, strict=True)]

    def _accumulate_and_update(self, inputs: Any, labels: Any, share: float, totals: list[Any] | None) -> Any:
        loss, *found = self._accumulate(inputs, labels, share, totals)
        used = [each for each in zip(found, self._weights, self._decays, strict=True) if each[0] is not None]
        gradients = [gradient for gradient, _, _ in used]
        if self._clip is not None or self._penalty:
            scale = self.optimizer.scale_loss(ops.ones(()))  # The optimizer divides by it later.
            if self._clip is not None:
                norm = ops.sqrt(sum(ops.sum(ops.square(each / scale)) for each in gradients))
                gradients = [each * ops.minimum(1.0, self._clip / (norm + 1e-6)) for each in gradients]
            gradients = [
                gradient + self._penalty * scale * weight if decays and self._penalty else gradient
                for gradient, (_, weight, decays) in zip(gradients, used, strict=True)
            ]
        self.optimizer.apply(gradients, [weight for _, weight, _ in used])
        return loss

    def _score(self, inputs: Any, labels: Any) -> tuple[Any, Any]:
        logits = self._logits(inputs, training=False)
        return ops.sum(self._losses(logits, labels)), logits

    def _logits(self, inputs: Any, training: bool) -> Any:
        return as_logits(self._model(inputs, training=training), self._outputs_probabilities)

    def _losses(self, logits: Any, labels: Any) -> Any:
        losses = ops.sparse_categorical_crossentropy(labels, logits, from_logits=True)
        if not self._smoothing:
            return losses
        return (1 - self._smoothing) * losses - self._smoothing * ops.mean(ops.log_softmax(logits), -1)


def as_logits(outputs: Any, are_probabilities: bool) -> Any:
    scores = ops.cast(outputs, "float32")
    return ops.log(ops.maximum(scores, 1e-7)) if are_probabilities else scores
