"""The optimizer, in the fastest form that is safe, and its learning rate."""

import torch
from torch import nn

from runner.spec import Spec
from runner.training import factories
from runner.training.devices import Device
from runner.training.speedups import Switches

_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)


def build_optimizer(
    spec: Spec, model: nn.Module, device: Device, switches: Switches
) -> torch.optim.Optimizer:
    factory = factories.resolve(spec.optimizer)
    if factory.func not in _FUSABLE:
        switches.leave_out("fused_optimizer", f"{spec.optimizer.name} has no fused form")
    options: dict[str, object] = {"lr": spec.lr}
    if switches["fused_optimizer"]:
        options["fused"] = True
    elif not factories.takes(factory, "capturable") or spec.precision == "fp16":
        switches.leave_out("cuda_graph", "the unfused optimizer reads values back from the GPU")
    if switches["cuda_graph"]:
        # A graph would freeze a plain number.
        options["lr"] = torch.tensor(spec.lr, device=device.torch)
        if factories.takes(factory, "capturable"):
            options["capturable"] = True
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, object]] = [{"params": parameters}]
    if spec.decay == "matrices":
        matrices, vectors = [p for p in parameters if p.ndim > 1], [p for p in parameters if p.ndim <= 1]
        groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    optimizer: torch.optim.Optimizer = factory(groups, **options)
    if switches["fused_optimizer"] and isinstance(optimizer, torch.optim.SGD):
        _start_momentum_at_zero(optimizer)
    return optimizer


def set_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        if isinstance(group["lr"], torch.Tensor):
            group["lr"].fill_(lr)
        else:
            group["lr"] = lr


def _start_momentum_at_zero(optimizer: torch.optim.SGD) -> None:
    # Fused SGD leaves its momentum uninitialised when fp16's first step overflows and is skipped.
    for group in optimizer.param_groups:
        if group["momentum"]:
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
