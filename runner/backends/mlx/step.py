"""One optimizer step in MLX, as pure functions of a state, so that `mx.compile` can take them whole."""

from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypedDict

import mlx.core as mx
import torch

from runner.backends.mlx.arrays import STATISTICS, Weights, to_mlx
from runner.backends.mlx.exporting import tensors_in
from runner.backends.mlx.network import Function, Network
from runner.backends.mlx.optimizers import Moments, Options, Rule, options_of, update
from runner.backends.mlx.randomness import drawing_from
from runner.devices.torch_private import tree_map

# As torch's GradScaler has them.
_FIRST_LOSS_SCALE, _STEPS_TO_DOUBLE_SCALE = 2.0**16, 2000


class Learned(TypedDict):
    """What an update changes."""

    weights: Weights
    moments: dict[str, Moments]
    # Steps that overflow in fp16 are skipped, and do not count.
    updates: mx.array
    loss_scale: mx.array
    steps_at_scale: mx.array


class Sums(TypedDict):
    """What the micro-batches add up."""

    gradients: Weights
    # The loss of every sample since this was last zeroed.
    loss: mx.array


class MicroBatch(NamedTuple):
    objective: Function
    # The batch's `arrays`, its random `key`, and the factors of its loss in the `gradient` and the `sum`.
    inputs: dict[str, Any]


