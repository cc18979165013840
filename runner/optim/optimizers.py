"""The optimizer, in the fastest form that is safe, and its learning rate."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.common import targets
from runner.devices import Device
from runner.devices.speedups import SpeedupFlags
from runner.devices.torch_private import stop_scaling_in_step
from runner.errors import RequestError, warn
from runner.spec import factories
from runner.spec.training import OptimSpec

# Our key in each parameter group: the group's rate as a multiple of the schedule's.
RELATIVE_LR = "relative_lr"

_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
# How the optimizer runs in this process, as against what it has learned.
_RUNTIME_OPTIONS = ("fused", "foreach", "capturable")


class CannotFuseError(RuntimeError):
    """The fused optimizer would fail on these weights or gradients, or get them wrong."""


def limit_speedups(spec: OptimSpec, flags: SpeedupFlags) -> None:
    """Leave out what only torch's usual optimizers and our own schedules are known to take."""
    takes_any_layout = spec.optimizer.is_torchs_own and "LBFGS" not in spec.optimizer.target
    if not takes_any_layout and not flags.asked["channels_last"]:
        flags.leave_out("channels_last", f"{spec.optimizer.name} may need contiguous gradients")
    if factories.takes(factories.resolve_scheduler(spec.scheduler), "optimizer"):
        flags.leave_out("cuda_graph", "a graph would freeze what the scheduler changes in the optimizer")


def build_optimizer(
    spec: OptimSpec, model: nn.Module, task: nn.Module, device: Device, flags: SpeedupFlags
) -> torch.optim.Optimizer:
    factory = factories.resolve(spec.optimizer)
    if reason := _why_not_fused(spec.optimizer.name, factory, model):
        flags.leave_out("fused_optimizer", reason)
    options: dict[str, Any] = {"lr": spec.lr}
    if flags["fused_optimizer"]:
        options["fused"] = True
    elif not factories.takes(factory, "capturable") or device.dtype == torch.float16:
        flags.leave_out(
            "cuda_graph", "the unfused optimizer reads values back from the GPU", cure="fused_optimizer"
        )
    if flags["cuda_graph"]:
        options["lr"] = torch.tensor(spec.lr, device=device.torch)  # A graph would freeze a plain number.
        if factories.takes(factory, "capturable"):
            options["capturable"] = True
    parameters = [p for module in (model, task) for p in module.parameters() if p.requires_grad]
    groups: list[Any] = parameters
    if spec.decay == "matrices":
        matrices, vectors = [p for p in parameters if p.ndim > 1], [p for p in parameters if p.ndim <= 1]
        groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = _call(spec, factory, model, groups, dict(options))
    held = set(held_parameters(optimizer))
    # A factory that is given the model does not know of the task's weights.
    if lacking := [p for p in task.parameters() if p.requires_grad and p not in held]:
        optimizer.add_param_group({"params": lacking})
    note_rates(optimizer, float(options["lr"]))
    for group in optimizer.param_groups:
        if isinstance(group.get("lr"), Tensor):  # The groups share one tensor, but may differ in rate.
            group["lr"] = group["lr"].clone()
    if flags["fused_optimizer"] and isinstance(optimizer, torch.optim.SGD):
        _start_momentum_at_zero(optimizer)
    return optimizer


