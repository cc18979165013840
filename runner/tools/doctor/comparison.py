"""Compares one training step on the device with the plain fp32 step on the CPU.

Two whole steps cannot be compared: a deep network amplifies rounding until healthy gradients differ as much
as broken ones. So the device's step is recorded, and the CPU replays it layer by layer. Each tensor is
compared, and the CPU continues from the device's values. An error then shows only in the layer that made it.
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
from torch import Tensor, nn

from runner import devices
from runner.backends.torch.backend import TorchBackend
from runner.backends.torch.model_state import Snapshot
from runner.devices import Device
from runner.errors import UnsupportedError
from runner.records.checkup import Difference, Stage, StepCheck
from runner.spec import Spec
from runner.tools.doctor.forward_hooks import Point, Visitor, point_of_weight, visiting_tensors
from runner.tools.doctor.randomness import drawing_on_the_cpu
from runner.tools.doctor.tolerance import Gap, Rounding
from runner.tools.profiler.boundaries import LOSS

# Two are enough to show that gradients accumulate, and each one's tensors are kept in main memory.
_MAX_MICRO_BATCHES = 2
_MIN_LOSS_SCALE = 2.0**-16
LOSS_POINT = Point("loss", LOSS, LOSS, "the loss")


def compare_step(spec: Spec, device: Device, check: StepCheck) -> None:
    """Run the step on the device and on the CPU, and write the findings into `check`."""
    # Compiled code and CUDA graphs hide the tensors between layers, so both are turned off.
    # The reference must also get the same micro-batches.
    eager = spec.speedups.model_copy(update={"cuda_graph": False, "split_by_length": False})
    backend = TorchBackend(
        spec.model_copy(update={"compile": False, "speedups": eager, "workers": 0}), device
    )
    if spec.compile:
        check.warnings.append("The step was checked without the compiler, whose own faults would not show.")
    recording = _record_step(spec, backend, check)
    check.speedups = [name for name, on in backend.engine.flags.on.items() if on]
    if recording is None:
        return

    reference = _Reference(spec, recording, Rounding(device.dtype, device.tf32))
    gaps = reference.measure()
    check.loss, check.cpu_loss = recording.tensors[LOSS_POINT].item(), reference.loss
    conclude(check, gaps)


def conclude(check: StepCheck, gaps: dict[Point, Gap]) -> None:
    """`gaps` are in the order in which the step computes their tensors."""
    differences = [
        Difference(stage=at.stage, layer=at.layer, what=at.what, error=gap.error, tolerance=gap.tolerance)
        for at, gap in gaps.items()
    ]
    trained = [found for found in differences if found.stage != "buffers"]
    check.tensors = len(trained)
    check.disagreement = next((found for found in trained if found.excess > 1), None)
    # Buffers such as BatchNorm's running statistics affect only evaluation, so a wrong one is a warning.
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
class _Recording:
    """The weights that the device's step started from, and every tensor that it produced."""

    weights: dict[str, Tensor]
    loss_scale: float | None
    tensors: dict[Point, Tensor]


def _record_step(spec: Spec, backend: TorchBackend, check: StepCheck) -> _Recording | None:
    """Record the first step that does not overflow, since fp16's initial loss scale may be too large.

    Returns None, with the reason in `check`, if a step that overflowed changed the weights.
    """
    step = backend.step
    # Only the first step measures this norm. Setting it lets a fused optimizer unscale, as in later steps.
    step.first_gradient_norm = step.loss_sum
    weights = _weights(backend)
    for name, parameter in backend.model.named_parameters():
        if parameter.ndim > 1 and not weights[name].any():
            # A matrix of zeros would pass no gradient back, and so hide the layers before it.
            weights[name].normal_(std=0.02)
    tensors: dict[Point, Tensor] = {}

    def record(point: Point, tensor: Tensor) -> None:
        tensors[point] = tensor.to("cpu", copy=True)

    while True:
        scale = step.scaler.get_scale()
        tensors.clear()
        _run_step(spec, backend, weights, record)
        if step.scaler.get_scale() >= scale or scale <= _MIN_LOSS_SCALE:
            return _Recording(weights, scale if step.scaler.is_enabled() else None, tensors)
        for name, _ in backend.model.named_parameters():
            point = point_of_weight("update", name, "change")
            if tensors[point].any():
                what = f"{point.what}, in a step that overflowed and should be skipped,"
                check.disagreement = Difference(
                    stage="update", layer=point.layer, what=what, error=None, tolerance=0
                )
                return None
        step.scaler.update(scale / 16)  # Halving it, as training does, would take more tries.


