"""What a finished or failed loop measured, as the fields of a result."""

import math
import statistics
import sys

import torch

from runner.records.result import Applied, Confusion, Metrics
from runner.trial.loop import Loop

_MIN_TIMED_STEPS = 10
_MIN_TIMED_SECONDS = 0.02
# The energy counter ticks about ten times a second.
_MIN_ENERGY_SECONDS = 2


def applied(loop: Loop) -> Applied:
    setup = loop.setup
    data, engine = setup.data, setup.engine
    dtype = loop.validator.output_dtype
    activations = setup.activations
    return Applied(
        input_shape=data.input_shape,
        classes=len(data.classes),
        parameters=sum(parameter.numel() for parameter in setup.model.parameters()),
        trained_parameters=sum(p.numel() for p in setup.model.parameters() if p.requires_grad),
        mean=data.mean,
        std=data.std,
        output_dtype=str(dtype).removeprefix("torch.") if dtype else None,
        loss_scaling=engine.step.scaler.is_enabled(),
        tf32=setup.device.tf32,
        threads=torch.get_num_threads(),
        workers=data.workers,
        speedups=engine.flags.on,
        speedups_left_out=engine.flags.left_out,
        compile_cache_hit=_compile_cache_hit() if engine.flags["compile"] else None,
        recomputed_blocks=activations.recomputation.names if activations.recomputation else None,
        spill_cache_bypass=activations.spill.file.cache_bypass if activations.spill else None,
        optimizer_state_spilled=activations.resting.was_spilled if activations.resting else None,
        releases_memory=setup.device.releases_memory,
        rss_limit_bytes=setup.device.rss_limit,
    )


def _compile_cache_hit() -> bool:
    counts = torch._dynamo.utils.counters["inductor"]
    return counts["fxgraph_cache_hit"] > 0 and counts["fxgraph_cache_miss"] == 0


def metrics(loop: Loop) -> Metrics:
    data, engine = loop.setup.data, loop.setup.engine
    steady, warmup = loop.stopwatch.steady, loop.stopwatch.warmup
    norm = engine.step.first_gradient_norm
    measured = Metrics(
        timed_steps=steady.steps,
        timed_seconds=steady.seconds,
        warmup_seconds=max(0, warmup.seconds - (engine.compile_seconds or 0)),
        compile_seconds=engine.compile_seconds,
        train_seconds=loop.stopwatch.seconds,
        eval_seconds=loop.eval_seconds,
        data_bytes=data.resident_bytes,
        train_loss=loop.curve.epoch_mean,
        first_gradient_norm=None if norm is None else norm.item(),
        steps=loop.steps,
        samples_seen=steady.samples + warmup.samples,
        train_samples=data.train.sampler.samples,
        val_samples=data.val.sampler.samples,
    )
    if (spill := loop.setup.activations.spill) and loop.steps:
        measured.spill_bytes = spill.file.written_bytes
        measured.spill_bytes_per_step = spill.file.written_bytes // loop.steps
    if steady.seconds > 0:
        measured.samples_per_second = steady.samples / steady.seconds
        measured.tokens_per_second = (
            data.tokens_per_sample and data.tokens_per_sample * steady.samples / steady.seconds
        )
        measured.step_ms = 1000 * steady.seconds / steady.steps
    if steady.joules > 0 and steady.seconds >= _MIN_ENERGY_SECONDS:
        measured.joules_per_sample = steady.joules / steady.samples
    if loop.epoch_seconds:
        measured.first_epoch_seconds = loop.epoch_seconds[0]
        measured.epoch_seconds = statistics.median(loop.epoch_seconds[1:] or loop.epoch_seconds)
        epochs = loop.steps / data.train.sampler.steps
        measured.mean_epoch_seconds = loop.stopwatch.seconds / epochs
        measured.mean_epoch_seconds_with_eval = (loop.stopwatch.seconds + loop.eval_seconds) / epochs
    if loop.score:
        measured.val_loss, measured.val_accuracy = loop.score.loss, loop.score.accuracy
        measured.best_val_loss, measured.best_val_accuracy = loop.best_loss, loop.best_accuracy
        in_nats = data.tokens_per_sample and engine.step.loss.is_plain_cross_entropy
        if in_nats and loop.score.loss < math.log(sys.float_info.max):
            measured.val_perplexity = math.exp(loop.score.loss)
    if loop.test_score:
        measured.test_loss, measured.test_accuracy = loop.test_score.loss, loop.test_score.accuracy
    if loop.reached:
        measured.steps_to_target, measured.time_to_target_seconds = loop.reached
    return measured


def learned(loop: Loop) -> bool | None:
    """Whether accuracy is two standard errors above guessing. None where accuracy means nothing."""
    chance, score = loop.setup.data.chance, loop.score
    if score is None or chance is None or chance == 1:
        return None
    return score.accuracy > chance + 2 * math.sqrt(chance * (1 - chance) / score.targets)


def doubts(loop: Loop) -> list[str]:
    """Reasons not to take a finished trial's figures at face value."""
    steady, data, found = loop.stopwatch.steady, loop.setup.data, []
    was_stopped = steady.seconds >= (loop.spec.stop_after or math.inf)
    longer = "Raise stop_after or, for tune, time_budget." if was_stopped else "Raise epochs or steps."
    if steady.steps == 0:
        found.append(f"Too short to time: every step was warm-up. {longer}")
    elif steady.steps < _MIN_TIMED_STEPS or steady.seconds < _MIN_TIMED_SECONDS:
        found.append(
            f"Too short to time well: {steady.steps} steps in {steady.seconds:.2g} s after warm-up. {longer}"
        )
    if loop.score and learned(loop) is False and not loop.spec.stop_after:
        twin = "" if loop.setup.device.kind == "cpu" else " If device=cpu learns, the device is at fault."
        found.append(
            f"The model is at chance: {loop.score.accuracy:.1%} accuracy, where guessing gives "
            f"{data.chance:.1%}. Train longer or change lr.{twin}"
        )
    if loop.spec.target_accuracy is not None and loop.reached is None:
        found.append(f"target_accuracy={loop.spec.target_accuracy} was never reached.")
    return found


def confusion(matrix: torch.Tensor, classes: list[str]) -> Confusion:
    cells, counts = matrix.nonzero().tolist(), matrix[matrix > 0].tolist()
    return Confusion(classes=classes, counts=[(*cell, n) for cell, n in zip(cells, counts, strict=True)])
