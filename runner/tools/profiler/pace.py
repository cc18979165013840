"""Times the step as training ran it, with CUDA graphs, compilation and overlapped loading.

Synchronizing after each phase shows where the work is, but not what the run waits for. To find that, the
step is timed three ways: as it is, without loading, and without loading on a tiny batch.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from runner.backends.torch.closure_step import ClosureStep
from runner.backends.torch.engine import Engine
from runner.common.text import first_line
from runner.devices.base import Device, MicroBatches
from runner.errors import UnsupportedError
from runner.tools.profiler.stepping import Clock

TINY_BATCH = 2  # BatchNorm needs at least two samples.
_WARM_UP_STEPS = 2  # A CUDA graph is captured on the second step.
_WINDOW_MS = 30
_MAX_STEPS = 500
_ROUNDS = 3
_LAUNCHES = 2000


@dataclass(frozen=True)
class Pace:
    step_ms: float
    # The part of `step_ms` that the host spent fetching batches, perhaps while the device worked.
    fetch_ms: float
    # The step's time with a batch that is already on the device.
    preloaded_ms: float
    # The same, with only TINY_BATCH samples in each micro-batch.
    tiny_ms: float


def time_pace(
    engine: Engine, batches: Iterator[MicroBatches], steps: int, clock: Clock = time.perf_counter
) -> Pace:
    device, loader = engine.step.device, engine.step.loader
    train = _without_learning(engine)
    fetches: list[float] = []

    def fetch() -> MicroBatches:
        started = clock()
        micro_batches = next(batches)
        fetches.append(1000 * (clock() - started))
        return micro_batches

    def window(source: Callable[[], MicroBatches], count: int) -> float:
        device.synchronize()
        started = clock()
        for _ in range(count):
            train(source())
        device.synchronize()
        return 1000 * (clock() - started) / count

    def steps_per_window(step_ms: float, at_least: int) -> int:
        return max(at_least, min(_MAX_STEPS, math.ceil(_WINDOW_MS / max(step_ms, 1e-6))))

    def best(micro_batches: MicroBatches) -> float:
        window(lambda: micro_batches, _WARM_UP_STEPS)
        count = steps_per_window(window(lambda: micro_batches, 1), steps // _ROUNDS)
        return min(window(lambda: micro_batches, count) for _ in range(_ROUNDS))

    preloaded = [device.receive_batch(batch) for batch in next(batches)]
    preloaded_ms = best(preloaded)

    # Use up the batches that workers have prefetched, or loading would look free.
    window(fetch, 1 + loader.prefetched)
    count = steps_per_window(preloaded_ms + fetches[-1], max(steps, loader.prefetched))
    step_ms = window(fetch, count)
    fetch_ms = sum(fetches[-count:]) / count

    # This comes last: a new shape frees the full-size CUDA graphs, whose memory the eager steps then need.
    batch = loader.sampler.batch
    loader.sampler.batch = min(batch, TINY_BATCH)  # Only full batches are compiled.
    try:
        tiny_ms = best([device.receive_batch(loader.head(each, TINY_BATCH)) for each in preloaded])
    except (RuntimeError, ValueError, AssertionError) as error:
        raise UnsupportedError(
            f"It also times a batch of {TINY_BATCH} samples, on which the step failed "
            f"({first_line(error)}). Let the model, and any state that it carries, follow the batch's size."
        ) from error
    finally:
        loader.sampler.batch = batch
    return Pace(step_ms, fetch_ms, preloaded_ms, tiny_ms)


def _without_learning(engine: Engine) -> Callable[[MicroBatches], None]:
    """Return a step that does the usual work, but leaves the weights as they are."""
    optimizer = engine.step.optimizer
    lr, saved = 0.0, []
    if isinstance(engine.step, ClosureStep):
        # L-BFGS does less work at lr=0, and its line search divides by lr. So it steps, and is undone.
        lr = optimizer.defaults.get("lr", 1.0)
        saved = [(p, p.detach().clone()) for group in optimizer.param_groups for p in group["params"]]

    def train(micro_batches: MicroBatches) -> None:
        engine.train(tuple(len(batch[0]) for batch in micro_batches), micro_batches, lr)
        for parameter, before in saved:
            parameter.detach().copy_(before)

    return train


def time_launch(device: Device, clock: Clock = time.perf_counter) -> float:
    """The overhead of one kernel launch, in milliseconds."""
    one = torch.ones(1, device=device.torch)
    fastest = math.inf
    for _ in range(_ROUNDS):
        device.synchronize()
        started = clock()
        for _ in range(_LAUNCHES):
            torch.mul(one, 2.0)
        device.synchronize()
        fastest = min(fastest, clock() - started)
    return 1000 * fastest / _LAUNCHES
