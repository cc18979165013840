"""The user's optimizers, schedulers and losses, held against a plain PyTorch loop."""

import io
import runpy
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.optim import lr_scheduler

from runner import devices
from runner.backends.torch.backend import TorchBackend
from runner.common.tracebacks import own_traceback
from tests.support import custom, small, spec_of
from tests.support.custom import X, Y, use

POINTS = (
    *use("dataset", "points"),
    *use("model", "linear"),
    "shuffle=false",
    "epochs=3",
    "batch=10",
    "lr=0.1",
)
SGD = ("optimizer=sgd", "scheduler=constant")
WEIGHT = torch.tensor([1.0, 0.0, 5.0])


def sgd(model):
    return optim.SGD(model.parameters(), 0.1, momentum=0.9)


def plainly(make_optimizer=sgd, loss=functional.cross_entropy, make_scheduler=None, per_step=False):
    torch.manual_seed(0)
    model = custom.linear(5, 3)
    optimizer = make_optimizer(model)
    scheduler = make_scheduler and make_scheduler(optimizer)

    def closure(x, y):
        optimizer.zero_grad()
        value = loss(model(x), y)
        value.backward()
        return value

    for _ in range(3):
        for x, y in zip(X.split(10), Y.split(10), strict=True):
            optimizer.step(partial(closure, x, y))
            if per_step:
                scheduler.step()
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            scheduler.step(loss(model(X), Y).item())
        elif scheduler and not per_step:
            scheduler.step()
    return model


def assert_alike(trained, model):
    torch.testing.assert_close(trained.weights, dict(model.state_dict()), rtol=1e-3, atol=1e-4)


def one_hot(loss):
    return lambda logits, labels: loss(logits, functional.one_hot(labels, 3).float())


@pytest.mark.parametrize(
    ("overrides", "loss"),
    [
        (["loss.label_smoothing=0.2"], nn.CrossEntropyLoss(label_smoothing=0.2)),
        (
            ["loss.weight=[1,0,5]", "loss.label_smoothing=0.1"],
            nn.CrossEntropyLoss(WEIGHT, label_smoothing=0.1),
        ),
        (["+loss.ignore_index=0"], nn.CrossEntropyLoss(ignore_index=0)),
        (["+loss.reduction=none"], nn.CrossEntropyLoss()),
        (use("loss", "torch.nn.BCEWithLogitsLoss"), one_hot(nn.BCEWithLogitsLoss())),
        (use("loss", "focal", "gamma=1"), partial(custom.focal, gamma=1)),
    ],
)
def test_a_loss_in_passes_is_that_of_the_whole_batch(train, device, overrides, loss):
    trained = train(*POINTS, *SGD, *overrides, "batch=2", "accumulation=5", f"device={device}")
    model = plainly(loss=loss)
    assert_alike(trained, model)
    assert trained.metrics.val_loss == pytest.approx(loss(model(X), Y).item(), rel=1e-3)
    torch.manual_seed(0)
    first = loss(custom.linear(5, 3)(X[:10]), Y[:10]).item()
    assert trained.series("train", "loss")[0] == pytest.approx(first, rel=1e-4)


@pytest.mark.parametrize("loss", ["CrossEntropyLoss", "functional.cross_entropy"])
def test_a_summed_loss(train, loss):
    trained = train(
        *POINTS, *SGD, *use("loss", f"torch.nn.{loss}", "reduction=sum"), "batch=5", "accumulation=2"
    )
    assert_alike(trained, plainly(loss=nn.CrossEntropyLoss(reduction="sum")))


@pytest.mark.parametrize(
    ("overrides", "make"),
    [
        (
            use("optimizer", "torch.optim.RMSprop", "alpha=0.5"),
            lambda m: optim.RMSprop(m.parameters(), 0.1, 0.5),
        ),
        (
            use("optimizer", "torch.optim.Adafactor", "eps=[null,0.01]"),
            lambda m: optim.Adafactor(m.parameters(), 0.1, eps=(None, 0.01)),
        ),
        (use("optimizer", "two_rates"), partial(custom.two_rates, lr=0.1)),
        (
            use("optimizer", "torch.optim.LBFGS", "max_iter=2"),
            lambda m: optim.LBFGS(m.parameters(), 0.1, max_iter=2),
        ),
    ],
)
def test_an_optimizer_under_our_schedule(train, device, overrides, make):
    halving = ("scheduler=step", "scheduler.every=1", "scheduler.gamma=0.5")
    trained = train(*POINTS, *overrides, *halving, "batch=5", "accumulation=2", f"device={device}")
    assert_alike(trained, plainly(make, make_scheduler=partial(lr_scheduler.ExponentialLR, gamma=0.5)))