class Step:
    def __init__(
        self,
        network: Network,
        optimizer: torch.optim.Optimizer,
        rule: Rule,
        with_gradients: Collection[str],
        *,
        seed: int,
        clip: float | None,
        compiles: bool,
        ema: float | None = None,
    ) -> None:
        """`optimizer` is never stepped. It holds the groups, and the schedule sets their options."""
        self.network, self.optimizer, self.clip = network, optimizer, clip
        self.scales_loss = network.dtype == torch.float16
        self._rule, self._seed, self._ema = rule, seed, ema
        model = network.model
        names = {parameter: name for name, parameter in model.named_parameters() if name in with_gradients}
        groups = optimizer.param_groups
        self._groups = {names[p]: n for n, group in enumerate(groups) for p in group["params"] if p in names}
        weights = {name: to_mlx(x) for name, x in (*model.named_parameters(), *model.named_buffers())}
        # Frozen weights, and buffers.
        self.others = {name: array for name, array in weights.items() if name not in self._groups}
        self.learned = Learned(
            weights={name: weights[name] for name in self._groups},
            moments={
                name: {moment: mx.zeros_like(weights[name]) for moment in rule.moments(groups[number])}
                for name, number in self._groups.items()
            },
            updates=mx.array(0),
            loss_scale=mx.array(_FIRST_LOSS_SCALE if self.scales_loss else 1.0),
            steps_at_scale=mx.array(0),
        )
        # With `ema`, those of the trained weights and of BatchNorm's statistics, from the first step on.
        self.averages: Weights = {}
        self.loss_sum = mx.array(0.0)
        self.micro_batches_done = 0
        # The last step's, if it was measured.
        self.gradient_norm: mx.array | None = None
        self.compiled: Callable[..., Any] = mx.compile if compiles else lambda function: function
        self._bound = cache(lambda method, objective: self.compiled(partial(method, objective)))
        self._averaged = self.compiled(_averaged)

    @property
    def weights(self) -> Weights:
        return self.others | self.learned["weights"]

    @property
    def scored_weights(self) -> Weights:
        """Those that are evaluated and saved."""
        return self.weights | self.averages

    def __call__(self, batches: Sequence[tuple[Any, Any]], measures_norm: bool) -> None:
        """Queue a step on these pairs of inputs and targets."""
        *earlier, last = self.micro_batches(batches)
        options = list(map(options_of, self.optimizer.param_groups))
        finish = self._bound(self._finish, last.objective)
        self.wait()  # Two steps in flight would hold their memory at once.
        sums = self.accumulate(earlier)
        self.learned, changed, self.loss_sum, self.gradient_norm = finish(
            self.learned, self.others, sums, last.inputs, options, measures_norm
        )
        self.others |= changed
        del sums  # MLX writes a result over its input only if nothing else refers to that.
        if self._ema:
            live = self.learned["weights"] | {n: x for n, x in self.others.items() if n.endswith(STATISTICS)}
            self.averages = self._averaged(self.averages or live, live, 1 - self._ema)
        mx.async_eval(self.learned, changed, self.averages, self.loss_sum, self.gradient_norm)

    def trace(self, batch: tuple[Any, Any], accumulates: bool) -> None:
        """Translate and compile for a batch of this shape. Nothing is evaluated, so nothing is computed."""
        ((objective, inputs),) = self.micro_batches([batch])
        self.micro_batches_done -= 1
        options = list(map(options_of, self.optimizer.param_groups))
        for gradients in ({}, self.learned["weights"])[: 1 + accumulates]:
            arguments = self.learned, self.others, Sums(gradients=gradients, loss=self.loss_sum), inputs
            if accumulates:
                self._bound(self._add, objective)(*arguments)
            for measures_norm in {True, self.clip is not None}:
                self._bound(self._finish, objective)(*arguments, options, measures_norm)

    def wait(self) -> None:
        """`mx.synchronize` alone would compute nothing that is still lazy."""
        mx.eval(self.learned, self.others, self.averages, self.loss_sum, self.gradient_norm)

    def micro_batches(self, batches: Sequence[tuple[Any, Any]]) -> list[MicroBatch]:
        """Each is weighted so that they add up to the gradient of one large batch."""
        task = self.network.task
        sizes: list[float] = [len(tensors_in(inputs)[0]) for inputs, _ in batches]
        samples = sum(sizes)
        if task.is_weighted and len(batches) > 1:
            sizes = [float(task.loss_denominator(targets)) for _, targets in batches]
        found = []
        for batch, size in zip(batches, sizes, strict=True):
            share = size / (sum(sizes) or 1)
            inputs = {
                "arrays": list(map(to_mlx, tensors_in(batch))),
                "key": mx.array([self._seed % 2**32, self.micro_batches_done % 2**32], mx.uint32),
                "gradient": mx.array(share * samples if task.sums_gradients else share),
                "sum": mx.array(share * samples),
            }
            found.append(MicroBatch(self.network.objective(*batch), inputs))
            self.micro_batches_done += 1
        return found

    def accumulate(self, micro_batches: Sequence[MicroBatch]) -> Sums:
        sums = Sums(gradients={}, loss=self.loss_sum)
        for objective, inputs in micro_batches:
            mx.eval(sums)  # One at a time, or all their activations would be held together.
            sums, changed = self._bound(self._add, objective)(self.learned, self.others, sums, inputs)
            self.others |= changed
            mx.async_eval(sums, changed)
        mx.eval(sums["gradients"])
        return sums

    def _add(
        self, objective: Function, learned: Learned, others: Weights, sums: Sums, inputs: dict[str, Any]
    ) -> tuple[Sums, Weights]:
        def scaled_loss(weights: Weights) -> tuple[mx.array, mx.array, Weights]:
            with drawing_from(inputs["key"]):
                (loss,), changed = objective(others | weights, inputs["arrays"])
            loss = mx.where(inputs["sum"] > 0, loss, 0)  # A mean over no targets is NaN.
            return loss * inputs["gradient"] * learned["loss_scale"], loss, changed

        (_, loss, changed), gradients = mx.value_and_grad(scaled_loss)(learned["weights"])
        if sums["gradients"]:
            gradients = {name: sums["gradients"][name] + gradient for name, gradient in gradients.items()}
        return Sums(gradients=gradients, loss=sums["loss"] + loss * inputs["sum"]), changed

    def _finish(
        self,
        objective: Function,
        learned: Learned,
        others: Weights,
        sums: Sums,
        inputs: dict[str, Any],
        options: list[Options],
        measures_norm: bool,
    ) -> tuple[Learned, Weights, mx.array, mx.array | None]:
        sums, changed = self._add(objective, learned, others, sums, inputs)
        learned, norm = self.updated(learned, sums["gradients"], options)
        return learned, changed, sums["loss"], norm if measures_norm else None

    def updated(
        self, learned: Learned, gradients: Weights, options: list[Options]
    ) -> tuple[Learned, mx.array]:
        """Also gives the gradient's norm, which is computed only if it is used."""
        if self.scales_loss:
            gradients = {name: gradient / learned["loss_scale"] for name, gradient in gradients.items()}
        norm = mx.sqrt(mx.stack([gradient.square().sum() for gradient in gradients.values()]).sum())
        if self.clip is not None:
            factor = mx.minimum(self.clip / (norm + 1e-6), 1)
            gradients = {name: gradient * factor for name, gradient in gradients.items()}
        new = learned.copy()
        new["weights"], new["moments"], new["updates"] = {}, {}, learned["updates"] + 1
        for name, number in self._groups.items():
            weight, moments = learned["weights"][name], learned["moments"][name]
            new["weights"][name], new["moments"][name] = update(
                self._rule, weight, gradients[name], moments, options[number], new["updates"]
            )
        return _unless_overflowed(new, learned, mx.isfinite(norm)) if self.scales_loss else new, norm


def _averaged(averages: Weights, weights: Weights, pace: float) -> Weights:
    return {name: average + pace * (weights[name] - average) for name, average in averages.items()}


def _unless_overflowed(new: Learned, old: Learned, is_finite: mx.array) -> Learned:
    steps = old["steps_at_scale"] + 1
    doubles = steps == _STEPS_TO_DOUBLE_SCALE
    new["loss_scale"], new["steps_at_scale"] = old["loss_scale"] * (1 + doubles), steps * ~doubles
    skipped = old.copy()
    skipped["loss_scale"], skipped["steps_at_scale"] = old["loss_scale"] / 2, mx.array(0)
    chosen: Learned = tree_map(partial(mx.where, is_finite), new, skipped)
    return chosen
