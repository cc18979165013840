"""Turning a trial's state into the figures and warnings of its result."""

import json
import math
import re
import statistics
from contextlib import suppress

import numpy as np

from runner.backends.base import Backend
from runner.data.loaded import Data
from runner.devices import Device
from runner.records.result import Applied, Best, Metrics, Result
from runner.spec import Spec
from runner.spec.objective import ENERGY_OBJECTIVES, MIN_ENERGY_SECONDS
from runner.tasks.building import TaskChoice
from runner.trial.contention import busy_warnings
from runner.trial.state import TrainState

_MIN_TIMED_STEPS = 10
_MIN_TIMED_SECONDS = 0.02
# Before this, BatchNorm's running statistics can lag enough to explain a poor validation score.
_MIN_STEPS_TO_OVERFIT = 100
_OVERFIT_LOSS_RATIO = 0.7
_MAX_SHARE_OF_FIRST_WEIGHTS = 0.05


def measure(result: Result, state: TrainState, backend: Backend) -> None:
    """Replace the result's figures with those of the training so far."""
    data = backend.data
    result.applied = describe_data(data, backend.task_choice, backend.device)
    result.applied.loss = backend.task.loss_name
    metrics = result.metrics = Metrics(
        steps=state.steps,
        train_loss=state.train_loss,
        data_bytes=data.resident_bytes,
        train_samples=None if data.train.is_endless else data.train.samples,
        val_samples=data.val.samples,
    )
    _add_timings(metrics, state, data.train.sampler.steps, backend.task.tokens_per_sample)
    _add_scores(result, state)
    backend.report(result)
    metrics.warmup_seconds = max(0, state.timings.warmup.seconds - (metrics.compile_seconds or 0))


def describe_data(data: Data, choice: TaskChoice, device: Device) -> Applied:
    return Applied(
        task_reason=choice.reason,
        input_shape=data.input_shape or None,
        classes=len(data.classes) or None,
        mean=data.mean,
        std=data.std,
        tf32=device.tf32,
        workers=data.workers,
    )


def add_earlier(metrics: Metrics, earlier: Metrics) -> None:
    """Fold in the figures that a resumed trial's earlier processes kept only for themselves."""
    for name in ("peak_memory_bytes", "peak_rss_bytes"):
        if peak := getattr(earlier, name):
            setattr(metrics, name, max(peak, getattr(metrics, name) or 0))
    if earlier.compile_seconds and metrics.warmup_seconds is not None:
        metrics.compile_seconds = (metrics.compile_seconds or 0) + earlier.compile_seconds
        metrics.warmup_seconds = max(0, metrics.warmup_seconds - earlier.compile_seconds)


def _add_timings(
    metrics: Metrics, state: TrainState, epoch_steps: int, tokens_per_sample: int | None
) -> None:
    steady, seconds = state.timings.steady, state.timings.seconds
    metrics.timed_steps, metrics.timed_seconds = steady.steps, steady.seconds
    metrics.train_seconds, metrics.eval_seconds = seconds, state.eval_seconds
    metrics.samples_seen = steady.samples + state.timings.warmup.samples
    if steady.seconds > 0:
        metrics.samples_per_second = steady.samples / steady.seconds
        tokens = steady.tokens or (tokens_per_sample or 0) * steady.samples
        metrics.tokens_per_second = tokens / steady.seconds or None
        metrics.step_ms = 1000 * steady.seconds / steady.steps
    if state.epoch_seconds:
        metrics.first_epoch_seconds = state.epoch_seconds[0]
        metrics.epoch_seconds = statistics.median(state.epoch_seconds[1:] or state.epoch_seconds)
        epochs = state.steps / epoch_steps
        metrics.mean_epoch_seconds = seconds / epochs
        metrics.mean_epoch_seconds_with_eval = (seconds + state.eval_seconds) / epochs
    if state.reached_target:
        metrics.steps_to_target, metrics.time_to_target_seconds = state.reached_target


def _add_scores(result: Result, state: TrainState) -> None:
    parts = {"val": state.score, "test": state.test_score}
    result.scores = {part: dict(score.values) for part, score in parts.items() if score}
    for part, values in result.scores.items():
        for name, value in values.items():
            if f"{part}_{name}" in Metrics.model_fields:  # Such as val_loss and test_accuracy.
                setattr(result.metrics, f"{part}_{name}", value)
    if state.score:
        result.metrics.best_val_loss, result.metrics.best_val_accuracy = state.best_loss, state.best_accuracy


