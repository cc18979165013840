"""One optimizer step in Keras's operators. `fit` cannot weigh unequal passes, or be timed in windows."""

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
        gives_chances: bool,
        optimizer: tuple[str, dict[str, Any]],
        penalty: float,
        decays_vectors: bool,
        clip: float | None,
        label_smoothing: float,
    ) -> None:
        """`penalty` is weight decay that goes into the gradient. Keras's own always bypasses it."""
        self._model, self._backend, self._gives_chances = model, backend, gives_chances
        self._penalty, self._clip, self._smoothing = penalty, clip, label_smoothing
        self._weights = list(model.trainable_weights)
        self._decays = [decays_vectors or len(weight.shape) > 1 for weight in self._weights]
        self.optimizer = getattr(keras.optimizers, optimizer[0])(**optimizer[1])
        spared = [weight for weight, decays in zip(self._weights, self._decays, strict=True) if not decays]
        self.optimizer.exclude_from_weight_decay(var_list=spared)
        if keras.config.dtype_policy().name == "mixed_float16":
            self.optimizer = keras.optimizers.LossScaleOptimizer(self.optimizer)
        self.optimizer.build(self._weights)
        self._traced_pass, self._traced_last = backend.traced(self._pass), backend.traced(self._last_pass)
        self.score = backend.traced(self._score)

    def __call__(self, samples: tuple[np.ndarray, np.ndarray], sizes: list[int]) -> Any:
        """The mean loss, still on the device."""
        (inputs, labels), so_far, start = samples, None, 0
        for size in sizes[:-1]:
            part = slice(start, start + size)
            so_far, start = (
                self._traced_pass(inputs[part], labels[part], size / len(labels), so_far),
                part.stop,
            )
        return self._traced_last(inputs[start:], labels[start:], sizes[-1] / len(labels), so_far)

    def _pass(self, inputs: Any, labels: Any, share: float, so_far: list[Any] | None) -> list[Any]:
        """The loss and then the gradients, added to those of the passes before."""

        def losses() -> tuple[Any, Any]:
            loss = ops.mean(self._losses(self._logits(inputs, training=True), labels))
            loss = sum((ops.cast(ops.sum(extra), "float32") for extra in self._model.losses), loss) * share
            return loss, self.optimizer.scale_loss(loss)

        loss, gradients = self._backend.gradients(losses, self._weights)
        found = [loss, *gradients]
        if so_far is None:
            return found
        return [new if old is None else old + new for old, new in zip(so_far, found, strict=True)]

    def _last_pass(self, inputs: Any, labels: Any, share: float, so_far: list[Any] | None) -> Any:
        loss, *found = self._pass(inputs, labels, share, so_far)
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
        scores = ops.cast(self._model(inputs, training=training), "float32")
        return ops.log(ops.maximum(scores, 1e-7)) if self._gives_chances else scores

    def _losses(self, logits: Any, labels: Any) -> Any:
        losses = ops.sparse_categorical_crossentropy(labels, logits, from_logits=True)
        if not self._smoothing:
            return losses
        return (1 - self._smoothing) * losses - self._smoothing * ops.mean(ops.log_softmax(logits), -1)
