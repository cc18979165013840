"""The step itself, and the ways in which MLX would go wrong without a word."""

import copy

import mlx.core as mx
import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from torch import nn

from runner.backends.mlx import device
from runner.backends.mlx.arrays import ChannelsLast, to_mlx, to_torch
from runner.backends.mlx.network import Network
from runner.backends.mlx.optimizers import RULES, options_of, update
from runner.backends.mlx.own_module import OwnModule, OwnNetwork
from runner.backends.mlx.randomness import drawing_from, recomputed
from runner.backends.mlx.step import Step
from runner.models.cifar_resnet import cifar_resnet
from runner.tasks.classification import Classification
from tests.backends.mlx import models

IMAGES = torch.randn(6, 3, 8, 8, generator=torch.Generator().manual_seed(0))
BATCH = IMAGES, torch.arange(6) % 3


def network_of(kind, dropout):
    torch.manual_seed(0)
    mx.random.seed(0)
    task = Classification(nn.CrossEntropyLoss(), ["a", "b", "c"])
    if kind == "own":
        return OwnNetwork(OwnModule(models.MlxNet(3, dropout)), task, torch.float32)
    return Network(models.residual(3, dropout), task, torch.float32)


def step_of(network, lr=0.0, compiles=False, ema=None):
    optimizer = torch.optim.SGD(network.model.parameters(), lr)
    names = dict(network.model.named_parameters())
    return Step(
        network, optimizer, RULES["torch.optim.SGD"], names, seed=0, clip=None, compiles=compiles, ema=ema
    )


DECAY, FLAG = st.sampled_from([0, 0.1]), st.booleans()
BETAS = st.tuples(st.sampled_from([0.0, 0.9]), st.sampled_from([0.5, 0.999]))
OPTIONS = {
    "SGD": st.fixed_dictionaries({"momentum": st.sampled_from([0, 0.9]), "dampening": DECAY})
    | st.just({"momentum": 0.8, "nesterov": True}),
    "Adam": st.fixed_dictionaries({"betas": BETAS, "amsgrad": FLAG, "decoupled_weight_decay": FLAG}),
    "AdamW": st.fixed_dictionaries({"betas": BETAS, "amsgrad": FLAG, "eps": st.sampled_from([1e-8, 0.1])}),
    "Adadelta": st.fixed_dictionaries({"rho": st.sampled_from([0.5, 0.9]), "eps": st.just(1e-3)}),
}


@pytest.mark.parametrize("name", OPTIONS)
@settings(max_examples=15)
@given(st.data(), DECAY, FLAG)
def test_optimizers_are_torchs(name, data, decay, maximize):
    """Without its bias correction, Adam's first step would be 3.16 times as long."""
    first, *gradients = torch.randn(21, 7, generator=torch.Generator().manual_seed(0))
    expected, rule = nn.Parameter(first.clone()), RULES[f"torch.optim.{name}"]
    options = data.draw(OPTIONS[name]) | {"weight_decay": decay, "maximize": maximize}
    optimizer = getattr(torch.optim, name)([expected], lr=0.1, **options)
    group, weight = optimizer.param_groups[0], to_mlx(first)
    moments = {moment: mx.zeros(7) for moment in rule.moments(group)}
    for number, gradient in enumerate(gradients, start=1):
        group["lr"] *= 0.9
        weight, moments = update(rule, weight, to_mlx(gradient), moments, options_of(group), mx.array(number))
        expected.grad = gradient.clone()
        optimizer.step()
    torch.testing.assert_close(to_torch(weight), expected.detach(), rtol=0, atol=3e-6)


@pytest.mark.parametrize(
    ("kind", "compiles"),
    [
        ("torch", False),
        ("own", False),
        *(pytest.param(kind, True, marks=pytest.mark.long) for kind in ("torch", "own")),
    ],
)
def test_recomputation_changes_no_gradient_and_no_statistic(kind, compiles):
    """Left alone, `mx.checkpoint` draws a new dropout mask, and moves BatchNorm's statistics twice."""
    network = network_of(kind, dropout=0.5)
    assert len(network.recompute(None)) >= 2
    step = step_of(network, compiles=compiles)
    first, (batch,) = dict(step.others), step.micro_batches([BATCH])
    gradients = step.accumulate([batch])["gradients"]
    after = dict(step.others)

    # The slope of the very loss that was computed, along a random direction.
    weights = step.learned["weights"]
    direction = {name: mx.random.normal(weight.shape) for name, weight in weights.items()}

    def loss_at(distance):
        step.learned["weights"] = {name: weights[name] + distance * direction[name] for name in weights}
        return float(step.accumulate([batch])["loss"]) / len(IMAGES)

    slope = sum(float((gradients[name] * direction[name]).sum()) for name in weights)
    assert slope == pytest.approx((loss_at(1e-3) - loss_at(-1e-3)) / 2e-3, rel=3e-3)

    plain = copy.deepcopy(network_of(kind, dropout=0.5).model)
    plain(IMAGES) if kind == "torch" else plain.mlx(to_mlx(IMAGES))
    name = "1.norm.running_mean" if kind == "torch" else "blocks.0.norm.running_mean"
    expected = (
        plain.get_buffer(name) if kind == "torch" else to_torch(plain._module.blocks[0].norm.running_mean)
    )
    assert not mx.allclose(first[name], after[name])
    torch.testing.assert_close(to_torch(after[name]), expected)


