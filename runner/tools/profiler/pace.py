"""Three timings of the step as it really ran: through the engine, with its graphs, compiler and overlap.

Waiting for the device after each phase shows where the work is, but not what the run waits for. Taking
away the loading, and then nearly all the samples, does.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from runner.backends.torch.closures import ClosureStep
from runner.backends.torch.engine import Engine
from runner.devices.base import Device, MicroBatches
from runner.tools.profiler.stepping import Clock

TINY_BATCH = 2  # the fewest that BatchNorm takes
_WARM_UP_STEPS = 2  # A graph is captured on the second.
_WINDOW_MS = 30
_MAX_STEPS = 500
_ROUNDS = 3
_LAUNCHES = 2000


@dataclass(frozen=True)
class Pace:
    step_ms: float
    # The part of that which the host spent fetching batches, perhaps while the device worked.
    fetch_ms: float
    # With a batch that is on the device already.
    preloaded_ms: float
    # The same, with TINY_BATCH samples in each pass.
    tiny_ms: float


def time_pace(
    engine: Engine, groups: Iterator[MicroBatches], steps: int, clock: Clock = time.perf_counter
) -> Pace:
    device, loader = engine.step.device, engine.step.loader
    train = _without_learning(engine)
    fetches: list[float] = []

    def fetch() -> MicroBatches:
        started = clock()
        group = next(groups)
        fetches.append(1000 * (clock() - started))
        return group

    def window(source: Callable[[], MicroBatches], count: int) -> float:
        device.synchronize()
        started = clock()
        for _ in range(count):
            train(source())
        device.synchronize()
        return 1000 * (clock() - started) / count

    def enough(step_ms: float, at_least: int) -> int:
        return max(at_least, min(_MAX_STEPS, math.ceil(_WINDOW_MS / max(step_ms, 1e-6))))

    def best(group: MicroBatches) -> float:
        window(lambda: group, _WARM_UP_STEPS)
        count = enough(window(lambda: group, 1), steps // _ROUNDS)
        return min(window(lambda: group, count) for _ in range(_ROUNDS))

    held = [tuple(map(device.receive, batch)) for batch in next(groups)]
    preloaded_ms = best(held)

    # Batches that workers prepared in the meantime would look free.
    window(fetch, 1 + loader.prefetched)
    count = enough(preloaded_ms + fetches[-1], max(steps, loader.prefetched))
    step_ms = window(fetch, count)
    fetch_ms = sum(fetches[-count:]) / count

    # Last, because a new shape frees the full-size graphs, whose memory the eager steps then need.
    batch = loader.sampler.batch
    loader.sampler.batch = min(batch, TINY_BATCH)  # Only full batches are compiled.
    try:
        tiny_ms = best([tuple(tensor[:TINY_BATCH] for tensor in tensors) for tensors in held])
    finally:
        loader.sampler.batch = batch
    return Pace(step_ms, fetch_ms, preloaded_ms, tiny_ms)


def _without_learning(engine: Engine) -> Callable[[MicroBatches], None]:
    """A step that does the usual work, yet cannot learn one batch by heart."""
    optimizer = engine.step.optimizer
    lr, saved = 0.0, []
    if isinstance(engine.step, ClosureStep):
        # Its work depends on its progress, so it moves and is put back. A line search also divides by lr.
        lr = optimizer.defaults.get("lr", 1.0)
        saved = [(p, p.detach().clone()) for group in optimizer.param_groups for p in group["params"]]

    def train(group: MicroBatches) -> None:
        engine.train(tuple(len(batch[0]) for batch in group), group, lr)
        for parameter, before in saved:
            parameter.detach().copy_(before)

    return train


def time_launch(device: Device, clock: Clock = time.perf_counter) -> float:
    """Milliseconds for an operator that has next to nothing to compute."""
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
