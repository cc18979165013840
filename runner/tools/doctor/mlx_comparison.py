"""Compares one training step in MLX with torch's in fp32 on the CPU.

First each operator is given MLX's inputs in both, forwards and backwards, so that an error shows where it is
made. Then the step as it trains, compiled and recomputed, is compared with that of the torch model itself.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

import mlx.core as mx
import torch
from torch import Tensor, fx, nn

from runner.backends.mlx.arrays import ChannelsLast, as_stored, from_stored, is_float, to_mlx, to_torch
from runner.backends.mlx.backend import MlxBackend
from runner.backends.mlx.building import prepare
from runner.backends.mlx.exporting import autocast, contiguous, export, tensors_in
from runner.backends.mlx.network import Network
from runner.backends.mlx.optimizers import options_of
from runner.backends.mlx.own_module import OwnModule
from runner.backends.mlx.program import Program, Values, compute, is_random, layer_of
from runner.backends.mlx.randomness import drawing_from
from runner.backends.mlx.step import Step, Sums
from runner.backends.torch.model_state import Snapshot
from runner.devices import Device
from runner.devices.torch_private import tree_map
from runner.errors import UnsupportedError
from runner.records.checkup import StepCheck
from runner.spec import Spec
from runner.tools.doctor.comparison import LOSS_POINT, conclude
from runner.tools.doctor.forward_hooks import Point, point_of_weight
from runner.tools.doctor.tolerance import Gap, Rounding
from runner.tools.profiler.boundaries import MODEL

Batches = list[tuple[Any, Any]]

# Two are enough to show that gradients accumulate.
_MAX_MICRO_BATCHES = 2
_MIN_LOSS_SCALE = 2.0**-16
_GRADIENT = Point("backward", "(all)", "(all)", "the whole gradient")


def compare_mlx_step(spec: Spec, device: Device, check: StepCheck) -> None:
    with closing(MlxBackend(spec.model_copy(update={"workers": 0}), device)) as backend:
        if isinstance(backend.model, OwnModule):
            raise UnsupportedError("An mlx.nn.Module has no twin in torch to be compared with.")
        step, data, rounding = backend.step, backend.data, Rounding(device.dtype, device.tf32)
        count = min(len(data.train.sampler.sizes(0)), _MAX_MICRO_BATCHES)
        batches = contiguous([prepare(x, data, backend.task) for x in islice(data.train.batches(0), count)])
        _fill_empty_matrices(step)
        network = step.network
        with autocast(network.dtype):
            program = Program(export(network.model, network.traced, batches[0]), network.model)
        with drawing_from(mx.random.key(0)):
            values = program.values(step.weights, list(map(to_mlx, tensors_in(batches[0]))))
        trained = {node for node, name in program.weights.items() if name in step.learned["weights"]}
        gaps: dict[Point, Gap] = {}
        for node in program.nodes:
            gaps.update(_compare_operator(node, values, trained, rounding))
            if trained.intersection(node.all_input_nodes):
                trained.add(node)
        del values
        if any(map(is_random, program.nodes)):
            network.model.eval()
            check.warnings.append(
                "MLX draws other random numbers than torch, so the whole step was compared in eval mode."
            )
        check.speedups = [name for name, on in backend.flags.on.items() if on]
        conclude(check, gaps | _compare_whole(step, batches, rounding, check))


def _fill_empty_matrices(step: Step) -> None:
    """A matrix of zeros would pass no gradient back, and so hide the layers before it."""
    for name in step.learned["weights"]:
        parameter = step.network.model.get_parameter(name)
        if parameter.ndim > 1 and not parameter.any():
            step.learned["weights"][name] = to_mlx(nn.init.normal_(parameter, std=0.02))


def _compare_operator(
    node: fx.Node, values: Values, trained: set[fx.Node], rounding: Rounding
) -> Iterator[tuple[Point, Gap]]:
    """`trained` are the nodes that depend on a trained weight."""
    if node.target is operator.getitem or is_random(node) or "empty" in str(node.target):
        return
    given = {source: as_stored(values[source]) for source in node.all_input_nodes}
    if "max_pool" in str(node.target):  # Equal values would share a gradient in MLX, and not in torch.
        given = {source: mx.random.normal(array.shape) for source, array in given.items()}
    floats = [source for source, array in given.items() if is_float(array) and source in trained]

    def in_mlx(*arrays: mx.array) -> mx.array:
        arguments = given | dict(zip(floats, arrays, strict=True))
        return as_stored(_first(compute(node, {source: from_stored(x) for source, x in arguments.items()})))

    tensors = {source: _in_fp32(to_torch(array)) for source, array in given.items()}
    leaves = [tensors[source].requires_grad_() for source in floats]
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), tensors.__getitem__)
    target: Callable[..., Any] = node.target  # type: ignore[assignment]
    expected = _first(target(*args, **kwargs))
    found = in_mlx(*map(given.__getitem__, floats))
    layer = layer_of(node)
    yield (
        Point("forward", node.name, layer, f"the output of {node.target}"),
        rounding.gap(to_torch(found).float(), expected.detach().float()),
    )
    if not expected.requires_grad:
        return
    cotangent = mx.random.normal(found.shape).astype(found.dtype)
    _, gradients = mx.vjp(in_mlx, list(map(given.__getitem__, floats)), [cotangent])
    wanted = torch.autograd.grad(expected, leaves, to_torch(cotangent).to(expected.dtype), allow_unused=True)
    for source, gradient, own in zip(floats, gradients, wanted, strict=True):
        if own is not None:
            point = Point("backward", (node.name, source.name), layer, f"a gradient of {node.target}")
            yield point, rounding.gap(to_torch(gradient).float(), own)


def _compare_whole(step: Step, batches: Batches, rounding: Rounding, check: StepCheck) -> dict[Point, Gap]:
    sums, before = _accumulate(step, batches), Snapshot(step.network.model)
    scale, samples = float(step.learned["loss_scale"]), sum(map(_samples, batches))
    gradients = {name: to_torch(gradient) / scale for name, gradient in sums["gradients"].items()}
    model = step.network.model.float()
    buffers = {name: to_torch(step.others[name]) for name, _ in model.named_buffers()}
    found = _by_point(to_torch(sums["loss"]) / samples, gradients.values(), buffers)

    # A deep network amplifies rounding. How much shows when torch's own values are off by as little.
    trained = {name: model.get_parameter(name) for name in gradients}
    first = {name: parameter.detach().clone() for name, parameter in trained.items()}
    _set(trained, {name: rounding.perturb(weight) for name, weight in first.items()})
    perturbed = _in_torch(step.network, tree_map(lambda x: _perturbed(x, rounding), batches), trained)
    before.restore()
    _set(trained, first)
    expected = _in_torch(step.network, batches, trained)

    gaps = {point: rounding.gap(found[point], expected[point]) for point in found}
    for point, gap in gaps.items():
        gap.allow_for_rounding(perturbed[point], expected[point])
    check.loss, check.cpu_loss = float(found[LOSS_POINT]), float(expected[LOSS_POINT])
    if gaps[_GRADIENT].tolerance >= 1:
        check.warnings.append(
            "Rounding moves the whole gradient so far that only its operators are vouched for."
        )

    # Both optimizers get MLX's gradients.
    options = list(map(options_of, step.optimizer.param_groups))
    learned, _ = step.compiled(step.updated)(step.learned, sums["gradients"], options)
    for name, parameter in trained.items():
        parameter.grad = gradients[name].contiguous()
    if step.clip is not None:
        nn.utils.clip_grad_norm_(trained.values(), step.clip)
    step.optimizer.step()
    exact = Rounding(torch.float32, tf32=False)
    for name, parameter in trained.items():
        changes = to_torch(learned["weights"][name]) - first[name], parameter.detach() - first[name]
        gaps[point_of_weight("update", name, "change")] = exact.gap(*changes, first[name])
    return gaps


def _accumulate(step: Step, batches: Batches) -> Sums:
    """At a loss scale that does not overflow, which fp16's first one may."""
    micro_batches, buffers = step.micro_batches(batches), dict(step.others)
    while True:
        step.others = dict(buffers)
        sums, scale = step.accumulate(micro_batches), step.learned["loss_scale"]
        is_finite = all(mx.isfinite(gradient).all() for gradient in sums["gradients"].values())
        if is_finite or not step.scales_loss or scale <= _MIN_LOSS_SCALE:
            return sums
        step.learned["loss_scale"] = scale / 16