def held_parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def has_modes(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it must be told when training and evaluation begin, as schedule-free optimizers must."""
    return callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))


def set_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        rate = lr * group.get(RELATIVE_LR, 1)
        if isinstance(group.get("lr"), Tensor):
            group["lr"].fill_(rate)
        elif group.get("lr") is not None:
            group["lr"] = rate


def has_rate(optimizer: torch.optim.Optimizer, lr: float) -> bool:
    """Whether the rates are as `set_rate` left them. One in a tensor is not read, since that would wait."""
    return all(
        math.isclose(group["lr"], lr * group[RELATIVE_LR], rel_tol=1e-6)
        for group in optimizer.param_groups
        if RELATIVE_LR in group and not isinstance(group["lr"], Tensor)
    )


def note_rates(optimizer: torch.optim.Optimizer, lr: float) -> None:
    """Keep each group's present rate as a multiple of `lr`, for `set_rate` to follow."""
    for group in optimizer.param_groups:
        if group.get("lr") is not None:
            group[RELATIVE_LR] = float(group["lr"]) / lr if lr else 1.0


def note_new_groups(optimizer: torch.optim.Optimizer) -> None:
    """A group that a hook has added keeps its rate in proportion to the first group's."""
    first = optimizer.param_groups[0]
    for group in optimizer.param_groups:
        if RELATIVE_LR not in group and first.get("lr"):
            group[RELATIVE_LR] = first[RELATIVE_LR] * float(group["lr"]) / float(first["lr"])


def highest_rate(optimizer: torch.optim.Optimizer, lr: float) -> float:
    groups = optimizer.param_groups
    return lr * float(max((group[RELATIVE_LR] for group in groups if RELATIVE_LR in group), default=1))


def check_fusable(optimizer: torch.optim.Optimizer) -> None:
    """Call it between the first backward pass and the first update."""
    if type(optimizer) not in _FUSABLE:
        return
    for parameter in (p for group in optimizer.param_groups if group["fused"] for p in group["params"]):
        if parameter.grad is None:
            continue
        if parameter.grad.is_sparse:
            raise CannotFuseError("the model has sparse gradients")
        # A fused kernel walks a weight and its gradient as flat memory.
        sides = zip(parameter.shape, parameter.stride(), parameter.grad.stride(), strict=True)
        if any(length > 1 and own != other for length, own, other in sides):
            raise CannotFuseError("a weight and its gradient differ in memory layout")


def unfuse(optimizer: torch.optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        group.update(fused=None, lr=float(group["lr"]))
        if "capturable" in group:
            group["capturable"] = False
    stop_scaling_in_step(optimizer)


def load_optimizer_state(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """The state may come from another device, or from a trial with other speed-ups."""
    for group, own in zip(saved["param_groups"], optimizer.param_groups, strict=True):
        group.update(
            {name: value for name, value in own.items() if name in _RUNTIME_OPTIONS or name not in group}
        )
        # Under a CUDA graph the rate is a tensor on the GPU, and otherwise a number.
        if group.get("lr") is not None:
            rate = float(group["lr"])
            group["lr"] = own["lr"].fill_(rate) if isinstance(own["lr"], Tensor) else rate
    optimizer.load_state_dict(saved)
    # A fused kernel needs the state laid out as its weight is.
    for parameter, kept in optimizer.state.items():
        for name, value in kept.items():
            is_like_weight = isinstance(value, Tensor) and value.ndim > 1 and value.shape == parameter.shape
            if is_like_weight and not value.is_sparse:
                kept[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)


def _why_not_fused(name: str, factory: partial[Any], model: nn.Module) -> str | None:
    """What can be seen before a first step. `check_fusable` finds the rest."""
    if factory.func not in _FUSABLE:
        return f"{name} has no fused form"
    if factory.keywords.get("foreach") or factory.keywords.get("differentiable"):
        return f"{name} is set to another implementation"
    if factory.keywords.get("dampening"):
        return "it would dampen the first step's momentum too"
    if any(getattr(module, "sparse", None) is True for module in model.modules()):
        return "the model has sparse gradients"
    if any(p.requires_grad and not p.is_floating_point() for p in model.parameters()):
        return "the model has complex weights"
    return None


def _call(
    spec: OptimSpec, factory: partial[Any], model: nn.Module, groups: list[Any], options: dict[str, object]
) -> torch.optim.Optimizer:
    known = targets.parameters(factory.func)
    if "lr" not in known and not any(each.kind is each.VAR_KEYWORD for each in known.values()):
        del options["lr"]
    first = next(iter(known), "")
    # timm's factory takes either, but needs the model to decay by layer, or to spare biases and norms.
    prefers_model = spec.decay == "all" or factory.keywords.get("layer_decay")
    if first == "model" or (first == "model_or_params" and prefers_model):
        if spec.decay != "all":
            warn(f"decay={spec.decay} did nothing, since '{spec.optimizer.target}' makes its own groups.")
        factory = partial(factory, **options, **{first: model})
    else:
        factory = partial(factory, groups, **options)
    try:
        optimizer = factories.call(spec.optimizer, factory, model=model)
    except ValueError as error:
        if not spec.optimizer.is_torchs_own:
            raise
        raise RequestError(f"{spec.optimizer.name} refuses these settings: {error}") from error
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise factories.wrong_kind(spec.optimizer, optimizer, "a torch.optim.Optimizer")
    if "lr" not in options:
        warn(f"'{spec.optimizer.target}' takes no lr, so the rates are its own, scaled by the schedule.")
    return optimizer


def _start_momentum_at_zero(optimizer: torch.optim.SGD) -> None:
    # Fused SGD leaves its momentum uninitialised when fp16's first step overflows and is skipped.
    for group in optimizer.param_groups:
        if group["momentum"]:
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
