"""Learning-rate schedules. Each factory returns a function from the steps done so far to the rate."""

import math
from collections.abc import Callable, Sequence

Schedule = Callable[[int], float]


def constant(lr: float, warmup_steps: int = 0) -> Schedule:
    return _with_warmup(lambda done: lr, warmup_steps)


def cosine(lr: float, total_steps: int, warmup_steps: int = 0, min_lr: float = 0.0) -> Schedule:
    length = max(1, total_steps - warmup_steps)
    return _with_warmup(
        lambda done: _cosine_between(lr, min_lr, max(0, done - warmup_steps) / length), warmup_steps
    )


def linear(lr: float, total_steps: int, warmup_steps: int = 0, min_lr: float = 0.0) -> Schedule:
    length = max(1, total_steps - warmup_steps)
    return _with_warmup(
        lambda done: min_lr + (lr - min_lr) * max(0, 1 - max(0, done - warmup_steps) / length), warmup_steps
    )


def step(
    lr: float,
    total_steps: int,
    epoch_steps: int,
    warmup_steps: int = 0,
    gamma: float = 0.1,
    every: int | None = None,
    milestones: Sequence[int] | None = None,
    unit: str = "epochs",
) -> Schedule:
    length = epoch_steps if unit == "epochs" else 1

    def drops(done: int) -> int:
        if milestones is not None:
            return sum(done >= milestone * length for milestone in milestones)
        if every is not None:
            return done // (every * length)
        return (2 * done >= total_steps) + (4 * done >= 3 * total_steps)

    return _with_warmup(lambda done: lr * gamma ** drops(done), warmup_steps)


def one_cycle(lr: float, total_steps: int, warmup_steps: int = 0, pct_start: float = 0.3) -> Schedule:
    """The rates of torch's OneCycleLR. Momentum is not cycled."""
    first, last = lr / 25, lr / 25 / 1e4
    peak = (warmup_steps or pct_start * total_steps) - 1

    def rate(done: int) -> float:
        if done < peak:
            return _cosine_between(first, lr, done / peak)
        return _cosine_between(lr, last, (done - peak) / max(total_steps - 1 - peak, 1e-9))

    return rate


def _cosine_between(start: float, end: float, share: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * share)) / 2


def _with_warmup(schedule: Schedule, warmup_steps: int) -> Schedule:
    return lambda done: schedule(done) * min(1, (done + 1) / max(1, warmup_steps))
