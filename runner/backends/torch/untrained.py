"""Comparing the trained model with the untrained one, for tasks that have no baseline of their own.

It runs when training is over and measured, on a model that is built again from the seed. So it changes no
loss, no timing and no random draw, and a resumed trial needs nothing stored for it.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice

import torch
from torch import Tensor, nn

from runner.backends.torch.evaluation import Evaluated, eval_mode
from runner.backends.torch.model_state import Snapshot
from runner.backends.torch.step import Step
from runner.data.loaders.loaders import Loader
from runner.data.loaders.samples import keeping_generators
from runner.devices.torch_private import BatchNormBase
from runner.models import lora
from runner.tasks.base import Task, Untrained

_MAX_BATCHES = 100
# With fewer batches, their spread says little. The loss must then have fallen by a share of itself.
_MIN_BATCHES, _LEAST_GAIN = 3, 0.01


@contextmanager
def model_and_task(
    step: Step, make: Callable[[], tuple[nn.Module, Task]]
) -> Iterator[tuple[nn.Module, Task]]:
    """As they were before training. Where only adapters were trained, no second model takes memory."""
    trained = [
        name for name, p in nn.ModuleList([step.model, step.task]).named_parameters() if p.requires_grad
    ]
    if trained and all(".lora_" in name for name in trained):
        with lora.switched_off(step.model):
            yield step.model, step.task
    else:
        model, task = make()
        step.device.place(model)
        yield model, task


def losses(
    step: Evaluated, loader: Loader, model: nn.Module, task: Task, heartbeat: Callable[[], None]
) -> Tensor:
    """A row for each batch: its loss and its weight. Every model gets the same random draws."""
    rows, before = [], Snapshot(nn.ModuleList([model, task]))
    with torch.no_grad(), keeping_generators(), eval_mode(model, task):
        torch.manual_seed(0)
        for batch in islice(loader.batches(0), _MAX_BATCHES):
            inputs, targets = task.split(loader.prepare(step.device.receive_batch(batch), step.layout))
            with step.device.autocast():
                outputs = task.run_model(model, inputs)
            weight = float(task.loss_denominator(targets)) if task.is_weighted else len(batch[0])
            rows.append((float(task.loss(outputs, targets)) if weight else 0, weight))
            heartbeat()
    before.restore()
    return torch.tensor(rows, dtype=torch.float64)


def compare(
    step: Evaluated,
    loader: Loader,
    loss: float,
    trained: Tensor,
    model: nn.Module,
    task: Task,
    heartbeat: Callable[[], None],
) -> Untrained:
    """`loss` and `trained` are the trained model's, on all of `loader` and by batch. `model` is untrained."""
    found = [_gain(trained, losses(step, loader, model, task, heartbeat), loss)]
    if _take_statistics(model, step.model):
        # BatchNorm's statistics improve even when no weight does, which is not what is asked here.
        found.append(_gain(trained, losses(step, loader, model, task, heartbeat), loss))
    return min(found, key=lambda each: each.loss)


def _gain(trained: Tensor, untrained: Tensor, loss: float) -> Untrained:
    gains, shares = untrained[:, 0] - trained[:, 0], trained[:, 1] / trained[:, 1].sum()
    gain, batches = float(gains @ shares), len(gains)
    if not math.isfinite(gain):
        return Untrained(math.inf, 0)
    if batches < _MIN_BATCHES:
        return Untrained(loss + gain, _LEAST_GAIN * abs(loss) / 2)
    variance = float(((gains - gain) * shares).square().sum()) * batches / (batches - 1)
    return Untrained(loss + gain, math.sqrt(variance))


def _take_statistics(model: nn.Module, trained: nn.Module) -> bool:
    """Returns whether the model has any."""
    others = dict(trained.named_modules())
    layers = [
        (layer, others.get(name)) for name, layer in model.named_modules() if isinstance(layer, BatchNormBase)
    ]
    for layer, other in layers:
        if isinstance(other, BatchNormBase):
            layer.running_mean, layer.running_var = other.running_mean, other.running_var
    return bool(layers)
