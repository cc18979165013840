"""One step on the device, held against the plain fp32 step on the CPU.

Two whole steps cannot be compared: a deep network blows rounding up until healthy gradients differ as much
as broken ones. So the device goes first, and the CPU follows it layer by layer. At each tensor the two are
compared, and the CPU goes on from the device's values. An error then shows only in the layer that made it.
"""

import copy
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import get_args

import numpy as np
import torch
from torch import Tensor

from runner import devices
from runner.backends.torch.build import Setup, set_up
from runner.devices import Device
from runner.records.checkup import Difference, Stage, StepCheck
from runner.spec import Spec
from runner.tools.doctor.forward_hooks import Point, Visitor, point_of_weight, tapping
from runner.tools.doctor.randomness import drawing_on_the_cpu
from runner.tools.doctor.tolerance import Gap, Rounding
from runner.tools.profiler.boundaries import LOSS

# Enough to show that gradients accumulate. Each pass is kept in main memory.
_MAX_PASSES = 2
_LEAST_LOSS_SCALE = 2.0**-16
_LOSS = Point("loss", LOSS, LOSS, "the loss")


def compare_step(spec: Spec, device: Device, check: StepCheck) -> None:
    """Fills in `check`."""
    # Compiled code and graphs have no boundaries between layers.
    eager = spec.speedups.model_copy(update={"cuda_graph": False})
    setup = set_up(spec.model_copy(update={"compile": False, "speedups": eager, "workers": 0}), device)
    if spec.compile:
        check.warnings.append("The step was checked without the compiler, whose own faults would not show.")
    lead = _lead(spec, setup, check)
    check.speedups = [name for name, on in setup.engine.flags.on.items() if on]
    if lead is None:
        return

    follower = _Follower(spec, lead, Rounding(device.dtype, device.tf32))
    gaps = follower.measure()
    differences = [
        Difference(stage=at.stage, layer=at.layer, what=at.what, error=gap.error, tolerance=gap.tolerance)
        for at, gap in gaps.items()
    ]
    trained = [found for found in differences if found.stage != "buffers"]
    check.loss, check.cpu_loss, check.tensors = lead.tensors[_LOSS].item(), follower.loss, len(trained)
    check.disagreement = next((found for found in trained if found.excess > 1), None)
    # Running statistics, as BatchNorm keeps them, take no part in training.
    if stale := next((found for found in differences if found.stage == "buffers" and found.excess > 1), None):
        check.warnings.append(f"Validation may be wrong on this device. In layer {stale}.")
    if tied := next((at.layer for at, gap in gaps.items() if gap.rests_on_ties), None):
        check.warnings.append(
            f"The gradient in layer {tied} differs, but only as it would if the device chose otherwise among "
            "equal values, as in max-pooling. To be sure, check with dataset=synthetic."
        )
    stages = ([found for found in differences if found.stage == stage] for stage in get_args(Stage))
    check.worst = [max(stage, key=lambda found: found.excess) for stage in stages if stage]
    if check.passed and check.loss is None:
        check.problem = "Its loss is not finite on the CPU either, so the fault is in the model or the data."


@dataclass(frozen=True)
class _Lead:
    """The device's step."""

    weights: dict[str, Tensor]
    loss_scale: float | None
    tensors: dict[Point, Tensor]


def _lead(spec: Spec, setup: Setup, check: StepCheck) -> _Lead | None:
    """fp16 begins with a loss scale that may overflow. The step to check is the first that does not."""
    step = setup.engine.step
    step.first_gradient_norm = step.loss_sum  # As in every later step, a fused optimizer unscales by itself.
    weights = _weights(setup)
    for name, parameter in setup.model.named_parameters():
        if parameter.ndim > 1 and not weights[name].any():
            weights[name].normal_(std=0.02)  # Or no gradient would reach the layers before it.
    tensors: dict[Point, Tensor] = {}

    def record(point: Point, tensor: Tensor) -> None:
        tensors[point] = tensor.to("cpu", copy=True)

    while True:
        scale = step.scaler.get_scale()
        tensors.clear()
        _run_step(spec, setup, weights, record)
        if step.scaler.get_scale() >= scale or scale <= _LEAST_LOSS_SCALE:
            return _Lead(weights, scale if step.scaler.is_enabled() else None, tensors)
        for name, _ in setup.model.named_parameters():
            point = point_of_weight("update", name, "change")
            if tensors[point].any():
                what = f"{point.what}, in a step that overflowed and should be skipped,"
                check.disagreement = Difference(
                    stage="update", layer=point.layer, what=what, error=None, tolerance=0
                )
                return None
        step.scaler.update(scale / 16)  # Training only halves it, but has steps to spare.


