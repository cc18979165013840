import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from runner.backends.torch.step import Step
from runner.tools.doctor.mps_operators import lacks, missing_on_mps
from runner.tools.doctor.probes import check_step
from runner.tools.doctor.randomness import drawing_on_the_cpu
from runner.tools.doctor.tolerance import ROUNDING, Rounding
from tests.support import faulty, small, spec_of

PRECISIONS = ["fp32", "bf16", "fp16"]
FEW = ("batch=8", "dataset=synthetic", "dataset.limit=32", "dataset.val_limit=8")


def on_gpus(*values):
    """Cases for each kind of GPU. fp32 on the CPU is the reference, so no fault can be planted there."""
    return [pytest.param(name, *values, marks=getattr(pytest.mark, name)) for name in ("mps", "cuda")]


def check(*overrides):
    return check_step(spec_of(*small(*FEW, *overrides)))


def assert_passes(found):
    figures = "\n".join(map(str, found.worst))
    print(figures)
    assert found.passed, f"{found.verdict}\n{figures}"
    assert {"forward", "loss", "backward", "update"} <= {worst.stage for worst in found.worst}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_model_full_of_false_alarms_passes(device, precision):
    settings = ("accumulation=2", "clip=0.1", "augment=crop_flip", "speedups.channels_last=true")
    found = check(*faulty.model("awkward"), f"device={device}", f"precision={precision}", *settings)
    assert_passes(found)
    assert "channels_last" in found.speedups
    is_refused = (device, precision) == ("mps", "fp16") and torch.__version__ < "2.14"
    assert ("fused_optimizer" in found.speedups) != is_refused


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "precision"),
    [
        *itertools.product(["mlp", "simplecnn", "narrow_resnet"], PRECISIONS),
        *[("resnet18", "fp32"), ("efficientnet_b0", "bf16")],
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in itertools.product(["resnet18", "mobilenet_v2", "efficientnet_b0"], PRECISIONS)
            if case not in [("resnet18", "fp32"), ("efficientnet_b0", "bf16")]
        ),
    ],
)
def test_healthy_models_pass(device, precision, model):
    chosen = faulty.model(model) if model == "narrow_resnet" else [f"model={model}"]
    dropout = ["model.dropout=0.3"] if model in ("mlp", "simplecnn") else []
    batch = 64 if device == "cuda" else 4 if precision == "fp16" else 8  # A CPU's fp16 is very slow.
    settings = (*chosen, *dropout, f"batch={batch}", "dataset=digits", "dataset.limit=64")
    assert_passes(check(*settings, f"device={device}", f"precision={precision}"))


@pytest.mark.cuda
def test_tf32_passes():
    assert_passes(check("model=resnet18", "device=cuda", "tf32=true", "optimizer=sgd"))


def test_the_loss_is_that_of_the_trials_first_step(train):
    trained = train(*FEW, "steps=1")
    assert check().cpu_loss == pytest.approx(trained.series("train", "loss")[0], rel=1e-5)


@pytest.mark.parametrize(
    ("fault", "precision", "stage", "what"),
    [
        ("input_gradient", "bf16", "backward", "the gradient that it passes back"),
        ("weight_gradient", "fp16", "backward", "the gradient of its weight"),
        ("bias_gradient", "fp16", "backward", "the gradient of its bias"),
        ("output", "bf16", "forward", "its output"),
    ],
)
def test_a_planted_fault_is_named(device, fault, precision, stage, what):
    found = check(*faulty.model("stack", fault=fault), f"device={device}", f"precision={precision}")
    wrong = found.disagreement
    assert wrong, (found.verdict, found.worst)
    assert (wrong.layer, wrong.stage, wrong.what) == ("block1.conv", stage, what), wrong
    assert wrong.error == pytest.approx(0.5, abs=0.05), wrong


@pytest.mark.parametrize(("device", "precision"), [("cpu", "bf16"), *on_gpus("fp32"), *on_gpus("bf16")])
@pytest.mark.parametrize("factor", [1, 0, -1, 1.2])
def test_ties_in_max_pooling_hide_no_fault(device, precision, factor):
    settings = ("dataset=digits", "dataset.size=16", f"device={device}", f"precision={precision}")
    found = check(*faulty.model("pooled", factor=factor), *settings)
    assert (found.passed, "in layer second" in found.verdict) == (factor == 1, factor != 1), found.worst


def test_another_choice_among_ties_passes_with_a_warning(device):
    settings = ("dataset=digits", "dataset.size=16", f"device={device}", "precision=bf16")
    found = check(*faulty.model("other_ties"), *settings)
    assert_passes(found)
    assert "layer 2 differs" in found.warnings[0]


@given(st.sampled_from(list(ROUNDING)), st.integers(0, 1000))
def test_a_perturbation_moves_values_but_keeps_their_ties_and_order(dtype, seed):
    values = torch.randn(500, generator=torch.Generator().manual_seed(seed)).relu().sub(0.5).sort().values
    perturbed = Rounding(dtype, False).perturb(values)
    assert (perturbed.diff() >= 0).all()
    assert not perturbed.diff()[values.diff() == 0].any()
    assert 0.9 < (perturbed / values - 1).abs().max() / ROUNDING[dtype] < 1.01


