"""Building everything that a trial trains with."""

import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from runner.errors import RequestError
from runner.spec import Spec
from runner.training import factories
from runner.training.activations import Activations, manage_activations
from runner.training.data.loading import Data, avoid_single_sample, load_data
from runner.training.devices import Device
from runner.training.engine import Engine
from runner.training.optimizers import build_optimizer
from runner.training.schedules import Schedule
from runner.training.speedups import Switches
from runner.training.step import Step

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


def set_up(spec: Spec, device: Device) -> Setup:
    if spec.threads:
        torch.set_num_threads(spec.threads)
    switches = Switches(spec, device)
    device.apply_speedups(switches.on)
    data = load_data(spec, device, switches)

    device.start_peak()
    model = build_model(spec, data)
    if any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules()):
        avoid_single_sample(data.train)
    device.place(model)
    layout = _lay_out(model, switches)
    activations = manage_activations(model, spec, device, switches)

    step = Step(model, build_optimizer(spec, model, device, switches), data.train, device, spec.clip)
    step.layout, step.saving, step.passes = layout, activations.saving, activations.passes
    engine = Engine(step, switches, spec.untimed_steps)
    epoch_steps = data.train.order.steps
    total_steps = spec.steps or spec.epochs * epoch_steps
    schedule = factories.build(spec.scheduler, lr=spec.lr, total_steps=total_steps, epoch_steps=epoch_steps)
    return Setup(device, data, model, engine, schedule, total_steps, activations)


def build_model(spec: Spec, data: Data) -> nn.Module:
    """On the CPU, so that a seed gives the same first weights on every device."""
    random.seed(spec.seed)
    np.random.seed(spec.seed % 2**32)
    torch.manual_seed(spec.seed)
    model = factories.build(spec.model, **data.facts)
    if not isinstance(model, nn.Module):
        raise RequestError(f"'{spec.model.target}' returned {type(model).__name__}, not a torch.nn.Module.")
    return model.train()


def _lay_out(model: nn.Module, switches: Switches) -> torch.memory_format:
    filters = [len(parameter) for parameter in model.parameters() if parameter.ndim == 4]
    if not filters or any(parameter.ndim == 5 for parameter in model.parameters()):
        switches.leave_out("channels_last", "it is for models of 2-D convolutions")
    elif max(filters) < _FEWEST_FILTERS and not switches.asked["channels_last"]:
        switches.leave_out("channels_last", "it slows convolutions this narrow")
    if not switches["channels_last"]:
        return torch.contiguous_format
    model.to(memory_format=torch.channels_last)
    return torch.channels_last
