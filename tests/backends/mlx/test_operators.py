"""Each operator's values and gradients, against torch's own."""

import math
from functools import cache

import mlx.core as mx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from runner.backends.mlx.arrays import to_mlx, to_torch
from runner.backends.mlx.exporting import export
from runner.backends.mlx.program import Program
from runner.backends.mlx.randomness import drawing_from
from runner.errors import UnsupportedError

IMAGES, ROWS, HEADS = (2, 4, 7, 6), (5, 6), (2, 4, 5, 8)
LABELS, WEIGHTS = torch.tensor([0, 3, -100, 5, 3]), torch.linspace(0.5, 2, 6)
SEEN = torch.tensor([[1, 0, 1, 1, 0], [0] * 5, [1] * 5, [0, 0, 0, 0, 1], [1, 1, 0, 0, 0]]).bool()


def kinks(x):
    """Whole numbers, which lie on the kinks and tie with each other."""
    return x + ((3 * x).floor() - x).detach()


def without_gradient(x):
    with torch.no_grad():
        factor = x.sin()
    return x * factor


def detached_in_other_ways(x):
    with torch.autocast("cpu", enabled=False), torch.no_grad():
        first = x.sin()
    with torch.inference_mode():
        second = x.cos()
    return x * first * second.clone() * x.data.tanh()


def with_hook(x):
    x.register_hook(torch.neg)
    return x


def straight_through(x):
    with torch.no_grad():
        x[0].clamp_(-1, 1)
    return x


def written_through_views(x):
    x = x * 1
    x[:, 1].mul_(2)
    x[1:, :, ::2] = x[:1, :, ::2].exp()
    return x.relu_()


def batch_norm(x, weight, bias):
    mean, variance = (
        x.detach().new_zeros(4) + x.detach().sum() * 0,
        x.detach().new_ones(4) + x.detach().sum() * 0,
    )
    return F.batch_norm(x, mean, variance, weight, bias, True, 0.3).sin() + (mean * variance).sum()


