"""Building everything that a trial trains with."""

import os
import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from runner.spec import Spec
from runner.training.activations import Activations, manage_activations
from runner.training.closures import ClosureStep, needs_closure
from runner.training.data.loading import Data, avoid_single_sample, load_data
from runner.training.devices import Device
from runner.training.engine import Engine
from runner.training.losses import build_loss
from runner.training.models.building import make_model
from runner.training.optimizers import build_optimizer, limit_speedups
from runner.training.schedulers import build_schedule
from runner.training.schedules import Schedule
from runner.training.speedups import Switches
from runner.training.step import Step
from runner.training.team import ALONE, Team

_FEWEST_FILTERS = 32


@dataclass(frozen=True)
class Setup:
    device: Device
    data: Data
    model: nn.Module
    engine: Engine
    schedule: Schedule
    total_steps: int
    activations: Activations
    team: Team


def chosen_threads(spec: Spec) -> int | None:
    """None leaves it to the framework. Trials that run side by side share out the cores."""
    if spec.threads is None and spec.parallel > 1 and "OMP_NUM_THREADS" not in os.environ:
        return max(1, torch.get_num_threads() // spec.parallel)
    return spec.threads


def set_up(spec: Spec, device: Device, team: Team = ALONE) -> Setup:
    if threads := chosen_threads(spec):
        torch.set_num_threads(threads)
    switches = Switches(spec, device)
    device.apply_speedups(switches.on)
    data = _load_own_part(spec, device, switches, team)

    device.start_peak()
    model = build_model(spec, data)
    if any(
        isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training for layer in model.modules()
    ):
        avoid_single_sample(data.train)
    device.place(model)
    limit_speedups(spec, switches)
    layout = _lay_out(model, data, switches)
    activations = manage_activations(model, spec, device, switches)

    loss = build_loss(spec.loss, len(data.classes), device, switches)
    optimizer = build_optimizer(spec, model, loss.module, device, switches)
    kind = ClosureStep if needs_closure(optimizer) else Step
    step = kind(model, loss, optimizer, data.train, device, spec.clip)
    step.layout, step.saving, step.passes = layout, activations.saving, activations.passes
    engine = Engine(team.share_step(step, switches), switches, spec.untimed_steps)
    epoch_steps = data.train.order.steps
    total_steps = spec.steps or spec.epochs * epoch_steps
    schedule = build_schedule(spec, optimizer, total_steps, epoch_steps)
    return Setup(device, data, model, engine, schedule, total_steps, activations, team)


def _load_own_part(spec: Spec, device: Device, switches: Switches, team: Team) -> Data:
    """A team runs the very passes that one process would with as many times the accumulation."""
    as_one = spec.model_copy(update={"accumulation": spec.accumulation * team.size})
    data = load_data(as_one, device, switches)
    for feed in filter(None, (data.train, data.val, data.test)):
        feed.order.rank, feed.order.processes, feed.order.pads = team.rank, team.size, feed is data.train
    return data


def build_model(spec: Spec, data: Data) -> nn.Module:
    """On the CPU, so that a seed gives the same first weights on every device."""
    random.seed(spec.seed)
    np.random.seed(spec.seed % 2**32)
    torch.manual_seed(spec.seed)
    return make_model(spec.model, data)


def _lay_out(model: nn.Module, data: Data, switches: Switches) -> torch.memory_format:
    filters = [len(parameter) for parameter in model.parameters() if parameter.ndim == 4]
    if (
        not filters
        or len(data.input_shape) != 3
        or any(parameter.ndim == 5 for parameter in model.parameters())
    ):
        switches.leave_out("channels_last", "it is for models of 2-D convolutions")
    elif max(filters) < _FEWEST_FILTERS and not switches.asked["channels_last"]:
        switches.leave_out("channels_last", "it slows convolutions this narrow")
    if not switches["channels_last"]:
        return torch.contiguous_format
    model.to(memory_format=torch.channels_last)
    return torch.channels_last