def best_of(state: TrainState) -> Best | None:
    if (best := state.best) is None:
        return None
    test = {"test": best.test_score.values} if best.test_score else {}
    return Best.model_validate({"steps": best.steps, "scores": {"val": best.score.values} | test})


def warnings(result: Result, state: TrainState, backend: Backend, settings: Spec) -> list[str]:
    """Reasons not to take a finished trial's figures at face value."""
    steady, found = state.timings.steady, []
    was_stopped = steady.seconds >= (settings.stop_after or math.inf)
    longer = "Raise stop_after or, for tune, time_budget." if was_stopped else "Raise epochs or steps."
    if result.shared_device:
        gain = "" if backend.device.kind == "cuda" else " Only CUDA gains from that."
        found.append(
            f"It was trained side by side with others, so it has no speed or peak memory.{gain} "
            "streams=1 measures them."
        )
    elif steady.steps == 0:
        found.append(f"Too short to time: every step was warm-up. {longer}")
    elif steady.steps < _MIN_TIMED_STEPS or steady.seconds < _MIN_TIMED_SECONDS:
        found.append(
            f"Too short to time well: {steady.steps} steps in {steady.seconds:.2g} s after warm-up. {longer}"
        )
    found += gauge_warnings(result, settings)
    if state.score:
        found += backend.task.warnings(state.score)
        if result.learned is False and not settings.stop_after:
            twin = "" if backend.device.kind == "cpu" else " If device=cpu learns, the device is at fault."
            cause = _likely_cause(result.metrics, state)
            found.append(f"{backend.task.describe_failure_to_learn(state.score)} {cause}{twin}")
    if settings.ema and not settings.stop_after:
        share = settings.ema ** (state.steps - 1)
        if share > _MAX_SHARE_OF_FIRST_WEIGHTS:
            found.append(
                f"After {state.steps:,} steps with ema={settings.ema}, the first step's weights are still "
                f"{share:.0%} of the average. Lower ema, or train longer."
            )
    if settings.target_accuracy is not None and state.reached_target is None:
        found.append(f"target_accuracy={settings.target_accuracy} was never reached.")
    return found


def gauge_warnings(result: Result, settings: Spec) -> list[str]:
    found = busy_warnings(result)
    if settings.objective in ENERGY_OBJECTIVES and result.metrics.mean_watts is None:
        why = (
            f"It needs {MIN_ENERGY_SECONDS} s of timed steps, and a counter, which `doctor` looks for."
            if not result.energy_lacks
            else "The counters stalled, or move too rarely for so short a trial."
        )
        found.append(f"There is no figure for objective={settings.objective}. {why}")
    return found


def wrong_broadcast(warning: str) -> str | None:
    """What it means for the result, if this is torch's warning that a loss mixed up the samples."""
    if not warning.startswith("Using a target size"):
        return None
    shapes = [json.loads(shape) for shape in re.findall(r"Size\((\[.*?\])\)", warning)]
    with suppress(ValueError):  # The loss itself fails on shapes that do not broadcast.
        targets, outputs = shapes
        if math.prod(np.broadcast_shapes(*shapes)) > max(map(math.prod, shapes)):
            return (
                f"The loss compares outputs of shape {outputs} with targets of shape {targets}, so each "
                "output meets every target and the figures are wrong. Give both one shape."
            )
    return None


def _likely_cause(metrics: Metrics, state: TrainState) -> str:
    """Why a model may have learned nothing."""
    train_loss, val_loss = metrics.train_loss, metrics.val_loss
    if metrics.first_gradient_norm == 0:
        return "Its first gradient was zero: check that the loss depends on the weights."
    is_overfit = train_loss is not None and val_loss and 0 <= train_loss < _OVERFIT_LOSS_RATIO * val_loss
    if is_overfit and state.steps >= _MIN_STEPS_TO_OVERFIT:
        return (
            f"It does fit the training data (loss {train_loss:.3g}, against {val_loss:.3g}), so check that "
            "the targets belong to the inputs, and that both parts are labelled alike."
        )
    return "Train longer or change lr."
