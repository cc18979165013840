"""Training on mixed samples gives the losses of a plain loop over the same samples."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from runner.backends.keras.limits import refuse_unsupported
from runner.errors import UnsupportedError
from tests.models.test_pretrained import ready
from tests.ports.plain import seeded
from tests.support import spec_of, targets
from tests.support.custom import use
from tests.support.tasks import TAGGING
from tests.trial.test_resume import assert_same, attempt  # noqa: F401

SGD = ("optimizer=sgd", "scheduler=constant", "lr=0.1", "shuffle=false", "log_every=1", "mixup=1")
BCE = functional.binary_cross_entropy_with_logits
WEIGHTS = torch.tensor([1.0, 4.0])


def weighted(outputs, shares):
    summed = functional.cross_entropy(outputs, shares, WEIGHTS, reduction="sum", label_smoothing=0.1)
    return summed / (shares @ WEIGHTS).sum()


# The kind of targets, the model's outputs, further settings, and torch's own loss.
CASES = {
    "classes": ("binary", 2, (), functional.cross_entropy),
    "weighted": ("binary", 2, ("loss.weight=[1,4]", "loss.label_smoothing=0.1"), weighted),
    "single_logit": ("binary", 1, (), lambda x, y: BCE(x, y[:, 1:])),
    "single_logit_bce": ("binary", 1, ("loss=bce",), lambda x, y: BCE(x, y[:, 1:])),
    "labels": ("labels", 3, (), BCE),
    "numbers": ("numbers", 3, (), functional.mse_loss),
}


ACCUMULATED = ("batch=4", "accumulation=3")


@pytest.mark.parametrize(
    ("case", "batches"), [("classes", ("batch=12", "engine=plain")), *((case, ACCUMULATED) for case in CASES)]
)
def test_the_losses_are_those_of_a_plain_loop(train, device, case, batches):
    kind, outputs, more, loss_of = CASES[case]
    overrides = (*targets.use(kind), f"+model.num_classes={outputs}", *SGD, *more)
    trained = train(*overrides, *batches, f"device={device}")

    shares = ready(*overrides, "dataset.limit=200").data.train.draws(0)[:, :1]
    inputs, values = targets.datasets(kind)[0].tensors
    values = functional.one_hot(values).float() if kind == "binary" else values
    others = torch.arange(len(inputs)) ^ 1
    inputs, values = ((1 - shares) * each + shares * each[others] for each in (inputs, values))
    model, losses = seeded(lambda: nn.Linear(5, outputs)), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for rows in torch.arange(len(inputs)).split(12):
        (loss := loss_of(model(inputs[rows]), values[rows])).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert trained.series("train", "loss") == pytest.approx(losses, rel=1e-4)


def test_resuming_is_bit_for_bit(attempt):  # noqa: F811
    mixed = ("mixup=0.2", "cutmix=1", "resized_crop=true", "randaugment=true", "batch=7", "accumulation=2")
    overrides = (*mixed, "model.hidden=[4]", "dataset.limit=50", "epochs=2")
    for stop in (2, 4):
        attempt("broken", *overrides, stop=stop)
    resumed = attempt("broken", *overrides)
    assert resumed.result.resumed_at_steps == [2, 4]
    assert_same(resumed, attempt("whole", *overrides))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("+loss.ignore_index=3",), "cannot be ignored in part"),
        (use("loss", "torch.nn.MultiMarginLoss"), "only one class for each sample"),
        ((*targets.use("numbers"), "cutmix=1"), "cutmix is for images"),
        (TAGGING, "Leave out mixup"),
    ],
)
def test_what_cannot_take_mixed_targets_says_why(train, overrides, message):
    assert message in train(*overrides, "mixup=1").result.reason


def test_keras_refuses_all_but_crops_and_flips():
    with pytest.raises(UnsupportedError, match="cannot honour resized_crop, randaugment, mixup, cutmix"):
        refuse_unsupported(
            spec_of("augment=flip", "resized_crop=true", "randaugment=0", "mixup=1", "cutmix=1")
        )
