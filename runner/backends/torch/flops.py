"""The arithmetic in a training step, and the most that this device was seen to do."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from runner.backends.torch.step import Step
from runner.devices import Device

_COUNTED_SAMPLES = 2  # the fewest that BatchNorm takes
_SIDES = (128, 256, 512, 1024, 2048, 4096, 8192)
_LONG_ENOUGH_SECONDS = 0.003
_ROUNDS = 5


def flops_per_sample(step: Step) -> float:
    """Forward and backward. This moves BatchNorm's statistics, so call it once the weights are saved."""
    batch = tuple(step.device.receive(tensor[:_COUNTED_SAMPLES]) for tensor in next(step.loader.batches(0)))
    inputs, targets = step.loader.prepare(batch, step.layout)
    with (
        _countable_kernels(step.model),
        FlopCounterMode(display=False, custom_mapping=_formulas()) as counter,
    ):
        step.forward(inputs, targets).backward()
    step.optimizer.zero_grad()
    return int(counter.get_total_flops()) / len(targets)


def _formulas() -> dict[Any, Any]:
    """So that a model counts the same whichever kernels its device has."""
    aten = torch.ops.aten
    return {
        aten.convolution_backward: _convolution_backward,
        aten._scaled_dot_product_flash_attention_for_cpu: _attention,
        aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward,
        aten._scaled_dot_product_flash_attention_backward: _attention_backward,
        aten._scaled_dot_product_efficient_attention_backward: _attention_backward,
        aten._scaled_dot_product_cudnn_attention_backward: _attention_backward,
    }


@contextmanager
def _countable_kernels(model: torch.nn.Module) -> Iterator[None]:
    backends = torch.backends
    # cuDNN's search for the fastest kernels takes seconds, and this shape never comes again.
    flags: list[tuple[Any, str]] = [(backends.cudnn, "benchmark")]
    if any(isinstance(module, torch.nn.RNNBase) for module in model.modules()):
        # The counter does not know these libraries' recurrent kernels.
        flags += [(backends.mkldnn, "enabled"), (backends.cudnn, "enabled")]
    with ExitStack() as restore:
        for library, flag in flags:
            restore.callback(setattr, library, flag, getattr(library, flag))
            setattr(library, flag, False)
        yield


def _attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
    return int(2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1]))


def _attention_backward(gradient: Any, *tensors: Any, **_: Any) -> int:
    # torch adds the scores that a fused kernel computes again, which is not the model's work.
    return 2 * _attention(*tensors)


def _convolution_backward(gradient: Any, inputs: Any, weight: Any, *options: Any, **_: Any) -> int:
    # Each gradient costs one forward pass. torch's own formula forgets the groups, and so counts
    # a depthwise convolution hundreds of times over.
    transposed, wanted = options[4], options[7]
    positions = (inputs if transposed else gradient)[2:]
    return int(2 * inputs[0] * math.prod(positions) * math.prod(weight) * (wanted[0] + wanted[1]))


def matmul_ceiling(device: Device) -> float:
    """The best FLOP/s of square products in the trial's precision, grown until they take a while."""
    best = 0.0
    for side in _SIDES:
        size = 3 * 4 * side**2
        if not device.has_room_for(size) or size > device.memory_budget() / 4:
            break
        # Random values: products of zeros draw less power and run faster than real ones.
        left, right, product = torch.randn(3, side, side, device=device.torch).to(device.dtype)
        torch.mm(left, right, out=product)
        fastest = math.inf
        for _ in range(_ROUNDS):
            device.synchronize()
            started = time.perf_counter()
            torch.mm(left, right, out=product)
            device.synchronize()
            fastest = min(fastest, time.perf_counter() - started)
        best = max(best, 2 * side**3 / fastest)
        if fastest >= _LONG_ENOUGH_SECONDS:
            break
    return best