def test_lbfgs_on_a_convolutional_model(train):
    assert train("model=lenet", "optimizer=lbfgs", "batch=200").result.learned
    assert "Use precision=bf16" in train("optimizer=lbfgs", "precision=fp16").result.reason


SCHEDULERS = [
    ("MultiStepLR", {"milestones": [1, 2]}, [], False),
    ("CosineAnnealingLR", {"T_max": 9}, ["unit=steps"], True),
    ("OneCycleLR", {"max_lr": 0.3, "total_steps": 9}, [], True),
    ("ReduceLROnPlateau", {"patience": 0, "threshold": 0.9}, [], False),
]


def scheduler(name, arguments, others):
    spelled = (f"{key}={value}" for key, value in arguments.items() if key != "total_steps")
    return use("scheduler", f"torch.optim.lr_scheduler.{name}", *spelled, *others)


@pytest.mark.parametrize(("name", "arguments", "others", "per_step"), SCHEDULERS)
def test_torchs_schedulers(train, device, name, arguments, others, per_step):
    trained = train(*POINTS, "optimizer=sgd", *scheduler(name, arguments, others), f"device={device}")
    make = partial(getattr(lr_scheduler, name), **arguments)
    assert_alike(trained, plainly(make_scheduler=make, per_step=per_step))
    assert len(set(trained.series("train", "lr"))) > 1


@pytest.mark.parametrize(("name", "arguments", "others", "_"), SCHEDULERS)
def test_a_schedule_and_a_loss_go_on_from_their_saved_state(name, arguments, others, _):
    spec = spec_of(*small(*POINTS, *scheduler(name, arguments, others), *use("loss", "Tempered")))

    def holders(backend):
        return backend.model, backend.optimizer, backend.schedule, backend.task

    def run(backend, steps):
        for done in steps:
            backend.engine.train((10,), [next(backend.data.train.batches(0))], backend.schedule(done))
            backend.schedule.evaluated(1.0, 0.5)

    first, second = (TorchBackend(spec, devices.select(spec)) for _ in range(2))
    run(first, range(4))
    torch.save([holder.state_dict() for holder in holders(first)], file := io.BytesIO())
    file.seek(0)
    for holder, state in zip(holders(second), torch.load(file, weights_only=True), strict=True):
        holder.load_state_dict(state)
    for backend in (first, second):
        run(backend, range(4, 9))
    torch.testing.assert_close(second.model.state_dict(), first.model.state_dict(), rtol=0, atol=0)
    loss = second.task.loss_function
    assert (loss.calls.item(), bool((loss.temperature != 1).all())) == (9, True)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (use("model", "Odd", "fault=narrow"), "shape (10, 1), but a score for each of 3 classes"),
        (use("model", "Odd"), "needs a value for fault"),
        (use("model", "Odd", "falt=1"), "Did you mean 'fault'?"),
        (use("model", "points"), "returned tuple, not a torch.nn.Module"),
        (use("model", "liner"), "tests.support.custom has no 'liner'. Did you mean 'linear'?"),
        (use("scheduler", "torch.optim.lr_scheduler.StepLR"), "needs a value for step_size"),
        (use("scheduler", "torch.optim.lr_scheduler.ConstantLR", "unit=days"), "epochs or steps"),
        (use("optimizer", "torch.optim.RMSprop", "alpha=-1"), "Invalid alpha"),
        (["loss.weight=[1,2]"], "one per class: 3"),
    ],
)
def test_a_mistake_gets_one_sentence(train, overrides, message):
    result = train(*POINTS, *overrides).result
    assert (result.status, message in result.reason, "\n" in result.reason) == ("error", True, False), (
        result.reason
    )


def test_lazy_layers_take_their_shapes_from_the_data(train, device):
    trained = train(*use("model", "lazy"), f"device={device}")
    assert trained.weights["3.weight"].shape == (10, 4 * 30 * 30)


def test_packages_installed_into_a_plain_folder_are_not_the_users_code(tmp_path, monkeypatch):
    for folder in ("own", "packages"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "fails.py").write_text("1 / 0")
        monkeypatch.syspath_prepend(tmp_path / folder)
    (tmp_path / "packages" / "fails-1.0.dist-info").mkdir()
    for folder in ("own", "packages"):
        with pytest.raises(ZeroDivisionError) as raised:
            runpy.run_path(str(tmp_path / folder / "fails.py"))
        assert ("fails.py, line 1" in own_traceback(raised.value)) == (folder == "own")
