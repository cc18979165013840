"""Other libraries' optimizers and schedulers give the rates and weights of a loop written from their docs."""

import pytest
import torch
from torch import optim
from torch.nn import functional
from torch.optim import lr_scheduler

from tests.support import custom
from tests.support.custom import X, Y, use

EPOCHS, EPOCH_STEPS = 4, 3
POINTS = (
    *use("dataset", "points"),
    *use("model", "linear"),
    "shuffle=false",
    f"epochs={EPOCHS}",
    "batch=8",
    "lr=0.1",
)


def here(group, name, *arguments):
    return use(group, f"{__name__}.{name}", *arguments)


def by_hand(make_optimizer, make_scheduler=None, after_step=None, after_epoch=None):
    torch.manual_seed(0)
    model = custom.linear(5, 3)
    optimizer = make_optimizer(model)
    scheduler, rates = make_scheduler and make_scheduler(optimizer), []
    for epoch in range(EPOCHS):
        getattr(optimizer, "train", lambda: None)()
        for inputs, labels in zip(X.split(8), Y.split(8), strict=True):
            rates.append(max(group["lr"] for group in optimizer.param_groups))
            optimizer.zero_grad()
            functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            if after_step:
                after_step(scheduler, len(rates))
        getattr(optimizer, "eval", lambda: None)()
        loss = functional.cross_entropy(model(X), Y).item()
        if after_epoch:
            after_epoch(scheduler, epoch, loss)
    return dict(model.state_dict()), rates, loss


def assert_alike(trained, expected):
    weights, rates, loss = expected
    torch.testing.assert_close(trained.weights, weights, rtol=1e-4, atol=1e-5)
    assert trained.series("train", "lr") == pytest.approx(rates)
    assert trained.metrics.val_loss == pytest.approx(loss, rel=1e-4)


def plain_sgd(model, lr=0.1):
    return optim.SGD(model.parameters(), lr)


def decayed(model, lr=0.1, is_applied=False):
    first = {"params": model[1].parameters(), "lr_scale": 0.25, **({"lr": lr / 4} if is_applied else {})}
    return optim.SGD([first, {"params": model[3].parameters(), "lr_scale": 1.0}], lr)


def step(scheduler, *_):
    scheduler.step()


TIMM = {
    "CosineLRScheduler": {"t_initial": 4, "warmup_t": 1, "warmup_lr_init": 0.01},
    "PolyLRScheduler": {"t_initial": 12, "t_in_epochs": False},
    "PlateauLRScheduler": {"patience_t": 0, "threshold": 0.9, "mode": "min"},
}


def timms_loop(make_scheduler):
    """The calls that timm's train.py makes."""
    return by_hand(
        decayed,
        make_scheduler,
        lambda scheduler, updates: scheduler.step_update(num_updates=updates),
        lambda scheduler, epoch, loss: scheduler.step(epoch + 1, loss),
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", TIMM)
def test_timms_schedulers_with_layer_decay(train, name):
    kind = getattr(pytest.importorskip("timm.scheduler"), name)
    arguments = (f"{key}={value}" for key, value in TIMM[name].items())
    trained = train(
        *POINTS, *here("optimizer", "decayed"), *use("scheduler", f"timm.scheduler.{name}", *arguments)
    )
    assert_alike(trained, timms_loop(lambda optimizer: kind(optimizer, **TIMM[name])))
    assert len(set(trained.series("train", "lr"))) > 1


@pytest.mark.slow
def test_timms_scheduler_factory_learns_the_length_of_the_run(train):
    create = pytest.importorskip("timm.scheduler").create_scheduler_v2
    factory = use("scheduler", "timm.scheduler.create_scheduler_v2", "step_on_epochs=false")
    expected = timms_loop(
        lambda o: create(o, num_epochs=EPOCHS, step_on_epochs=False, updates_per_epoch=3)[0]
    )
    assert_alike(train(*POINTS, *here("optimizer", "decayed"), *factory), expected)


@pytest.mark.parametrize("is_applied", [False, True])
@pytest.mark.parametrize(
    "scheduler",
    [
        ("scheduler=step", "scheduler.every=1", "scheduler.gamma=0.5"),
        use("scheduler", "torch.optim.lr_scheduler.ExponentialLR", "gamma=0.5"),
    ],
)
def test_layer_decay_counts_once_under_other_schedules(train, scheduler, is_applied):
    trained = train(*POINTS, *here("optimizer", "decayed", f"is_applied={is_applied}"), *scheduler)
    halving = lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5)  # noqa: E731
    assert_alike(trained, by_hand(lambda model: decayed(model, is_applied=True), halving, after_epoch=step))


