"""Counting the FLOPs of a training step, and measuring the most FLOP/s that the device reaches."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from runner.backends.torch.activations.saved import shapes_only
from runner.devices import Device
from runner.devices.torch_private import flop_formula_on_tensors, private_operator

Shape = Sequence[int]

_SMALL_BATCH = 2  # BatchNorm refuses a single sample.
_SIDES = (128, 256, 512, 1024, 2048, 4096, 8192)
_LONG_ENOUGH_SECONDS = 0.003
_ROUNDS = 5


def flops_per_sample(model: nn.Module, forward_backward: Callable[[int], int], batch_size: int) -> float:
    """The FLOPs of the forward and backward passes for one sample.

    `forward_backward(n)` runs both passes on the first n samples of a batch, and returns how many it had.
    That updates BatchNorm's statistics, so save the weights first. If the model cannot be counted on a
    whole batch either, its error is raised.
    """
    if batch_size <= _SMALL_BATCH:
        return _count(model, forward_backward, batch_size)
    # A small batch is quickest, but a model may insist on the batch size that it trained with.
    with suppress(Exception):
        return _count(model, forward_backward, _SMALL_BATCH)
    # Keeping no activations makes the whole batch fit in the memory that training needed.
    with shapes_only():
        return _count(model, forward_backward, batch_size)


def _count(model: nn.Module, forward_backward: Callable[[int], int], samples: int) -> float:
    try:
        with _countable_kernels(model), FlopCounterMode(display=False, custom_mapping=_formulas()) as counter:
            counted = forward_backward(samples)
    finally:
        model.zero_grad()
    return int(counter.get_total_flops()) / counted


@contextmanager
def _countable_kernels(model: nn.Module) -> Iterator[None]:
    backends = torch.backends
    # cuDNN's search for the fastest kernels takes seconds, which is wasted on a single pass.
    flags: list[tuple[Any, str]] = [(backends.cudnn, "benchmark")]
    if any(isinstance(module, nn.RNNBase) for module in model.modules()):
        # The counter does not know these libraries' recurrent kernels.
        flags += [(backends.mkldnn, "enabled"), (backends.cudnn, "enabled")]
    with ExitStack() as restore:
        for library, flag in flags:
            restore.callback(setattr, library, flag, getattr(library, flag))
            setattr(library, flag, False)
        yield


def _formulas() -> dict[Any, Callable[..., int]]:
    """What torch's counter lacks or gets wrong. With these, a model counts the same on every device."""
    aten = torch.ops.aten
    return {
        aten.convolution_backward: _convolution_backward,
        # MPS keeps a linear layer's backward pass as one operator, where other devices run two products.
        aten.linear_backward: _linear_backward,
        private_operator("mps_lstm"): _lstm,
        aten.lstm_mps_backward: _lstm_backward,
        private_operator("mps_attention"): _attention,
        private_operator("cpu_attention"): _attention,
        private_operator("cpu_attention_backward"): _attention_backward,
        private_operator("flash_attention_backward"): _attention_backward,
        private_operator("efficient_attention_backward"): _attention_backward,
        private_operator("cudnn_attention_backward"): _attention_backward,
    }


def _attention(query: Shape, key: Shape, value: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _attention_backward(gradient: Shape, *shapes: Any, **_: Any) -> int:
    # torch's formula adds the scores that a fused kernel computes again, which is not the model's work.
    return 2 * _attention(*shapes)


def _convolution_backward(gradient: Shape, inputs: Shape, weight: Shape, *options: Any, **_: Any) -> int:
    # Each gradient costs as much as the forward pass. torch's formula forgets the groups, and so counts
    # a depthwise convolution hundreds of times over.
    transposed, wanted = options[4], options[7]
    positions = (inputs if transposed else gradient)[2:]
    return 2 * inputs[0] * math.prod(positions) * math.prod(weight) * sum(wanted[:2])


def _linear_backward(inputs: Shape, gradient: Shape, weight: Shape, wanted: Sequence[bool], **_: Any) -> int:
    return 2 * math.prod(inputs[:-1]) * math.prod(weight) * sum(wanted[:2])


def _lstm(inputs: Shape, state: Any, parameters: Sequence[Shape], *_: Any, **__: Any) -> int:
    """Every weight matrix is applied once to each token."""
    return 2 * math.prod(inputs[:-1]) * sum(math.prod(shape) for shape in parameters if len(shape) == 2)


@flop_formula_on_tensors
def _lstm_backward(*arguments: Any, **_: Any) -> int:
    """Counts only the gradients that are needed, as autograd does for the unfused LSTM of other devices."""
    inputs, hidden, parameters = arguments[5], arguments[7][0], arguments[8]
    directions, batch = (2 if arguments[13] else 1), hidden.shape[1]
    tokens = math.prod(inputs.shape[:-1])
    matrices: list[Tensor] = [parameter for parameter in parameters if parameter.ndim == 2]
    products = 0
    # The matrices come in pairs, for the input and for the hidden state, by layer and then by direction.
    for index, (for_input, for_hidden) in enumerate(zip(matrices[::2], matrices[1::2], strict=True)):
        input_needs_gradient = inputs.requires_grad or index >= directions
        products += tokens * for_input.numel() * (for_input.requires_grad + input_needs_gradient)
        hidden_gradients = tokens if hidden.requires_grad else tokens - batch
        products += for_hidden.numel() * (tokens * for_hidden.requires_grad + hidden_gradients)
    return int(2 * products)


def matmul_ceiling(device: Device) -> float:
    """The best FLOP/s of square matrix products in the trial's precision, at growing sizes."""
    best = 0.0
    for side in _SIDES:
        size = 3 * 4 * side**2
        if not device.has_room_for(size) or size > device.memory_budget() / 4:
            break
        # The values are random because products of zeros draw less power and run faster than real ones.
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
