"""The training loop."""

import math
from itertools import islice

import psutil

from runner.errors import DivergedError
from runner.spec import Spec
from runner.training import process
from runner.training.curve import LossCurve
from runner.training.evaluation import Score
from runner.training.journal import Journal
from runner.training.setup import Setup
from runner.training.stopwatch import Stopwatch

# A run whose loss ends this many times higher than it began has diverged, finite or not.
_RUNAWAY_FACTOR = 100


class Loop:
    def __init__(self, spec: Spec, setup: Setup, journal: Journal, stopwatch: Stopwatch) -> None:
        self.spec, self.setup, self.journal, self.stopwatch = spec, setup, journal, stopwatch
        self.curve = LossCurve(setup.engine.step.loss_sum, setup.total_steps, spec.log_every)
        self.steps = 0
        self.epoch_seconds: list[float] = []
        self.eval_seconds = 0.0
        self.score: Score | None = None
        # The steps and the training time at which `target_accuracy` was first reached.
        self.reached: tuple[int, float] | None = None
        self._epoch_loss, self._epoch_samples = 0.0, 0

    @property
    def train_loss(self) -> float | None:
        """The mean over the latest epoch."""
        return self._epoch_loss / self._epoch_samples if self._epoch_samples else None

    def run(self) -> None:
        order = self.setup.data.train.order
        self.journal.add("start", 0, total_steps=self.setup.total_steps, epoch_steps=order.steps)
        self.journal.flush()
        epoch = 0
        while not self._finished():
            self._train_epoch(epoch)
            epoch += 1
        first, last = self.curve.first, self.curve.last
        if first and last and last.loss > _RUNAWAY_FACTOR * max(first.loss, 1):
            raise DivergedError(f"The loss grew from {first.loss:.3g} to {last.loss:.3g}.")

    def _finished(self) -> bool:
        return self.steps >= self.setup.total_steps or (self.spec.stop_at_target and self.reached is not None)

    def _train_epoch(self, epoch: int) -> None:
        engine, feed, stopwatch = self.setup.engine, self.setup.data.train, self.stopwatch
        epoch_steps, eval_every = feed.order.steps, self.spec.eval_every
        self._epoch_loss, self._epoch_samples = 0.0, 0
        started = stopwatch.seconds
        batches = feed.batches(epoch)  # Lazy, so that shuffling and loading are timed.

        for position in range(epoch_steps):
            sizes = feed.order.sizes(position)
            warm = engine.is_warm(sizes)
            if stopwatch.open and not warm:
                self._close_window()
            if not stopwatch.open:
                stopwatch.start(warm)

            lr = self.setup.schedule(self.steps)
            engine.train(sizes, list(islice(batches, len(sizes))), lr)
            self.steps += 1

            ends_epoch = position == epoch_steps - 1
            evaluates = ends_epoch or self._finished() or bool(eval_every and self.steps % eval_every == 0)
            self.curve.add(self.steps, lr, sum(sizes), ends_stretch=evaluates)
            if stopwatch.count(sum(sizes)) or evaluates:
                self._close_window()
            if ends_epoch:
                self.epoch_seconds.append(stopwatch.seconds - started)
            if evaluates:
                self._evaluate()
                if self._finished():
                    return

    def _close_window(self) -> None:
        window = self.stopwatch.stop()
        points = self.curve.read()
        for point in points:
            self._epoch_loss += point.loss * point.samples
            self._epoch_samples += point.samples
            self.journal.add("train", point.step, loss=point.loss, lr=point.lr)
        self.journal.add(
            "window" if window.warm else "warmup",
            self.steps,
            steps=window.steps,
            samples=window.samples,
            seconds=window.seconds,
        )
        if window.warm or self.steps == 1:
            memory = {"rss_bytes": process.rss(), "swap_bytes": psutil.swap_memory().used}
            self.journal.add("memory", self.steps, **memory, **self.setup.device.memory_now())
        self.journal.flush()
        for point in points:
            if not math.isfinite(point.loss):
                raise DivergedError(f"The loss was {point.loss} by step {point.step}.")

    def _evaluate(self) -> None:
        started = self.stopwatch.clock()
        score = self.score = self.setup.engine.evaluate(self.journal.alive)
        self.eval_seconds += self.stopwatch.clock() - started
        self.journal.add(
            "val",
            self.steps,
            loss=score.loss,
            accuracy=score.accuracy,
            epoch=self.steps / self.setup.data.train.order.steps,
            train_seconds=self.stopwatch.seconds,
        )
        self.journal.flush()
        # Early on, BatchNorm's statistics can lag far enough to overflow; only the last score must be sound.
        if self._finished() and not math.isfinite(score.loss):
            raise DivergedError(f"The validation loss was {score.loss} after step {self.steps}.")
        target = self.spec.target_accuracy
        if target is not None and self.reached is None and score.accuracy >= target:
            self.reached = (self.steps, self.stopwatch.seconds)