attend = F.scaled_dot_product_attention
# A function, and the shapes of its arguments.
CASES = {
    "arithmetic": (lambda x, y: torch.add(x, y, alpha=2) * y - x / (y * y + 1) - (1 - x), IMAGES, (4, 1, 6)),
    "five dimensions": (lambda x, y: x * y, IMAGES, (3, 1, 1, 1, 6)),
    "functions": (lambda x: x.sin() + x.cos() + x.tanh() + x.erf() + x.exp() + x.expm1() + -x, IMAGES),
    "logarithms": (
        lambda x: sum(f(x.abs() + 1) for f in (torch.log, torch.log2, torch.log10, torch.log1p)),
        ROWS,
    ),
    "powers": (lambda x: (y := x**2 + 1) ** 1.5 + y.sqrt() + y.rsqrt() + y.reciprocal() + x**3 + 2**x, ROWS),
    "rounding": (lambda x: x * (x.ceil() + x.sign()) + x % 0.7, ROWS),
    **{
        f"division, {mode}": (
            lambda x, mode=mode: (
                x
                * (
                    x.detach().mul(9).long().div(-2, rounding_mode=mode)
                    + x.detach().div(0.3, rounding_mode=mode)
                )
            ),
            ROWS,
        )
        for mode in ("floor", "trunc")
    },
    "comparisons": (lambda x: x * ((x > 0) & (x <= 1) | ~(x >= -1) ^ (x < 2) | (x == 0) & (x != 1)), IMAGES),
    "logic": (lambda x: x * x.isnan().logical_or(x.isinf().logical_not().logical_and(x > 0)), ROWS),
    "masks": (lambda x: x.masked_fill(x > 1, -2) + x.tril() + torch.full_like(x, 0.5), IMAGES),
    **{
        function.__name__: (lambda x, function=function: function(kinks(x)) + function(x), IMAGES)
        for function in (
            F.relu,
            F.relu6,
            F.leaky_relu,
            F.elu,
            F.selu,
            F.gelu,
            F.silu,
            F.mish,
            F.softplus,
            F.hardswish,
            F.hardsigmoid,
            F.logsigmoid,
            torch.sigmoid,
        )
    },
    "gelu by tanh": (lambda x: F.gelu(x, approximate="tanh"), ROWS),
    "clamp": (lambda x: x.clamp(-1, 0.5) + x.clamp_min(0), ROWS),
    "ties": (lambda x, y: kinks(x).maximum(kinks(y)) + 2 * kinks(x).minimum(kinks(y)), ROWS, ROWS),
    "no_grad": (without_gradient, ROWS),
    "detached": (detached_in_other_ways, ROWS),
    "in place": (written_through_views, IMAGES),
    "sums": (lambda x: x.sum((1, -1), keepdim=True) + x.mean() + x.cumsum(1), IMAGES),
    "means": (lambda x: x.mean((2, 3)) + x.var((2, 3)) + x.std((2, 3), correction=0), IMAGES),
    "extremes": (lambda x: x.amax(1) + x.amin(1) + x.max(1)[0] + x.min(1)[0] + x.max() - x.min(), IMAGES),
    "places": (lambda x: x.gather(1, x.argmax(1, keepdim=True))[:, 0] * x.argmin(1) * (x > 1).any(1), ROWS),
    "softmax": (lambda x: x.softmax(1) + x.log_softmax(-1) + F.normalize(x), IMAGES),
    "norms": (lambda x: sum(x.relu().norm(order, 1) for order in (1, 2, 3)) + x.norm(math.inf, 1), IMAGES),
    "products": (lambda x, y: (x @ y.T) @ torch.addmm(x, x.mm(y.T), y, beta=2, alpha=0.5), ROWS, ROWS),
    "einsum": (lambda x, y: torch.einsum("bhqd,bhkd->bqk", x, y), HEADS, HEADS),
    "linear": (lambda x, weight, bias: F.linear(x, weight, bias), IMAGES, ROWS, (5,)),
    "views": (
        lambda x: x.permute(0, 3, 1, 2).flatten(2)[:, None].expand(-1, 2, -1, -1)[:, :1].squeeze(),
        IMAGES,
    ),
    "slices": (lambda x: x[:, 1:, ::2, -3:].flip(1, 3).repeat(1, 2, 1, 1).roll(1, 2)[-1], IMAGES),
    "joins": (
        lambda x, y: torch.cat([*x.split([1, 3], 1)[::-1], y.transpose(2, 3)], 1),
        IMAGES,
        (2, 1, 6, 7),
    ),
    "indices": (lambda x: x[:, [2, 0], :, [1, 1]] + x.index_select(1, torch.tensor([3]))[:, 0, :, 0], IMAGES),
    "padding": (lambda x: F.pad(F.pad(x, (1, -2, -1, 0, 0, 3), value=2), (1, 1, 1, 1), "reflect"), IMAGES),
    "embedding": (lambda x: F.embedding(LABELS.clamp_min(0)[None] % 5, x, padding_idx=3), ROWS),
    "conv1d": (lambda x, weight: F.conv1d(x, weight, stride=2, padding=1), (2, 4, 9), (6, 4, 3)),
    "conv2d": (lambda *xs: F.conv2d(*xs, (2, 1), (1, 2), (1, 2), 2), IMAGES, (6, 2, 3, 3), (6,)),
    "depthwise": (lambda *xs: F.conv2d(*xs, padding="same", groups=4), IMAGES, (4, 1, 3, 3)),
    "conv3d": (lambda *xs: F.conv3d(*xs, padding=1), (2, 2, 3, 4, 5), (3, 2, 2, 3, 3)),
    "transposed": (lambda *xs: F.conv_transpose2d(*xs, 2, 1, 1), IMAGES, (4, 3, 3, 3), (3,)),
    "max pool": (lambda x: F.max_pool2d(x, 3, 2, 1), IMAGES),
    "max pool, ceil": (lambda x: F.max_pool2d(x, 2, padding=1, ceil_mode=True), IMAGES),
    "max pool, 1d": (lambda x: F.max_pool1d(x, 2), (2, 4, 9)),
    "average pool": (lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), IMAGES),
    "average pool, inside": (lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), IMAGES),
    "average pool, divisor": (lambda x: F.avg_pool2d(x[0], 2, divisor_override=3), IMAGES),
    "adaptive pool": (lambda x: F.adaptive_avg_pool2d(x, (1, 3)) + F.adaptive_avg_pool2d(x, (9, 3)), IMAGES),
    "nearest": (lambda x: F.interpolate(x, scale_factor=1.5), IMAGES),
    "bilinear": (lambda x: F.interpolate(x, (9, 4), mode="bilinear"), IMAGES),
    "bilinear, corners": (
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
        IMAGES,
    ),
    "batch norm": (batch_norm, IMAGES, (4,), (4,)),
    "batch norm, fixed": (lambda x: F.batch_norm(x, WEIGHTS, WEIGHTS), ROWS),
    "instance norm": (F.instance_norm, IMAGES),
    "group norm": (lambda x, *affine: F.group_norm(x, 2, *affine), IMAGES, (4,), (4,)),
    "layer norm": (lambda x, *affine: F.layer_norm(x, (7, 6), *affine), IMAGES, (7, 6), (7, 6)),
    "rms norm": (lambda x, weight: F.rms_norm(x, (6,), weight), ROWS, (6,)),
    "attention": (lambda *xs: attend(*xs, is_causal=True), HEADS, HEADS, HEADS),
    "attention, more keys": (lambda q, k: attend(q[:, :, :3], k, k, is_causal=True, scale=0.2), HEADS, HEADS),
    "attention, masked": (lambda q, k: attend(q, k, k, SEEN, enable_gqa=True), HEADS, (2, 2, 5, 8)),
    "attention, biased": (lambda q, bias: attend(q, q, q, bias.masked_fill(~SEEN, -math.inf)), HEADS, (5, 5)),
    "attention, no heads": (lambda q: attend(q, q, q, SEEN), HEADS[1:]),
    "cross-entropy": (lambda x: F.cross_entropy(x, LABELS), ROWS),
    "cross-entropy, options": (lambda x: F.cross_entropy(x, LABELS, WEIGHTS, label_smoothing=0.2), ROWS),
    "cross-entropy, shares": (
        lambda x, y: F.cross_entropy(x, y.softmax(1), WEIGHTS, label_smoothing=0.2),
        ROWS,
        ROWS,
    ),
    "cross-entropy, pixels": (lambda x, y: F.cross_entropy(x, y.argmax(1), reduction="none"), IMAGES, IMAGES),
    "likelihood": (lambda x: F.nll_loss(x.log_softmax(1), LABELS, WEIGHTS), ROWS),
    "binary": (
        lambda x, y: F.binary_cross_entropy_with_logits(kinks(x), y.sigmoid(), WEIGHTS, pos_weight=WEIGHTS),
        ROWS,
        ROWS,
    ),
    "distances": (lambda x, y: F.mse_loss(x, y) + F.l1_loss(x, y) + F.huber_loss(x, y), ROWS, ROWS),
}