def _in_torch(network: Network, batches: Batches, trained: dict[str, nn.Parameter]) -> dict[Point, Tensor]:
    """As one large batch would have it."""
    task, sizes = network.task, list(map(_samples, batches))
    weights = [float(task.loss_denominator(targets)) for _, targets in batches] if task.is_weighted else sizes
    losses = [network.loss_in_torch(*batch) * weight for batch, weight in zip(batches, weights, strict=True)]
    loss = torch.stack(losses).sum() / sum(weights)
    total = loss * sum(sizes) if task.sums_gradients else loss
    gradients = torch.autograd.grad(total, list(trained.values()), materialize_grads=True)
    return _by_point(loss.detach(), gradients, dict(network.model.named_buffers()))


def _by_point(loss: Tensor, gradients: Iterable[Tensor], buffers: dict[str, Tensor]) -> dict[Point, Tensor]:
    """Tensors are joined, since one alone may be nothing but rounding, as is a mean after BatchNorm."""
    parts = {LOSS_POINT: [loss], _GRADIENT: list(gradients)}
    for name, buffer in buffers.items():
        if buffer.is_floating_point():
            layer = name.rpartition(".")[0] or MODEL
            parts.setdefault(Point("buffers", layer, layer, "the state in its buffers"), []).append(buffer)
    return {point: torch.cat([x.flatten().float() for x in tensors]) for point, tensors in parts.items()}


def _samples(batch: tuple[Any, Any]) -> int:
    return len(tensors_in(batch)[0])


@torch.no_grad()
def _set(parameters: dict[str, nn.Parameter], values: dict[str, Tensor]) -> None:
    for name, parameter in parameters.items():
        parameter.copy_(values[name])


def _perturbed(leaf: Any, rounding: Rounding) -> Any:
    return rounding.perturb(leaf) if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf


def _in_fp32(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)


def _first(result: Any) -> Any:
    return result[0] if isinstance(result, list | tuple) and not isinstance(result, ChannelsLast) else result
