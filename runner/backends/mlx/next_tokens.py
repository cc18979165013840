"""A Hugging Face language model. As in a PyTorch trial, its logits exist only a chunk at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx

from runner.backends.mlx.arrays import Weights
from runner.backends.mlx.network import Function, Network

_MAX_LOGITS = 2**26
_MIN_CHUNKS = 4

# The last hidden `states`, and the head's `weight` and perhaps `bias`.
Head = dict[str, mx.array]


class NextTokenNetwork(Network):
    """The graph ends before the head."""

    # These are known once the model has run. Gemma keeps its logits within the cap.
    cap: float | None = None
    _trains_head = False

    def traced(self, inputs: Any, targets: Any) -> Any:
        return self._predict(inputs)

    def summed_loss(self, head: Head, targets: mx.array) -> mx.array:
        """Negative targets do not count."""
        return mx.stack([self._chunk_loss(*chunk) for chunk in _chunks(head, targets)]).sum()

    def likeliest(self, head: Head) -> mx.array:
        states = head["states"]
        found = [self._logits(chunk).argmax(-1) for chunk, _ in _chunks(head, states[..., 0])]
        return mx.concatenate(found).reshape(states.shape[:-1])

    def _translate_objective(self, inputs: Any, targets: Any) -> Function:
        body = super()._translate_objective(inputs, targets)

        def objective(weights: Weights, arrays: Sequence[mx.array]) -> tuple[list[Any], Weights]:
            outputs, changed = body(weights, arrays)
            targets = arrays[-1]
            return [
                self._loss_with_gradient(head_of(outputs), targets) / mx.maximum((targets >= 0).sum(), 1)
            ], changed

        return objective

    def _predict(self, inputs: Any) -> Any:
        outputs = self.task.run_model(self.model, inputs)
        self.cap = outputs.cap
        self._trains_head |= any(x is not None and x.requires_grad for x in (outputs.weight, outputs.bias))
        return outputs.states, outputs.weight, outputs.bias

    def _loss_with_gradient(self, head: Head, targets: mx.array) -> mx.array:
        """Each chunk's gradient is worked out straight after its loss, so that its logits can be dropped."""
        fixed = {name: mx.stop_gradient(array) for name, array in head.items()}
        trained = list(head) if self._trains_head else ["states"]
        loss, by_states, gradients = mx.array(0.0), list[mx.array](), Head()

        def chunk_loss(changing: Head, chunk: Head, targets: mx.array) -> mx.array:
            return self._chunk_loss(chunk | changing, targets)

        for chunk, own in _chunks(fixed, targets):
            if by_states:  # Or MLX might compute all the logits first.
                (chunk["states"],) = mx.depends([chunk["states"]], [loss, by_states[-1], *gradients.values()])
            part, found = mx.value_and_grad(chunk_loss)({name: chunk[name] for name in trained}, chunk, own)
            loss += part
            by_states.append(found.pop("states"))
            gradients = {name: gradients.get(name, 0) + x.astype(mx.float32) for name, x in found.items()}
        gradients["states"] = mx.concatenate(by_states).reshape(head["states"].shape).astype(mx.float32)
        # These terms are zero, and have those gradients.
        for name, gradient in gradients.items():
            loss += ((head[name] - fixed[name]) * gradient).sum()
        return loss

    def _chunk_loss(self, chunk: Head, targets: mx.array) -> mx.array:
        losses = mx.fast.cross_entropy(self._logits(chunk), mx.maximum(targets, 0))
        return mx.where(targets >= 0, losses, 0).sum()

    def _logits(self, chunk: Head) -> mx.array:
        logits = (chunk["states"] @ chunk["weight"].T + chunk.get("bias", 0)).astype(mx.float32)
        return mx.tanh(logits / self.cap) * self.cap if self.cap else logits


def head_of(outputs: Sequence[Any]) -> Head:
    return {name: x for name, x in zip(("states", "weight", "bias"), outputs, strict=True) if x is not None}


def _chunks(head: Head, targets: mx.array) -> Iterator[tuple[Head, mx.array]]:
    states, targets = head["states"].flatten(0, -2), targets.flatten()
    head = {name: array.astype(states.dtype) for name, array in head.items()}
    length = math.ceil(len(states) / max(_MIN_CHUNKS, len(states) * len(head["weight"]) / _MAX_LOGITS))
    for start in range(0, len(states), length):
        yield head | {"states": states[start : start + length]}, targets[start : start + length]