class _Follower:
    """The CPU's step."""

    def __init__(self, spec: Spec, lead: _Lead, rounding: Rounding) -> None:
        speedups = spec.speedups.model_copy(update=dict.fromkeys(spec.speedups.model_dump()))
        plain = {
            "engine": "plain",
            "speedups": speedups,
            "compile": False,
            "workers": 0,
            "activations": "keep",
        }
        self._spec = spec.model_copy(update={"device": "cpu", "precision": "fp32", **plain})
        self._setup = set_up(self._spec, devices.select(self._spec))
        self._fresh_optimizer = copy.deepcopy(self._setup.engine.step.optimizer.state_dict())
        self._lead, self._rounding = lead, rounding
        self.loss = math.nan

    def measure(self) -> dict[Point, Gap]:
        """In the order of the step."""
        gaps: dict[Point, Gap] = {}
        doubtful: dict[Point, Tensor] = {}

        def compare(point: Point, ours: Tensor, theirs: Tensor) -> None:
            changed = self._lead.weights[str(point.place)] if point.stage in ("update", "buffers") else None
            gaps[point] = self._rounding.gap(theirs, ours, changed)
            if gaps[point].is_excessive:
                doubtful[point] = ours.clone()
            if point == _LOSS:
                self.loss = ours.item()

        def widen(point: Point, shaken: Tensor, _: Tensor) -> None:
            if point in doubtful:
                gaps[point].allow_for(shaken, doubtful[point])

        def excuse_ties(point: Point, untied: Tensor, theirs: Tensor) -> None:
            if point.stage == "backward" and point in doubtful and gaps[point].is_excessive:
                gaps[point].allow_for_ties(untied, doubtful[point], theirs)

        self._follow(compare, alter=lambda tensor: tensor)
        if doubtful:
            self._follow(widen, alter=self._rounding.shake)
        if any(gap.is_excessive for gap in gaps.values()):
            self._follow(excuse_ties, alter=self._rounding.untie)
        return gaps

    def _follow(
        self, look: Callable[[Point, Tensor, Tensor], None], alter: Callable[[Tensor], Tensor]
    ) -> None:
        lead, step = self._lead, self._setup.engine.step

        def visit(point: Point, ours: Tensor) -> Tensor | None:
            # What is a copy on one side can be the same tensor again on the other, and then has no tap.
            if (theirs := lead.tensors.get(point)) is None:
                return None
            look(point, ours, theirs)
            return alter(theirs)

        step.optimizer.load_state_dict(copy.deepcopy(self._fresh_optimizer))
        step.scaler = torch.amp.GradScaler("cpu", lead.loss_scale or 1, enabled=lead.loss_scale is not None)
        trained = {name: alter(lead.weights[name]) for name, _ in step.model.named_parameters()}
        _run_step(self._spec, self._setup, lead.weights | trained, visit)


def _run_step(spec: Spec, setup: Setup, weights: dict[str, Tensor], visit: Visitor) -> None:
    """The first step of training, from these weights."""
    step = setup.engine.step
    for name, tensor in _state(setup).items():
        tensor.detach().copy_(weights[name])
    sizes = step.loader.sampler.sizes(0)[:_MAX_PASSES]
    group = list(islice(step.loader.batches(0), len(sizes)))
    step.loss_sum.zero_()
    random.seed(spec.seed)
    np.random.seed(spec.seed % 2**32)
    torch.manual_seed(spec.seed)
    with tapping(step, visit), drawing_on_the_cpu(step.model):
        setup.engine.train(sizes, group, spec.lr)
    visit(_LOSS, step.loss_sum / sum(sizes))
    buffers = dict(step.model.named_buffers())
    for name, after in _weights(setup).items():
        if after.is_floating_point():
            change = torch.where(after == weights[name], 0, after - weights[name])  # A mask may hold -inf.
            visit(point_of_weight("buffers" if name in buffers else "update", name, "change"), change)


def _state(setup: Setup) -> dict[str, Tensor]:
    return {**dict(setup.model.named_parameters()), **dict(setup.model.named_buffers())}


def _weights(setup: Setup) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in _state(setup).items()}
