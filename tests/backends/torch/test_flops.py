"""FLOPs against counts by hand, and MPS's own operators against the same layers on the CPU."""

import itertools
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

from runner.backends.torch.flops import flops_per_sample
from runner.devices.torch_private import TorchDispatchMode, private_operator

aten = torch.ops.aten


def count(model, inputs, forward=None):
    def forward_backward(samples):
        (forward or model)(inputs[:samples]).float().sum().backward()
        return len(inputs[:samples])

    return flops_per_sample(model, forward_backward, len(inputs))


def test_a_depthwise_convolution_is_not_counted_as_a_dense_one():
    model = nn.Sequential(nn.Conv2d(3, 12, 1), nn.Conv2d(12, 12, 8, groups=12))
    assert count(model, torch.ones(4, 3, 8, 8)) == 2 * (2 * 3 * 12 * 8 * 8 + 3 * 12 * 8 * 8)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_counting_starts_no_search_for_kernels(monkeypatch):
    model, searching = nn.Linear(2, 2), []
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    model.register_forward_hook(lambda *_: searching.append(torch.backends.cudnn.benchmark))
    count(model, torch.ones(4, 2))
    assert (searching, torch.backends.cudnn.benchmark) == ([False], True)


class Sequences(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.inward = nn.Linear(96, 16)
        self.lstm = nn.LSTM(16, 16, batch_first=True) if kind == "lstm" else None

    def forward(self, inputs):
        tokens = self.inward(inputs)
        if self.lstm:
            return self.lstm(tokens)[0][:, -1]
        return functional.scaled_dot_product_attention(*[tokens[:, None]] * 3)[:, 0, -1]


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(
    ("kind", "products"),
    # The LSTM's first state needs no gradient.
    [("attention", 3 * 2 * 32 * 32 * 16), ("lstm", (3 * 2 * 32 - 1) * 4 * 16 * 16)],
)
def test_fused_kernels_count_as_by_hand(device, bf16, kind, products):
    if (device, kind, bf16) == ("mps", "lstm", True) and torch.__version__ < "2.16":
        pytest.skip("this torch's LSTM overlooks autocast on MPS")
    model = Sequences(kind).to(device)
    forward = torch.autocast(device, torch.bfloat16, enabled=bf16)(model.forward)
    assert count(model, torch.ones(4, 32, 96, device=device), forward) == 2 * (2 * 32 * 96 * 16 + products)
    assert torch.backends.mkldnn.enabled


class MpsStandIn(TorchDispatchMode):
    """Answers the operators that only MPS has with zeros of the right shapes."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        operator = func.overloadpacket
        if operator is aten.linear_backward:
            inputs, _, weight, _ = args
            return torch.zeros_like(inputs), torch.zeros_like(weight), torch.zeros(len(weight))
        if operator is private_operator("mps_attention"):
            query, key, value = args[:3]
            return tuple(torch.zeros(*query.shape[:-1], size) for size in (value.shape[-1], key.shape[-2]))
        if operator is private_operator("mps_lstm"):
            inputs, state, bidirectional = args[0], args[1], args[7]
            outputs = torch.zeros(*inputs.shape[:2], state[0].shape[-1] * (1 + bidirectional))
            return outputs, *map(torch.zeros_like, state), *(torch.zeros(1) for _ in range(3))
        if operator is aten.lstm_mps_backward:
            state, parameters = (list(map(torch.zeros_like, tensors)) for tensors in args[7:9])
            return torch.zeros_like(args[5]), state, parameters
        return func(*args, **(kwargs or {}))


class MpsLinear(torch.autograd.Function):
    """`linear` as derivatives.yaml defines it for MPS."""

    @staticmethod
    def forward(context, inputs, weight, bias):
        context.save_for_backward(inputs, weight)
        with torch.inference_mode():  # The counter then gets aten::linear whole, as it does on MPS.
            outputs = aten.linear(inputs, weight, bias)
        return outputs.clone()

    @staticmethod
    def backward(context, gradient):
        inputs, weight = context.saved_tensors
        return aten.linear_backward(inputs, gradient, weight, context.needs_input_grad)


@pytest.mark.parametrize("shape", [(4, 5), (4, 7, 5)])
@pytest.mark.parametrize("trained", ["weight", "inputs", "bias", "weight inputs bias"])
def test_a_linear_layer_counts_on_mps_as_on_the_cpu(shape, trained):
    layer, inputs = nn.Linear(5, 3), torch.ones(shape, requires_grad="inputs" in trained)
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(name in trained)
    with MpsStandIn():
        on_mps = count(layer, inputs, lambda part: MpsLinear.apply(part, layer.weight, layer.bias))
    assert on_mps == count(layer, inputs) > 0


def test_attention_in_frozen_layers_counts_on_mps_as_on_the_cpu():
    """MPS fuses attention only where no gradient is needed."""
    head, queries = nn.Linear(6, 1), torch.ones(2, 3, 5, 4)
    keys, values = torch.ones(2, 3, 7, 4), torch.ones(2, 3, 7, 6)
    with MpsStandIn():
        on_mps = count(head, queries, lambda q: head(private_operator("mps_attention")(q, keys, values)[0]))
    on_cpu = count(head, queries, lambda q: head(functional.scaled_dot_product_attention(q, keys, values)))
    assert on_mps == on_cpu == 2 * 3 * 5 * (7 * (4 + 6) + 2 * 6)


@pytest.mark.parametrize("trained", ["weights", "inputs", "weights inputs state"])
def test_an_lstm_counts_on_mps_as_on_the_cpu(trained):
    for layers, both_ways, bias, batch_first in itertools.product((1, 2), *[(False, True)] * 3):
        lstm = nn.LSTM(5, 3, layers, bias, batch_first, bidirectional=both_ways)
        lstm.requires_grad_("weights" in trained)
        inputs = torch.ones(2, 4, 5, requires_grad="inputs" in trained)
        state = [torch.zeros(layers * (1 + both_ways), 2, 3, requires_grad="state" in trained)] * 2

        def on_cpu(part, lstm=lstm, state=state):
            return lstm(part if lstm.batch_first else part.transpose(0, 1), state)[0]

        def on_mps(part, lstm=lstm, state=state):
            # torch's own derivative of this operator calls lstm_mps_backward.
            options = lstm.bias, lstm.num_layers, 0.0, True, lstm.bidirectional, lstm.batch_first
            part = part if lstm.batch_first else part.transpose(0, 1)
            return private_operator("mps_lstm")(part, state, list(lstm.parameters()), *options)[0]

        with MpsStandIn():
            found = count(lstm, inputs, on_mps)
        assert found == count(lstm, inputs, on_cpu) > 0, lstm


class FixedBatch(nn.Module):
    """Takes batches of 8 only, and notes how many of its hidden activations a forward pass leaves alive."""

    def __init__(self, error=AssertionError, inputs=6):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(inputs, 10), nn.Linear(10, 10), nn.Linear(10, 10)])
        self.error, self.kept = error, None

    def forward(self, inputs):
        if self.training and len(inputs) != 8:
            raise self.error("The batch must hold 8 samples.")
        values, storages = inputs.flatten(1), []
        for layer in self.layers:
            values = layer(values).tanh()
            storages.append(weakref.ref(values.untyped_storage()))
        self.kept = sum(storage() is not None for storage in storages[:-1])
        return values


@pytest.mark.parametrize("error", [AssertionError, ValueError, RuntimeError])
def test_a_model_that_insists_on_its_batch_size_is_counted_without_keeping_activations(error):
    model, inputs = FixedBatch(error), torch.ones(8, 6)
    model(inputs)
    assert model.kept == 2
    assert count(model, inputs) == 2 * (2 * 6 * 10 + 3 * 2 * 10 * 10)
    assert model.kept == 0


def test_a_model_that_cannot_be_counted_raises_its_own_error():
    with pytest.raises(AssertionError, match="must hold 8"):
        count(FixedBatch(), torch.ones(5, 6))


def fixed_batch_model():
    return FixedBatch(inputs=3 * 32 * 32)


@pytest.mark.parametrize("activations", ["keep", "recompute"])
def test_a_trial_of_such_a_model_gets_its_flops(train, activations):
    model = ("model=lenet", f"model._target_={__name__}.fixed_batch_model")
    trained = train(*model, "batch=8", f"activations={activations}")
    assert trained.result.status == "ok", trained.result.reason
    assert trained.metrics.flops_per_sample == 2 * (2 * 3072 * 10 + 3 * 2 * 10 * 10)
