"""Building everything that a trial trains with."""

import os
import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from runner.backends.torch.activations import Activations, manage_activations
from runner.backends.torch.closures import ClosureStep, needs_closure
from runner.backends.torch.engine import Engine
from runner.backends.torch.losses import build_loss
from runner.backends.torch.optimizers import build_optimizer, limit_speedups
from runner.backends.torch.process_group import SINGLE_PROCESS, ProcessGroup
from runner.backends.torch.step import Step
from runner.data.loading import Data, avoid_single_sample, load_data
from runner.devices import Device
from runner.devices.speedups import SpeedupFlags
from runner.models.building import make_model
from runner.optim.schedulers import build_schedule
from runner.optim.schedules import Schedule
from runner.spec import Spec

_MIN_FILTERS = 32


@dataclass(frozen=True)
class Setup:
    device: Device
    data: Data
    model: nn.Module
    engine: Engine
    schedule: Schedule
    total_steps: int
    activations: Activations
    process_group: ProcessGroup


def chosen_threads(spec: Spec) -> int | None:
    """None leaves it to the framework. Trials that run side by side share out the cores."""
    if spec.threads is None and spec.parallel > 1 and "OMP_NUM_THREADS" not in os.environ:
        return max(1, torch.get_num_threads() // spec.parallel)
    return spec.threads


def set_up(spec: Spec, device: Device, process_group: ProcessGroup = SINGLE_PROCESS) -> Setup:
    if threads := chosen_threads(spec):
        torch.set_num_threads(threads)
    flags = SpeedupFlags(spec, device)
    device.apply_speedups(flags.on)
    data = _load_own_part(spec, device, flags, process_group)

    device.start_peak()
    model = build_model(spec, data)
    if any(
        isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training for layer in model.modules()
    ):
        avoid_single_sample(data.train)
    device.place(model)
    limit_speedups(spec, flags)
    layout = _lay_out(model, data, flags)
    activations = manage_activations(model, spec, device, flags)

    loss = build_loss(spec.loss, len(data.classes), device, flags)
    optimizer = build_optimizer(spec, model, loss.module, device, flags)
    kind = ClosureStep if needs_closure(optimizer) else Step
    step = kind(model, loss, optimizer, data.train, device, spec.clip)
    step.layout, step.saving, step.passes = layout, activations.saving, activations.passes
    engine = Engine(process_group.share_step(step, flags), flags, spec.untimed_steps)
    epoch_steps = data.train.sampler.steps
    total_steps = spec.steps or spec.epochs * epoch_steps
    schedule = build_schedule(spec, optimizer, total_steps, epoch_steps)
    return Setup(device, data, model, engine, schedule, total_steps, activations, process_group)


def _load_own_part(spec: Spec, device: Device, flags: SpeedupFlags, process_group: ProcessGroup) -> Data:
    """A team runs the very passes that one process would with as many times the accumulation."""
    as_one = spec.model_copy(update={"accumulation": spec.accumulation * process_group.size})
    data = load_data(as_one, device, flags)
    for loader in filter(None, (data.train, data.val, data.test)):
        loader.sampler.rank, loader.sampler.processes, loader.sampler.pads = (
            process_group.rank,
            process_group.size,
            loader is data.train,
        )
    return data


def build_model(spec: Spec, data: Data) -> nn.Module:
    """On the CPU, so that a seed gives the same first weights on every device."""
    random.seed(spec.seed)
    np.random.seed(spec.seed % 2**32)
    torch.manual_seed(spec.seed)
    return make_model(spec.model, data)


def _lay_out(model: nn.Module, data: Data, flags: SpeedupFlags) -> torch.memory_format:
    filters = [len(parameter) for parameter in model.parameters() if parameter.ndim == 4]
    if (
        not filters
        or len(data.input_shape) != 3
        or any(parameter.ndim == 5 for parameter in model.parameters())
    ):
        flags.leave_out("channels_last", "it is for models of 2-D convolutions")
    elif max(filters) < _MIN_FILTERS and not flags.asked["channels_last"]:
        flags.leave_out("channels_last", "it slows convolutions this narrow")
    if not flags["channels_last"]:
        return torch.contiguous_format
    model.to(memory_format=torch.channels_last)
    return torch.channels_last