@pytest.mark.parametrize("partial", ["", "_partial_:true,"])
@pytest.mark.parametrize(
    ("name", "arguments"), [("SequentialLR", {"milestones": [2]}), ("ChainedScheduler", {})]
)
def test_schedulers_made_of_schedulers(train, name, arguments, partial):
    start = f"{{{partial}_target_:torch.optim.lr_scheduler"
    inner = (
        f"schedulers=[{start}.LinearLR,start_factor:0.1,total_iters:2}},{start}.CosineAnnealingLR,T_max:3}}]"
    )
    outer = use(
        "scheduler", f"torch.optim.lr_scheduler.{name}", inner, *(f"{k}={v}" for k, v in arguments.items())
    )

    def make(optimizer):
        parts = [
            lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2),
            lr_scheduler.CosineAnnealingLR(optimizer, 3),
        ]
        return getattr(lr_scheduler, name)(optimizer=optimizer, schedulers=parts, **arguments)

    assert_alike(
        train(*POINTS, *here("optimizer", "plain_sgd"), *outer), by_hand(plain_sgd, make, after_epoch=step)
    )


def warm_up(optimizer, total_steps=EPOCHS * EPOCH_STEPS):
    return lr_scheduler.LambdaLR(optimizer, lambda done: min((done + 1) / 4, (total_steps - done) / 8))


def as_transformers_names_it(optimizer, num_training_steps):
    return warm_up(optimizer, num_training_steps)


@pytest.mark.parametrize("factory", ["warm_up", "as_transformers_names_it"])
def test_a_factory_that_asks_for_the_steps_is_stepped_after_each(train, factory):
    trained = train(*POINTS, *here("optimizer", "plain_sgd"), *here("scheduler", factory))
    assert_alike(trained, by_hand(plain_sgd, warm_up, after_step=step))
    assert max(trained.series("train", "lr")) == pytest.approx(0.1)


def counts_both(optimizer, total_steps, epoch_steps):
    return warm_up(optimizer, total_steps)


@pytest.mark.parametrize(("unit", "is_warned"), [([], True), (["unit=epochs"], False)])
def test_a_factory_that_could_count_either_is_asked_for_its_unit(train, unit, is_warned):
    warnings = train(*POINTS, *here("scheduler", "counts_both", *unit)).result.warnings
    assert any("scheduler.unit" in sentence for sentence in warnings) == is_warned


def cosine_in_epochs(optimizer, total_steps=EPOCHS * EPOCH_STEPS, epoch_steps=EPOCH_STEPS):
    return lr_scheduler.CosineAnnealingLR(optimizer, total_steps // epoch_steps)


def test_a_factory_that_turns_the_steps_into_epochs_is_stepped_after_each_epoch(train):
    trained = train(*POINTS, *here("optimizer", "plain_sgd"), *here("scheduler", "cosine_in_epochs"))
    assert_alike(trained, by_hand(plain_sgd, cosine_in_epochs, after_epoch=step))


class WantsMore:
    def __init__(self, optimizer):
        pass

    def step(self, epoch, batch):
        pass


def test_a_scheduler_that_cannot_be_driven_is_refused_before_training(train):
    result = train(*POINTS, *here("scheduler", "WantsMore")).result
    assert (result.status, result.metrics.steps, "needs epoch, batch" in result.reason) == (
        "error",
        None,
        True,
    )


@pytest.mark.slow
def test_a_schedule_free_optimizer_is_scored_and_saved_with_its_averaged_weights(train):
    kind = pytest.importorskip("schedulefree").AdamWScheduleFree
    trained = train(*POINTS, *use("optimizer", "schedulefree.AdamWScheduleFree"), "scheduler=constant")
    assert_alike(trained, by_hand(lambda model: kind(model.parameters(), 0.1)))