class _Reference:
    """Replays a recorded step on the CPU, in plain fp32."""

    def __init__(self, spec: Spec, recording: _Recording, rounding: Rounding) -> None:
        speedups = spec.speedups.model_copy(update=dict.fromkeys(spec.speedups.model_dump()))
        plain = {
            "engine": "plain",
            "speedups": speedups,
            "compile": False,
            "workers": 0,
            "activations": "keep",
        }
        self._spec = spec.model_copy(update={"device": "cpu", "precision": "fp32", **plain})
        self._backend = TorchBackend(self._spec, devices.select(self._spec))
        self._fresh_optimizer = copy.deepcopy(self._backend.step.optimizer.state_dict())
        self._recording, self._rounding = recording, rounding
        self.loss = math.nan

    def measure(self) -> dict[Point, Gap]:
        """Each tensor's distance from the CPU's, in the order in which the step computes them."""
        gaps: dict[Point, Gap] = {}
        out_of_tolerance: dict[Point, Tensor] = {}

        def compare(point: Point, on_cpu: Tensor, on_device: Tensor) -> None:
            changed = (
                self._recording.weights[str(point.place)] if point.stage in ("update", "buffers") else None
            )
            gaps[point] = self._rounding.gap(on_device, on_cpu, changed)
            if gaps[point].is_excessive:
                out_of_tolerance[point] = on_cpu.clone()
            if point == LOSS_POINT:
                self.loss = on_cpu.item()

        def allow_for_rounding(point: Point, perturbed: Tensor, _: Tensor) -> None:
            if point in out_of_tolerance:
                gaps[point].allow_for_rounding(perturbed, out_of_tolerance[point])

        def allow_for_ties(point: Point, untied: Tensor, on_device: Tensor) -> None:
            if point.stage == "backward" and point in out_of_tolerance and gaps[point].is_excessive:
                gaps[point].allow_for_ties(untied, out_of_tolerance[point], on_device)

        self._replay(compare, perturb=lambda tensor: tensor)
        if out_of_tolerance:
            self._replay(allow_for_rounding, perturb=self._rounding.perturb)
        if any(gap.is_excessive for gap in gaps.values()):
            self._replay(allow_for_ties, perturb=self._rounding.break_ties)
        return gaps

    def _replay(
        self, inspect: Callable[[Point, Tensor, Tensor], None], perturb: Callable[[Tensor], Tensor]
    ) -> None:
        recording, step = self._recording, self._backend.step

        def visit(point: Point, on_cpu: Tensor) -> Tensor | None:
            # A layer may return a copy on the CPU but its own input on the device, which is recorded once.
            if (on_device := recording.tensors.get(point)) is None:
                return None
            if on_device.shape != on_cpu.shape:
                raise UnsupportedError(
                    f"In layer {point.layer}, {point.what} has the shape {tuple(on_device.shape)} on the "
                    f"device and {tuple(on_cpu.shape)} on the CPU, so they cannot be compared. That is no "
                    "fault if the model keeps values by their size, as a detector keeps boxes."
                )
            inspect(point, on_cpu, on_device)
            return perturb(on_device)

        step.optimizer.load_state_dict(copy.deepcopy(self._fresh_optimizer))
        step.scaler = torch.amp.GradScaler(
            "cpu", recording.loss_scale or 1, enabled=recording.loss_scale is not None
        )
        trained = {name: perturb(recording.weights[name]) for name, _ in step.model.named_parameters()}
        _run_step(self._spec, self._backend, recording.weights | trained, visit)


def _run_step(spec: Spec, backend: TorchBackend, weights: dict[str, Tensor], visit: Visitor) -> None:
    """Run the first step of training from these weights, and show `visit` every tensor."""
    step = backend.step
    for name, tensor in _state(backend).items():
        tensor.detach().copy_(weights[name])
    sizes = step.loader.sampler.sizes(0)[:_MAX_MICRO_BATCHES]
    micro_batches = list(islice(step.loader.batches(0), len(sizes)))
    step.loss_sum.zero_()
    before = Snapshot(nn.ModuleList([step.model, step.task]))
    random.seed(spec.seed)
    np.random.seed(spec.seed % 2**32)
    torch.manual_seed(spec.seed)
    with visiting_tensors(step, visit), drawing_on_the_cpu(step.model):
        backend.engine.train(sizes, micro_batches, spec.lr)
    visit(LOSS_POINT, step.loss_sum / sum(sizes))
    buffers = dict(step.model.named_buffers())
    for name, after in _weights(backend).items():
        if after.is_floating_point():
            change = torch.where(after == weights[name], 0, after - weights[name])  # A mask may hold -inf.
            visit(point_of_weight("buffers" if name in buffers else "update", name, "change"), change)
    before.restore()  # The next run must not inherit a recurrent state or a counter.


def _state(backend: TorchBackend) -> dict[str, Tensor]:
    """Without sparse buffers, which are constants such as a graph's edges."""
    dense = {name: buffer for name, buffer in backend.model.named_buffers() if buffer.layout == torch.strided}
    return dict(backend.model.named_parameters()) | dense


def _weights(backend: TorchBackend) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in _state(backend).items()}
