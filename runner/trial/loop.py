"""The training loop, which serves every task and every backend."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple, SupportsFloat

import torch

from runner.backends.base import Backend
from runner.common import machine
from runner.devices.base import Batch
from runner.errors import DivergedError, RequestError
from runner.records.metrics_log import MetricsLog
from runner.records.outputs import TrialFolder
from runner.spec.training import LoopSpec
from runner.tasks import Score
from runner.trial.best_weights import BestWeights
from runner.trial.hooks import Hooks
from runner.trial.state import BestEvaluation, LossPoint, TrainState
from runner.trial.stopwatch import Stopwatch

# A run whose loss ends this many times higher than it began has diverged, finite or not.
_RUNAWAY_FACTOR = 100
_LOSS_POINTS = 200
_MAX_STEPS_PER_POINT = 100
# Measuring the gradient norm in every step would slow a small model.
_MIN_STEPS_PER_NORM = 16


class _Mark(NamedTuple):
    """A point of the curve whose loss and norm are still on the device."""

    step: int
    lr: float
    samples: int
    gradient_norm: SupportsFloat | None


@dataclass
class Loop:
    settings: LoopSpec
    backend: Backend
    state: TrainState
    stopwatch: Stopwatch
    hooks: Hooks
    metrics_log: MetricsLog
    _marks: list[_Mark] = field(default_factory=list, init=False)
    _is_out_of_time: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self.best_weights = BestWeights(TrialFolder(self.hooks.view.folder), self.backend, self.state)

    def run(self, between_windows: Callable[[], None] = lambda: None) -> None:
        for _ in self.steps(between_windows):
            pass

    def steps(
        self,
        between_windows: Callable[[], None] = lambda: None,
        after_last_step: Callable[[], None] = lambda: None,
    ) -> Iterator[bool]:
        """Train, with a pause after each step that says whether the loop will next wait for the device.

        Both functions are called where the state is whole and nothing is being timed.
        """
        backend, state = self.backend, self.state
        lengths = {"total_steps": backend.total_steps, "epoch_steps": backend.data.train.sampler.steps}
        self.metrics_log.add(
            "start", state.steps, lengths | ({} if self.stopwatch.is_alone else {"shared": 1})
        )
        self.hooks.call("start", state)
        self.metrics_log.flush()
        if self.hooks.has("after_backward"):
            backend.call_after_backward(partial(self.hooks.call, "after_backward", state))
        while not self._is_finished():
            yield from self._train_epoch(between_windows)
        # The profiler's steps follow, and they are plain ones.
        backend.call_after_backward(None)
        backend.measure_gradient_norm(False)
        first, last = state.first_point, state.last_point
        if first and last and last.loss > _RUNAWAY_FACTOR * max(first.loss, 1):
            raise DivergedError(f"The loss grew from {first.loss:.3g} to {last.loss:.3g}.")
        after_last_step()
        if backend.data.test:
            state.test_score = backend.evaluate(backend.data.test)
        backend.check_memory_limit()
        self.hooks.call("end", state)
        self.metrics_log.flush()

    @property
    def stopped_early(self) -> bool:
        is_impatient = self.state.evaluations_without_gain >= (self.settings.patience or math.inf)
        return is_impatient and self.state.steps < self.backend.total_steps

    def _is_finished(self) -> bool:
        is_at_target = self.settings.stop_at_target and self.state.reached_target is not None
        is_at_end = self.state.steps >= self.backend.total_steps
        return is_at_end or is_at_target or self._is_out_of_time or self.stopped_early

    def _train_epoch(self, between_windows: Callable[[], None]) -> Iterator[bool]:
        settings, backend, state, stopwatch = self.settings, self.backend, self.state, self.stopwatch
        sampler = backend.data.train.sampler
        epoch_steps = sampler.steps
        eval_every = settings.eval_every or epoch_steps
        log_every = settings.log_every or min(
            _MAX_STEPS_PER_POINT, max(1, backend.total_steps // _LOSS_POINTS)
        )
        norm_every = settings.log_every or log_every * math.ceil(_MIN_STEPS_PER_NORM / log_every)
        batches = self._start_epoch()

        for position in range(state.steps % epoch_steps, epoch_steps):
            sizes = sampler.sizes(position)
            backend.measure_gradient_norm(state.steps == 0 or (state.steps + 1) % norm_every == 0)
            is_warm = backend.is_warm(sizes)
            if stopwatch.open and not is_warm:
                self._close_window()
            if not stopwatch.open:
                stopwatch.start(is_warm)

            lr = backend.schedule(state.steps)
            backend.train(sizes, batches, lr)
            state.steps += 1
            state.samples_since_point += sum(sizes)
            self._is_out_of_time = state.timings.steady.seconds >= (settings.stop_after or math.inf)
            self.hooks.call("step", state)

            ends_epoch = position == epoch_steps - 1
            evaluates = state.steps % eval_every == 0 or self._is_finished()
            if state.steps == 1 or state.steps % log_every == 0 or ends_epoch or evaluates:
                backend.mark_loss()
                rate, norm = backend.highest_rate(lr), backend.gradient_norm()
                self._marks.append(_Mark(state.steps, rate, state.samples_since_point, norm))
                state.samples_since_point = 0
            ends_window = stopwatch.count(*backend.data.train.count(position)) or ends_epoch or evaluates
            yield ends_window
            if ends_window:
                self._close_window()
            if evaluates:
                self._evaluate()
            if ends_epoch:
                state.epoch_seconds.append(state.timings.seconds - state.epoch_started)
                self.hooks.call("epoch", state)
            if self._is_finished():
                return
            if not stopwatch.open:
                between_windows()

    def _start_epoch(self) -> Iterator[Batch]:
        state, loader = self.state, self.backend.data.train
        batches = loader.batches(state.epochs)  # Lazy, so that shuffling and loading are timed.
        if done := state.steps % loader.sampler.steps:
            # The trial was resumed in mid-epoch: draw the same order again, and skip what was trained on.
            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(torch.frombuffer(bytearray(state.epoch_rng_state), dtype=torch.uint8))
                for _ in islice(batches, done * loader.sampler.accumulation // loader.sampler.processes):
                    self.metrics_log.heartbeat()
        else:
            state.epoch_started = state.timings.seconds
            state.epoch_rng_state = torch.get_rng_state().numpy().tobytes()
            state.epoch_loss_sum, state.epoch_samples = 0.0, 0
        return batches

    def _close_window(self) -> None:
        """Stop the clock, then do all that has to wait for the device or the disk."""
        window, steps, log = self.stopwatch.stop(), self.state.steps, self.metrics_log
        marks, self._marks = self._marks, []
        points = self._read_losses(marks)
        for point, mark in zip(points, marks, strict=True):
            norm = {} if mark.gradient_norm is None else {"gradient_norm": float(mark.gradient_norm)}
            log.add("train", point.step, {"loss": point.loss, "lr": point.lr} | norm)
        timed = {"steps": window.steps, "samples": window.samples, "seconds": window.seconds}
        log.add("window" if window.warm else "warmup", steps, timed)
        if self.stopwatch.is_alone and (window.warm or steps == 1):
            log.add("memory", steps, self.backend.memory() | {"swap_bytes": machine.swap_used()})
        if steps == 1:
            self.backend.after_first_step(log)
        log.flush()
        self.backend.check_memory_limit()
        for point in points:
            if not math.isfinite(point.loss):
                raise DivergedError(f"The loss was {point.loss} by step {point.step}.")

    def _read_losses(self, marks: list[_Mark]) -> list[LossPoint]:
        state = self.state
        if not marks:
            return []
        sums = self.backend.read_losses()
        points = [
            LossPoint(step, lr, samples, total / samples)
            for (step, lr, samples, _), total in zip(marks, sums, strict=True)
        ]
        state.epoch_loss_sum += sum(sums)
        state.epoch_samples += sum(point.samples for point in points)
        state.first_point, state.last_point = state.first_point or points[0], points[-1]
        return points

    def _evaluate(self) -> None:
        backend, state, target = self.backend, self.state, self.settings.target_accuracy
        started = self.stopwatch.clock()
        score = state.score = backend.evaluate(backend.data.val)
        state.eval_seconds += self.stopwatch.clock() - started
        when = {
            "epoch": state.steps / backend.data.train.sampler.steps,
            "train_seconds": state.timings.seconds,
        }
        self.metrics_log.add("val", state.steps, score.values | when)
        self.metrics_log.flush()

        state.best_loss = min(state.best_loss, score.loss)
        if score.accuracy is not None:
            state.best_accuracy = max(state.best_accuracy or 0.0, score.accuracy)
            if target is not None and state.reached_target is None and score.accuracy >= target:
                state.reached_target = (state.steps, state.timings.seconds)
        elif target is not None:
            raise RequestError(
                "target_accuracy is set, but the task has no score called accuracy. Leave it out."
            )
        self._note_gain(score)
        # Early on, BatchNorm's statistics can lag far enough to overflow. Only the last score must be sound.
        if self._is_finished() and not math.isfinite(score.loss):
            raise DivergedError(f"The validation loss was {score.loss} after step {state.steps}.")
        if evaluated := getattr(backend.schedule, "evaluated", None):
            monitor = backend.scoring.monitor
            value = score.values[monitor.name]
            evaluated(value if self.settings.monitor and not monitor.higher_is_better else score.loss, value)

    def _note_gain(self, score: Score) -> None:
        state, monitor = self.state, self.backend.scoring.monitor
        sign, value = 1 if monitor.higher_is_better else -1, score.values[monitor.name]
        to_beat = sign * state.best.score.values[monitor.name] if state.best else -math.inf
        if math.isfinite(value) and math.isfinite(score.loss) and sign * value > to_beat:
            state.evaluations_without_gain = 0
            is_last = self._is_finished() and not self.hooks.objects  # A hook may yet change the weights.
            self.best_weights.keep(BestEvaluation(state.steps, score, is_last))
        else:
            state.evaluations_without_gain += 1
