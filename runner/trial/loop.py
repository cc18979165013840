"""The training loop."""

import math
from collections.abc import Callable, Iterator
from itertools import islice

import psutil
import torch

from runner.backends.torch.build import Setup
from runner.backends.torch.evaluation import Score, Scorer
from runner.data.loaders.loaders import Batch, Loader
from runner.devices import process_memory
from runner.errors import DivergedError
from runner.spec import Spec
from runner.trial.curve import LossCurve
from runner.trial.hooks import Hooks, TrialView
from runner.trial.metrics_log import MetricsLog
from runner.trial.stopwatch import Stopwatch

# A run whose loss ends this many times higher than it began has diverged, finite or not.
_RUNAWAY_FACTOR = 100


class Loop:
    def __init__(self, spec: Spec, setup: Setup, metrics_log: MetricsLog, stopwatch: Stopwatch) -> None:
        self.spec, self.setup, self.metrics_log, self.stopwatch = spec, setup, metrics_log, stopwatch
        step = setup.engine.step
        self.curve = LossCurve(step.loss_sum, setup.total_steps, spec.log_every, setup.process_group)
        self.validator = self._scorer(setup.data.val)
        self.hooks = Hooks(TrialView(spec, setup.model, step.optimizer, metrics_log.path.parent, metrics_log))
        self.steps = 0
        self.epoch_seconds: list[float] = []
        self.epoch_started, self.epoch_rng_state = 0.0, torch.get_rng_state()
        self.eval_seconds = 0.0
        self.score: Score | None = None
        self.test_score: Score | None = None
        self.best_loss, self.best_accuracy = math.inf, 0.0
        # The steps and the training time at which `target_accuracy` was first reached.
        self.reached: tuple[int, float] | None = None
        self._is_out_of_time = False

    def run(self, between_windows: Callable[[], None] = lambda: None) -> None:
        """`between_windows` is called where the trial's state is whole and nothing is being timed."""
        setup = self.setup
        lengths = {"total_steps": setup.total_steps, "epoch_steps": setup.data.train.sampler.steps}
        self.metrics_log.add("start", self.steps, lengths)
        self._call_hooks("start")
        self.metrics_log.flush()
        while not self._finished():
            self._train_epoch(len(self.epoch_seconds), between_windows)
        first, last = self.curve.first, self.curve.last
        if first and last and last.loss > _RUNAWAY_FACTOR * max(first.loss, 1):
            raise DivergedError(f"The loss grew from {first.loss:.3g} to {last.loss:.3g}.")
        if setup.data.test:
            self.test_score = setup.engine.evaluate(self._scorer(setup.data.test), self.metrics_log.alive)
        setup.device.check_limit()
        self._call_hooks("end")
        self.metrics_log.flush()

    def _finished(self) -> bool:
        is_at_target = self.spec.stop_at_target and self.reached is not None
        return self.steps >= self.setup.total_steps or is_at_target or self._is_out_of_time

    def _train_epoch(self, epoch: int, between_windows: Callable[[], None]) -> None:
        engine, loader, stopwatch = self.setup.engine, self.setup.data.train, self.stopwatch
        epoch_steps = loader.sampler.steps
        eval_every = self.spec.eval_every or epoch_steps
        batches = self._open_epoch(epoch)

        for position in range(self.steps % epoch_steps, epoch_steps):
            sizes = loader.sampler.sizes(position)
            warm = engine.is_warm(sizes)
            if stopwatch.open and not warm:
                self._close_window()
            if not stopwatch.open:
                stopwatch.start(warm)

            lr = self.setup.schedule(self.steps)
            engine.train(sizes, self.setup.process_group.take(batches, sizes), lr)
            self.steps += 1
            self._is_out_of_time = stopwatch.steady.seconds >= (self.spec.stop_after or math.inf)
            self._call_hooks("step")

            ends_epoch = position == epoch_steps - 1
            evaluates = self.steps % eval_every == 0 or self._finished()
            self.curve.add(self.steps, lr, sum(sizes), ends_stretch=ends_epoch or evaluates)
            if stopwatch.count(sum(sizes)) or ends_epoch or evaluates:
                self._close_window()
            if evaluates:
                self._evaluate()
            if ends_epoch:
                self.epoch_seconds.append(stopwatch.seconds - self.epoch_started)
                self._call_hooks("epoch")
            if self._finished():
                return
            if not stopwatch.open:
                between_windows()

    def _open_epoch(self, epoch: int) -> Iterator[Batch]:
        loader = self.setup.data.train
        batches = loader.batches(epoch)  # Lazy, so that shuffling and loading are timed.
        if done := self.steps % loader.sampler.steps:
            # Resumed in mid-epoch. With shuffle=global, the order came from the generator as it was then.
            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(self.epoch_rng_state)
                for _ in islice(batches, done * self.spec.accumulation):
                    self.metrics_log.alive()
        else:
            self.epoch_started, self.epoch_rng_state = self.stopwatch.seconds, torch.get_rng_state()
            self.curve.start_epoch()
        return batches

    def _close_window(self) -> None:
        window, metrics_log = self.stopwatch.stop(), self.metrics_log
        points = self.curve.read()
        for point in points:
            metrics_log.add("train", point.step, {"loss": point.loss, "lr": point.lr})
        timed = {"steps": window.steps, "samples": window.samples, "seconds": window.seconds}
        metrics_log.add("window" if window.warm else "warmup", self.steps, timed)
        if window.warm or self.steps == 1:
            memory = {"rss_bytes": process_memory.rss(), "swap_bytes": psutil.swap_memory().used}
            metrics_log.add("memory", self.steps, memory | self.setup.device.memory_now())
        if self.steps == 1:
            self.setup.activations.warn_of_wear(self.setup.total_steps, metrics_log)
        metrics_log.flush()
        self.setup.device.check_limit()
        for point in points:
            if not math.isfinite(point.loss):
                raise DivergedError(f"The loss was {point.loss} by step {point.step}.")

    def _evaluate(self) -> None:
        started = self.stopwatch.clock()
        self.setup.process_group.share_buffers(self.setup.model)
        score = self.score = self.setup.engine.evaluate(self.validator, self.metrics_log.alive)
        self.eval_seconds += self.stopwatch.clock() - started
        self.best_loss = min(self.best_loss, score.loss)
        self.best_accuracy = max(self.best_accuracy, score.accuracy)
        when = {
            "epoch": self.steps / self.setup.data.train.sampler.steps,
            "train_seconds": self.stopwatch.seconds,
        }
        self.metrics_log.add("val", self.steps, {"loss": score.loss, "accuracy": score.accuracy, **when})
        self.metrics_log.flush()
        # Early on, BatchNorm's statistics can lag far enough to overflow; only the last score must be sound.
        if self._finished() and not math.isfinite(score.loss):
            raise DivergedError(f"The validation loss was {score.loss} after step {self.steps}.")
        if evaluated := getattr(self.setup.schedule, "evaluated", None):
            evaluated(score.loss, score.accuracy)
        target = self.spec.target_accuracy
        if target is not None and self.reached is None and score.accuracy >= target:
            self.reached = (self.steps, self.stopwatch.seconds)

    def _scorer(self, loader: Loader) -> Scorer:
        data = self.setup.data
        classes = None if data.tokens_per_sample else len(data.classes)
        return Scorer(self.setup.engine.step, loader, classes, self.setup.process_group)

    def _call_hooks(self, moment: str) -> None:
        view = self.hooks.view
        view.steps, view.epochs, view.score = self.steps, len(self.epoch_seconds), self.score
        self.hooks.call(moment)
