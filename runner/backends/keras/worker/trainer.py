"""Trains and evaluates a Keras model, on the samples and at the learning rates that the trial sends."""

import io
import math
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import ops

from runner.backends.keras.worker import memory, models
from runner.backends.keras.worker.backends import Backend
from runner.backends.keras.worker.samples import Samples
from runner.backends.keras.worker.step import Step, as_logits
from runner.errors import RequestError, UnsupportedError


class Trainer:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._parts: dict[str, Samples] = {}
        self._lr: float | None = None

    def open_part(self, part: str, **layout: Any) -> None:
        self._parts[part] = Samples(**layout)

    def add_samples(self, part: str, inputs: np.ndarray, labels: np.ndarray) -> None:
        self._parts[part].add(inputs, labels)

    def build(self, seed: int, model: dict[str, Any], classes: int, **step: Any) -> dict[str, Any]:
        """Build the model and its optimizer, and return the fields for the result's `applied`."""
        memory.reset_peak_rss()
        keras.utils.set_random_seed(seed % 2**32)
        built = self._model = (models.from_target if "target" in model else models.from_layers)(**model)
        scores = built(self._parts["val"].inputs[:2], training=False)
        wanted = (len(self._parts["val"].inputs[:2]), classes)
        shape = tuple(getattr(scores, "shape", ()))
        if len(shape) != 2 or shape[0] != wanted[0] or shape[1] < classes:
            raise RequestError(
                f"The model returned {f'shape {shape}' if shape else type(scores).__name__}, but a score for "
                f"each of {classes} classes needs one tensor of {wanted}. Size its last layer by num_classes."
            )
        if not built.trainable_weights:
            raise RequestError("The model has no weights to train. Give it some.")
        if not self._backend.is_on_device(built.trainable_weights[0]):
            raise UnsupportedError(f"Keras did not put the model on {self._backend.device}. Use device=cpu.")
        self._classes = classes
        self._step = Step(built, self._backend, outputs_probabilities=_are_probabilities(scores), **step)
        return {
            "parameters": sum(math.prod(weight.shape) for weight in built.weights if weight.trainable),
            "trained_parameters": sum(math.prod(weight.shape) for weight in built.trainable_weights),
            "output_dtype": keras.backend.standardize_dtype(scores.dtype),
            "threads": self._backend.threads(),
        }

    def train(self, rows: np.ndarray, steps: list[tuple[float, list[int]]], reads_each: bool) -> list[float]:
        """Run the steps, wait for the device, and return their losses.

        A step is its learning rate and the sizes of its micro-batches, which take `rows` in order.
        """
        samples, start, losses = self._parts["train"], 0, []
        for lr, sizes in steps:
            if lr != self._lr:
                self._step.optimizer.learning_rate = self._lr = lr
            loss = self._step(samples.take(rows[start : start + sum(sizes)]), sizes)
            losses.append(_read(loss) if reads_each else loss)
            start += sum(sizes)
        # The last loss is ready before the last update is. Reading a weight waits for the update too.
        _read(ops.ravel(self._model.trainable_weights[-1])[0])
        return [float(loss) for loss in (losses if reads_each else _read(ops.stack(losses)))]

    def score(self, part: str, start: int, stop: int, batch: int, with_logits: bool) -> dict[str, Any]:
        samples = self._parts[part]
        inputs, labels = samples.inputs[start:stop], samples.labels[start:stop]
        slices = (slice(first, first + batch) for first in range(0, len(labels), batch))
        losses, scores = zip(*(self._step.score(inputs[each], labels[each]) for each in slices), strict=True)
        logits = _read(ops.concatenate(scores))[:, : self._classes]
        found = {
            "loss_sum": float(_read(ops.stack(losses)).sum()),
            "labels": labels,
            "answers": logits.argmax(-1),
        }
        return found | {"logits": logits} if with_logits else found

    def peaks(self) -> dict[str, int | None]:
        on_gpu = self._backend.device != "cpu"
        return {"rss": memory.peak_rss(), "gpu": self._backend.gpu_peak() if on_gpu else None}

    def state(self) -> bytes:
        """The weights, the optimizer's state, and the state of each layer's random generator."""
        content = io.BytesIO()
        generator = self._backend.generator()
        drawn: dict[str, Any] = {self._backend.device: generator.get_rng_state().numpy()} if generator else {}
        np.savez(content, *map(_read, self._variables()), **drawn)
        return content.getvalue()

    def restore(self, state: bytes) -> None:
        arrays = np.load(io.BytesIO(state))
        saved = [value for name, value in arrays.items() if name.startswith("arr_")]
        if (generator := self._backend.generator()) and self._backend.device in arrays:
            generator.set_rng_state(self._backend.library.from_numpy(arrays[self._backend.device]))
        if [value.shape for value in saved] != [tuple(variable.shape) for variable in self._variables()]:
            raise RequestError("The model has changed since the trial was stopped. Delete its resume.pt.")
        for variable, value in zip(self._variables(), saved, strict=True):
            variable.assign(value)

    def save(self, path: str) -> None:
        self._model.save_weights(path)

    def stash(self, path: str) -> None:
        """One weight at a time, so that the model is never held twice."""
        with Path(path).open("wb") as file:
            for weight in self._model.weights:
                np.save(file, _read(weight))

    def unstash(self, path: str) -> None:
        with Path(path).open("rb") as file:
            for weight in self._model.weights:
                weight.assign(np.load(file))

    def load(self, model: dict[str, Any], path: str, example: np.ndarray) -> None:
        """Build a trained model again, for `logits`."""
        self._model = (models.from_target if "target" in model else models.from_layers)(**model)
        self._outputs_probabilities = _are_probabilities(self._model(example, training=False))
        self._model.load_weights(path)

    def logits(self, inputs: np.ndarray) -> np.ndarray:
        return _read(as_logits(self._model(inputs, training=False), self._outputs_probabilities))

    def _variables(self) -> list[Any]:
        return [*self._model.variables, *self._step.optimizer.variables]


def _read(tensor: Any) -> np.ndarray:
    return np.asarray(ops.convert_to_numpy(tensor))


def _are_probabilities(scores: Any) -> bool:
    """Whether the model ends in a softmax, as many in Keras do."""
    values = _read(ops.cast(scores, "float32"))
    return bool((values >= 0).all() and np.allclose(values.sum(-1), 1, atol=0.02))