def program_of(function, *arguments):
    model = nn.Module()
    return Program(export(model, function, arguments), model)


@cache
def translated():
    """All cases are in one graph, since each export takes half a second."""
    generator = torch.Generator().manual_seed(0)
    inputs = [[torch.randn(shape, generator=generator) for shape in shapes] for _, *shapes in CASES.values()]
    program = program_of(
        lambda *all: [case[0](*own) for case, own in zip(CASES.values(), all, strict=True)], *inputs
    )
    return program, dict(zip(CASES, inputs, strict=True))


@cache
def computed():
    """For each case, its output and its arguments' gradients. The cases share no argument."""
    program, inputs = translated()

    def total(arrays):
        outputs, _ = program({}, [array for own in arrays.values() for array in own])
        return sum(mx.sin(output).sum() for output in outputs), outputs

    (_, outputs), gradients = mx.value_and_grad(total)(
        {name: list(map(to_mlx, own)) for name, own in inputs.items()}
    )
    return {name: (output, gradients[name]) for name, output in zip(CASES, outputs, strict=True)}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_torchs(name):
    inputs = [x.clone().requires_grad_() for x in translated()[1][name]]
    expected = CASES[name][0](*inputs)
    expected_gradients = torch.autograd.grad(expected.sin().sum(), inputs, materialize_grads=True)
    output, gradients = computed()[name]
    torch.testing.assert_close(to_torch(output), expected.detach(), rtol=2e-5, atol=2e-5)
    torch.testing.assert_close(tuple(map(to_torch, gradients)), expected_gradients, rtol=2e-4, atol=2e-4)


def test_random_operators_draw_what_they_should():
    def draw(x):
        kept = F.dropout(x, 0.25)
        attended = attend(x[None, None] * 0, x[None, None], x[None, None], dropout_p=0.5)
        return (
            kept,
            x.mul(0.3).bernoulli(),
            torch.rand(x.shape),
            torch.randn(x.shape),
            torch.randn_like(x),
            attended,
        )

    ones = torch.ones(200, 200)
    with drawing_from(mx.random.key(0)):
        kept, coins, uniform, normal, other, attended = map(
            to_torch, program_of(draw, ones)({}, [to_mlx(ones)])[0]
        )
    assert kept.unique().tolist() == pytest.approx([0, 4 / 3])
    means = [
        float(each.mean())
        for each in (kept, coins, uniform, normal, normal * normal, normal * other, attended)
    ]
    assert means == pytest.approx([1, 0.3, 0.5, 0, 1, 0, 1], abs=0.03)
    assert attended.std() == pytest.approx(200**-0.5, rel=0.2)


def test_a_missing_operator_is_named():
    with pytest.raises(UnsupportedError, match=r"lacks the operators aten._fft_r2c.default, aten.sort"):
        program_of(lambda x: torch.fft.rfft(x.sort()[0]).abs(), torch.ones(4))


def test_so_is_an_option_that_an_operator_lacks():
    images = torch.ones(IMAGES)
    with pytest.raises(UnsupportedError, match=r"aten.max_pool2d.default .*\(dilation\)"):
        program_of(lambda x: F.max_pool2d(x, 2, dilation=2), images)({}, [to_mlx(images)])


@pytest.mark.parametrize(
    ("function", "words"), [(with_hook, "hook on a gradient"), (straight_through, "behind autograd's back")]
)
def test_what_a_graph_cannot_tell_autograd_is_refused(function, words):
    model = nn.Linear(3, 2)
    with pytest.raises(UnsupportedError, match=words):
        export(model, lambda x: function(model(x)), [torch.ones(1, 3)])
