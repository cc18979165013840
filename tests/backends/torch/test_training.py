"""What is learned, held against a few lines of plain PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from runner.data.builtin import digits
from tests.support import planted

DIGITS = digits()


def normalised(split, count):
    return (split.pixels[:count] / 255 - 0.305) / 0.315, split.labels[:count]


def mlp():
    layers = [nn.Flatten(), nn.Linear(3072, 256), nn.Tanh(), nn.Identity(), nn.Linear(256, 128), nn.Tanh()]
    return nn.Sequential(*layers, nn.Identity(), nn.Linear(128, 10))


def plain_pytorch(make_optimizer, epochs=2, clip=None):
    torch.manual_seed(0)
    model, losses = mlp(), []
    optimizer = make_optimizer(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * 4)
    inputs, targets = normalised(DIGITS.train, 200)
    for _ in range(epochs):
        for x, y in zip(inputs.split(64), targets.split(64), strict=True):
            optimizer.zero_grad()
            loss = functional.cross_entropy(model(x), y)
            loss.backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
    return model, losses


LIKE_THE_REFERENCE = ("model.activation=tanh", "shuffle=false", "epochs=2")
OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9),
    "adam": lambda parameters: torch.optim.Adam(parameters, 0.001),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.001, weight_decay=0.01),
}


@pytest.mark.parametrize("engine", ["fast", "plain"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_losses_and_weights_are_those_of_plain_pytorch(train, device, engine, optimizer):
    model, losses = plain_pytorch(OPTIMIZERS[optimizer])
    trained = train(*LIKE_THE_REFERENCE, f"device={device}", f"engine={engine}", f"optimizer={optimizer}")
    assert trained.series("train", "loss") == pytest.approx(losses, rel=1e-4)
    # Adam divides by the gradient's size, which magnifies the rounding of the few that are near zero.
    tolerance = 1e-6 if optimizer == "sgd" else 3e-4
    torch.testing.assert_close(trained.weights, model.state_dict(), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "split", ["batch=16 accumulation=4", "batch=32 accumulation=2", "batch=1 accumulation=64"]
)
def test_accumulation_and_clipping_give_the_weights_of_one_large_batch(train, device, split):
    model, _ = plain_pytorch(OPTIMIZERS["sgd"], clip=0.5)
    trained = train(*LIKE_THE_REFERENCE, f"device={device}", "optimizer=sgd", "clip=0.5", *split.split())
    torch.testing.assert_close(trained.weights, model.state_dict(), atol=1e-6, rtol=0)


def test_accumulation_is_exact_when_the_last_group_has_uneven_passes(train, device):
    common = (f"device={device}", "optimizer=sgd", "dataset.limit=169", "augment=crop_flip", "epochs=3")
    whole, split = train(*common, "batch=64"), train(*common, "batch=16", "accumulation=4")  # 16 + 16 + 9
    torch.testing.assert_close(split.weights, whole.weights, atol=1e-6, rtol=0)
    assert (split.metrics.steps, split.metrics.samples_seen) == (9, 3 * 169)


def test_scores_are_those_of_the_saved_weights(train, device):
    trained = train("model.activation=tanh", "model.dropout=0.5", f"device={device}", "batch=48", "epochs=3")
    model = mlp()
    model.load_state_dict(trained.weights)
    inputs, targets = normalised(DIGITS.val, 100)
    logits = model(inputs)
    assert trained.metrics.val_loss == pytest.approx(
        functional.cross_entropy(logits, targets).item(), rel=1e-4
    )
    assert trained.metrics.val_accuracy == (logits.argmax(1) == targets).sum().item() / 100
    assert trained.series("val", "epoch") == [1, 2, 3]
    assert (trained.metrics.train_samples, trained.metrics.val_samples) == (200, 100)


def test_train_loss_is_the_mean_over_the_samples_of_the_last_epoch(train):
    _, losses = plain_pytorch(OPTIMIZERS["adamw"])
    expected = (64 * sum(losses[4:7]) + 8 * losses[7]) / 200
    assert train(*LIKE_THE_REFERENCE, "log_every=3").metrics.train_loss == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp32", "float32"), ("bf16", "bfloat16"), ("fp16", "float16")]
)
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_each_precision_really_applies(train, device, precision, dtype, optimizer):
    common = (
        f"device={device}",
        f"optimizer={optimizer}",
        "model.hidden=[16]",
        "model.activation=tanh",
        "clip=1",
    )
    trained, exact = train(*common, f"precision={precision}"), train(*common)
    applied = trained.result.applied
    assert (applied.output_dtype, applied.loss_scaling, applied.tf32) == (dtype, precision == "fp16", False)
    losses, exact_losses = trained.series("train", "loss"), exact.series("train", "loss")
    assert losses == pytest.approx(exact_losses, rel=0.02)
    assert (losses == pytest.approx(exact_losses, rel=1e-6)) == (precision == "fp32")
    assert trained.metrics.first_gradient_norm == pytest.approx(exact.metrics.first_gradient_norm, rel=0.02)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_fp16_skips_steps_that_overflow_and_then_learns(train, device, optimizer):
    # Inputs this large overflow the scaled gradients until the scale has come down.
    common = (f"device={device}", f"optimizer={optimizer}", "precision=fp16", "model.hidden=[]", "lr=1e-6")
    common += ("dataset.std=[0.005]", "scheduler=constant", "batch=50")
    untouched, one, many = (
        train(*common, "lr=0", "steps=1"),
        train(*common, "steps=1"),
        train(*common, "steps=40"),
    )
    torch.testing.assert_close(one.weights, untouched.weights, atol=0, rtol=0)
    assert many.metrics.val_loss < untouched.metrics.val_loss


def test_a_seed_fixes_a_cpu_run(train):
    common = ("model=simplecnn", "model.dropout=0.3", "augment=true", "dataset.limit=100", "threads=2")
    threads = torch.get_num_threads()
    first, again, other = train(*common, "seed=5"), train(*common, "seed=5"), train(*common, "seed=6")
    torch.set_num_threads(threads)
    torch.testing.assert_close(again.weights, first.weights, atol=0, rtol=0)
    assert again.series("train", "loss") == first.series("train", "loss") != other.series("train", "loss")


def test_steps_decide_the_length(train):
    trained = train("steps=6", "epochs=50", "eval_every=5")
    assert (trained.metrics.steps, trained.metrics.samples_seen) == (6, 200 + 128)
    assert trained.series("val", "epoch") == [1.25, 1.5]


def test_drop_last_keeps_only_whole_steps(train):
    assert train("drop_last=true", "batch=32", "accumulation=2").metrics.samples_seen == 192
    assert "drop_last=true leaves nothing" in train("drop_last=true", "batch=256").result.reason


def test_batchnorm_is_never_given_a_last_batch_of_one(train):
    trained = train(*planted("Views"), "dataset.limit=65")
    assert trained.metrics.samples_seen == 64
    assert any("One sample per epoch is left out" in warning for warning in trained.result.warnings)
    assert train("dataset.limit=65").metrics.samples_seen == 65


def test_time_to_a_target_accuracy(train):
    common = ("target_accuracy=0.7", "epochs=8", "eval_every=1", "scheduler=constant")
    whole, stopped = train(*common), train(*common, "stop_at_target=true")
    first = next(n for n, accuracy in enumerate(whole.series("val", "accuracy")) if accuracy >= 0.7)
    assert whole.metrics.steps_to_target == stopped.metrics.steps == first + 1 < whole.metrics.steps
    assert whole.metrics.time_to_target_seconds == whole.series("val", "train_seconds")[first]

    missed = train("target_accuracy=1", "lr=0")
    assert missed.metrics.time_to_target_seconds is None
    assert any("never reached" in warning for warning in missed.result.warnings)


def test_a_model_that_learned_nothing_gets_a_warning(train):
    assert any("at chance" in warning for warning in train("lr=0").result.warnings)
    assert not any("at chance" in warning for warning in train("epochs=3").result.warnings)


@pytest.mark.parametrize(("lr", "sign"), [("1e20", "nan"), ("50", "grew from 2.3")])
def test_a_runaway_loss_is_diverged(train, device, lr, sign):
    result = train(f"device={device}", f"lr={lr}", "scheduler=constant").result
    assert result.status == "diverged"
    assert sign in result.reason
    assert "Lower lr" in result.reason


def test_only_real_memory_errors_are_oom(train, device):
    result = train(*planted("raises"), f"device={device}").result
    assert (result.status, result.environment.device) == ("error", device)
    assert "RuntimeError: " in result.reason
