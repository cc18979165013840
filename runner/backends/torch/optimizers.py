"""The optimizer, in the fastest form that is safe, and its learning rate."""

from functools import partial
from typing import Any

import torch
from torch import nn

from runner.common import targets
from runner.devices import Device
from runner.devices.speedups import SpeedupFlags
from runner.errors import RequestError, warn
from runner.spec import Spec, factories

_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


def limit_speedups(spec: Spec, flags: SpeedupFlags) -> None:
    """Leave out what only torch's usual optimizers and our own schedules are known to take."""
    target = spec.optimizer.target
    if (not target.startswith("torch.optim.") or "LBFGS" in target) and not flags.asked["channels_last"]:
        flags.leave_out("channels_last", f"{spec.optimizer.name} may need contiguous gradients")
    if factories.takes(factories.resolve(spec.scheduler, without=("unit",)), "optimizer"):
        flags.leave_out("cuda_graph", "a graph would freeze what the scheduler changes in the optimizer")


def build_optimizer(
    spec: Spec, model: nn.Module, loss: nn.Module, device: Device, flags: SpeedupFlags
) -> torch.optim.Optimizer:
    factory = factories.resolve(spec.optimizer)
    if factory.func not in _FUSABLE:
        flags.leave_out("fused_optimizer", f"{spec.optimizer.name} has no fused form")
    options: dict[str, object] = {"lr": spec.lr}
    if flags["fused_optimizer"]:
        options["fused"] = True
    elif not factories.takes(factory, "capturable") or spec.precision == "fp16":
        flags.leave_out(
            "cuda_graph", "the unfused optimizer reads values back from the GPU", cure="fused_optimizer"
        )
    if flags["cuda_graph"]:
        # A graph would freeze a plain number.
        options["lr"] = torch.tensor(spec.lr, device=device.torch)
        if factories.takes(factory, "capturable"):
            options["capturable"] = True
    parameters = [p for module in (model, loss) for p in module.parameters() if p.requires_grad]
    groups: list[Any] = parameters
    if spec.decay == "matrices":
        matrices, vectors = [p for p in parameters if p.ndim > 1], [p for p in parameters if p.ndim <= 1]
        groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = _call(spec, factory, model, groups, options)
    if flags["fused_optimizer"] and isinstance(optimizer, torch.optim.SGD):
        _start_momentum_at_zero(optimizer)
    return optimizer


def set_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        rate = lr * group.get("lr_scale", 1)
        if isinstance(group.get("lr"), torch.Tensor):
            group["lr"].fill_(rate)
        elif group.get("lr") is not None:
            group["lr"] = rate


def note_rates(optimizer: torch.optim.Optimizer, lr: float) -> None:
    """Keep each group's present rate as a multiple of `lr`, for `set_rate` to follow."""
    for group in optimizer.param_groups:
        if isinstance(group.get("lr"), int | float):
            group["lr_scale"] = group["lr"] / lr if lr else 1.0


def _call(
    spec: Spec, factory: partial[Any], model: nn.Module, groups: list[Any], options: dict[str, object]
) -> torch.optim.Optimizer:
    known = targets.parameters(factory.func)
    if "lr" not in known and not any(each.kind is each.VAR_KEYWORD for each in known.values()):
        del options["lr"]
    factory = (
        partial(factory, **options)
        if next(iter(known), "") == "model"
        else partial(factory, groups, **options)
    )
    try:
        optimizer = factories.call(spec.optimizer, factory, model=model)
    except ValueError as error:
        if not spec.optimizer.target.startswith("torch."):
            raise
        raise RequestError(f"{spec.optimizer.name} refuses these settings: {error}") from error
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise factories.wrong_kind(spec.optimizer, optimizer, "a torch.optim.Optimizer")
    if "lr" not in options:
        warn(f"'{spec.optimizer.target}' takes no lr, so the rates are its own, scaled by the schedule.")
    note_rates(optimizer, spec.lr)
    return optimizer


def _start_momentum_at_zero(optimizer: torch.optim.SGD) -> None:
    # Fused SGD leaves its momentum uninitialised when fp16's first step overflows and is skipped.
    for group in optimizer.param_groups:
        if group["momentum"]:
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