@pytest.mark.parametrize("device", on_gpus())
def test_a_gradient_one_percent_off_shows_in_fp32(device):
    found = check(*faulty.model("stack", fault="input_gradient", factor=1.01, at=2), f"device={device}")
    assert "layer block2.conv:" in found.verdict, found.worst


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_gradient_that_is_not_a_number_is_named(precision):
    found = check(*faulty.model("stack", fault="input_gradient", factor="nan"), f"precision={precision}")
    assert "block1.conv: the gradient that it passes back is not finite" in found.verdict


def test_a_head_of_zeros_hides_nothing():
    assert "layer block1.conv:" in check(*faulty.model("zero_head"), "precision=bf16").verdict


@pytest.mark.slow
def test_a_fault_deep_in_a_batchnorm_network_shows_in_bf16(device):
    found = check(*faulty.model("deep"), "dataset.size=32", f"device={device}", "precision=bf16")
    assert "layer features.9.conv.2:" in found.verdict, found.worst


def test_a_wrong_fused_update_is_named(device, monkeypatch):
    update = Step._update

    def overshoot(step):
        update(step)
        if step.optimizer.defaults["fused"]:
            step.model.block0.norm.bias.data *= 2

    monkeypatch.setattr(Step, "_update", overshoot)
    found = check(*faulty.model("stack"), f"device={device}")
    assert "block0.norm: the change of its bias is off by 1," in found.verdict, found.worst


def test_wrong_running_statistics_are_a_warning(monkeypatch):
    update = Step._update

    def forget(step):
        update(step)
        if step.optimizer.defaults["fused"]:
            step.model.block2.norm.running_mean.zero_()

    assert check(*faulty.model("stack")).warnings == []
    monkeypatch.setattr(Step, "_update", forget)
    (warning,) = check(*faulty.model("stack")).warnings
    assert "block2.norm: the change of its running_mean" in warning


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_overflowed_steps_are_passed_over(device, optimizer, monkeypatch):
    scales, update = [], Step._update
    monkeypatch.setattr(Step, "_update", lambda step: scales.append(step.scaler.get_scale()) or update(step))
    assert_passes(
        check(*faulty.model("steep"), f"device={device}", "precision=fp16", f"optimizer={optimizer}")
    )
    assert scales[-1] < scales[0], scales


def test_an_overflowed_step_that_is_applied_is_caught(monkeypatch):
    def step_anyway(scaler, optimizer):
        scaler.unscale_(optimizer)
        optimizer.step()

    monkeypatch.setattr(torch.amp.GradScaler, "step", step_anyway)
    assert "should be skipped" in check(*faulty.model("steep"), "precision=fp16").verdict


@pytest.mark.filterwarnings("ignore:Trained without")
def test_a_layout_that_the_trial_would_give_up_is_given_up(device):
    found = check(*faulty.model("viewing"), f"device={device}", "speedups.channels_last=true")
    assert_passes(found)
    assert "channels_last" not in found.speedups


def test_a_step_that_cannot_run_is_a_problem_and_no_verdict():
    found = check(*faulty.model("missing"))
    assert (found.passed, found.disagreement) == (False, None)
    assert "Cannot load 'tests.support.faulty.missing'" in found.verdict


def test_random_layers_draw_as_on_the_cpu(device):
    def draws(inputs, dropout):
        torch.manual_seed(3)
        return [dropout(inputs), functional.dropout2d(inputs), torch.rand_like(inputs)]

    ones = torch.ones(4, 3, 5, 5)
    expected = draws(ones, lambda inputs: functional.dropout(inputs, 0.25))
    with drawing_on_the_cpu(nn.Identity()):
        inputs = ones.to(device, torch.float16, memory_format=torch.channels_last)
        found = draws(inputs, lambda inputs: torch.native_dropout(inputs, 0.25, True)[0])
    torch.testing.assert_close([tensor.cpu().float() for tensor in found], expected, atol=1e-3, rtol=0)


@given(st.sampled_from(list(ROUNDING)), st.integers(0, 1000), st.integers(-3, 3))
def test_rounding_is_allowed_and_a_tenth_is_not(dtype, seed, exponent):
    exact = torch.randn(50, generator=torch.Generator().manual_seed(seed)) * 10.0**exponent
    rounded, wrong = (Rounding(dtype, False).gap(values.to(dtype), exact) for values in (exact, 1.1 * exact))
    assert rounded.error < rounded.tolerance < wrong.error


def test_infinities_count_unless_both_sides_have_them():
    masked, gap = torch.tensor([1.0, -math.inf]), Rounding(torch.float32, False).gap
    assert gap(masked, masked).error == 0
    assert gap(masked, torch.ones(2)).error == math.inf


def test_operators_that_mps_lacks_are_found_on_the_cpu():
    assert missing_on_mps(spec_of(*small(*FEW, *faulty.model("pooling_3d")))) == [
        "aten::fractional_max_pool3d",
        "aten::fractional_max_pool3d_backward",
    ]
    assert missing_on_mps(spec_of(*small(*FEW, *faulty.model("awkward")))) == []


def test_the_operator_table_follows_delegates_and_composites():
    assert not any(map(lacks, ["add.Tensor", "convolution", "linear", "relu", "mkldnn_rnn_layer"]))
    assert lacks("fractional_max_pool3d")