def test_a_recomputed_block_may_return_a_detached_result():
    def loss(x):
        with drawing_from(mx.random.key(0)):
            detached, square = recomputed(lambda x: (mx.stop_gradient(x), x * x), x)
        return 5 * detached + 7 * square

    assert float(mx.grad(loss)(mx.array(3.0))) == 42


@pytest.mark.slow
def test_recomputation_lowers_the_peak():
    peaks = []
    for recomputes in (False, True):
        layers = (
            nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)) for _ in range(2)))
            for _ in range(10)
        )
        task = Classification(nn.CrossEntropyLoss(), list("abcdefgh"))
        network = Network(nn.Sequential(*layers), task, torch.float32)
        if recomputes:
            network.recompute(list("0123456789"))
        step = step_of(network)
        mx.synchronize()
        before = mx.get_active_memory()
        mx.reset_peak_memory()
        step([(torch.ones(20_000, 8), torch.zeros(20_000).long())], measures_norm=False)
        step.wait()
        peaks.append(mx.get_peak_memory() - before)
    assert peaks[1] < 0.6 * peaks[0]


@pytest.mark.slow
def test_a_compiled_step_draws_a_new_mask_each_time():
    """Its kernels are few, since each takes the compiler a second."""
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(50, 2, bias=False))
    step = step_of(
        Network(model, Classification(nn.CrossEntropyLoss(), ["a", "b"]), torch.float32), compiles=True
    )
    batch = torch.ones(1, 50), torch.zeros(1).long()
    masks = [
        (step.accumulate(step.micro_batches([batch]))["gradients"]["1.weight"][0] != 0).tolist()
        for _ in range(3)
    ]
    assert len(set(map(tuple, masks))) == 3
    assert 0.35 < np.mean(masks) < 0.65


def test_waiting_leaves_nothing_lazy(monkeypatch, tmp_path):
    """`mx.synchronize` would not do: the clock would stop before the work."""

    def is_lazy():
        mx.export_to_dot(
            str(tmp_path / "graph.dot"), *step.weights.values(), *step.averages.values(), step.loss_sum
        )
        return "->" in (tmp_path / "graph.dot").read_text()

    monkeypatch.setattr(mx, "async_eval", lambda *_: None)
    step = step_of(network_of("own", dropout=0), lr=0.1, ema=0.9)
    step([BATCH], measures_norm=False)
    mx.synchronize()
    assert is_lazy()
    step.wait()
    assert not is_lazy()


@pytest.mark.slow
def test_images_stay_channels_last_from_the_input_to_the_head():
    network = Network(
        cifar_resnet(3, 3, depth=8), Classification(nn.CrossEntropyLoss(), list("abc")), torch.float32
    )
    step, program = step_of(network), network.objective(*BATCH)
    assert step.weights["0.weight"].shape == (16, 3, 3, 3)
    values = program.values(step.weights, list(map(to_mlx, BATCH)))
    images = [node for node in program.nodes if getattr(node.meta["val"], "ndim", 0) == 4]
    assert len(images) > 20
    assert all(isinstance(values[node], ChannelsLast) for node in images)


@pytest.mark.long
def test_each_of_resnet18s_steps_is_torchs_from_the_same_weights():
    """Whole runs drift apart. In a few steps, fp32's gradient is 1e-3 from float64's even in torch."""
    torch.manual_seed(0)
    pixels, labels = (torch.tensor(each[:320]) for each in load_digits(return_X_y=True))
    images = nn.functional.interpolate(pixels.view(-1, 1, 8, 8).float() / 8 - 1, 32, mode="bilinear")
    model = torchvision.models.resnet18(num_classes=10)
    task, weights = Classification(nn.CrossEntropyLoss(), list("0123456789")), dict(model.named_parameters())
    step, optimizer = step_of(Network(model, task, torch.float32)), torch.optim.AdamW(weights.values())
    errors = []
    for batch in zip(images.repeat(1, 3, 1, 1).split(16), labels.split(16), strict=True):
        step.learned["weights"] = {name: to_mlx(weight) for name, weight in weights.items()}
        sums = step.accumulate(step.micro_batches([batch]))
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(batch[0]), batch[1])).backward()
        assert float(sums["loss"]) / 16 == pytest.approx(loss.item(), abs=1e-5)
        found = torch.cat([to_torch(sums["gradients"][name]).flatten() for name in weights])
        expected = torch.cat([weight.grad.flatten() for weight in weights.values()])
        errors.append(float((found - expected).norm() / expected.norm()))
        optimizer.step()
    assert np.median(errors) < 2e-5
    assert max(errors) < 1e-2


@pytest.mark.slow
def test_without_a_compiler_the_trial_says_so(in_mlx, monkeypatch):
    def refuse(function):
        raise RuntimeError("[Compile::eval_cpu] Failed to compile function")

    monkeypatch.setattr(device.mx, "compile", refuse)
    result = in_mlx("compile=true", "steps=1", "batch=10", "dataset.size=8").result
    assert (result.status, result.applied.speedups["compile"]) == ("ok", False)
    assert any(
        warning.startswith("Trained without compile: the compiler failed") for warning in result.warnings
    )
