"""`monitor`, `patience`, best.pt and `ema`, against a plain loop."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import TensorDataset

from runner.analysis.search_findings import cost
from runner.records.result import Result
from runner.records.scores import ranking_score
from runner.tasks import Task
from tests.ports.plain import Plain, draws, port, seeded, warned
from tests.support import ROOT
from tests.support.custom import use
from tests.trial.test_resume import assert_same, attempt  # noqa: F401

X = torch.randn(96, 5, generator=draws(0))
Y = (X[:, :3] + torch.randn(96, 3, generator=draws(1))).argmax(1)
BATCH = 8


def noisy():
    """So few samples that the model soon overfits."""
    return tuple(TensorDataset(*part) for part in zip(X.split(32), Y.split(32), strict=True))


def net():
    return nn.Sequential(nn.Linear(5, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 3))


def partly_frozen():
    model = net()
    model[0].requires_grad_(False)
    model.register_buffer("mask", torch.tensor(-torch.inf))
    return model


class Thaw:
    def step(self, trial):
        if trial.steps == 5:
            trial.optimizer.add_param_group({"params": list(trial.model[0].requires_grad_().parameters())})


SETTINGS = ("optimizer=sgd", "optimizer.momentum=0", "optimizer.weight_decay=0", "lr=0.3", f"batch={BATCH}")
NOISY = (*port(dataset=noisy, model=net), *SETTINGS)


def plain_loop(build=net):
    model = seeded(build)
    trained = [p for p in model.parameters() if p.requires_grad]
    plain = Plain(model, torch.optim.SGD(trained, lr=0.3), BATCH)
    return plain, lambda batch: functional.cross_entropy(model(batch[0]), batch[1])


def loss_on(part, weights):
    model, (inputs, labels) = net().eval(), noisy()[part].tensors
    model.load_state_dict(weights)
    return functional.cross_entropy(model(inputs), labels).item()


def best_of(trained):
    return torch.load(trained.folder.best_file)


def test_patience_stops_where_a_plain_loop_does_and_keeps_its_best_weights(train, device):
    (plain, loss_of), kept = plain_loop(), []
    while len(kept) < 4 or min(plain.val_losses[-3:]) < min(plain.val_losses[:-3]):
        plain.fit(noisy(), loss_of, 1)
        kept.append(copy.deepcopy(plain.model.state_dict()))
    trained = train(*NOISY, "epochs=40", "monitor=loss", "patience=3", f"device={device}")
    result = trained.result
    plain.assert_matches(trained, 1e-4)
    torch.testing.assert_close(best_of(trained), kept[-4], rtol=1e-4, atol=1e-4)
    assert (result.stopped_early, result.best.steps) == (True, 4 * (len(kept) - 3))
    for scores, weights in ((result.scores, kept[-1]), (result.best.scores, kept[-4])):
        assert scores["val"]["loss"] == pytest.approx(loss_on(1, weights), rel=1e-4)
        assert scores["test"]["loss"] == pytest.approx(loss_on(2, weights), rel=1e-4)
    assert ranking_score(result).cost == cost(result, "loss") == min(trained.series("val", "loss"))
    assert not list(trained.folder.path.glob("stash*"))


@pytest.mark.parametrize(("monitor", "pick"), [("null", max), ("min:accuracy", min)])
def test_the_first_of_the_best_evaluations_is_kept_but_the_last_ranks(train, monitor, pick):
    trained = train(*NOISY, "epochs=6", f"monitor={monitor}")
    series, result = trained.series("val", "accuracy"), trained.result
    assert result.best.steps == 4 * (series.index(pick(series)) + 1)
    assert (result.stopped_early, ranking_score(result).value) == (False, series[-1])


def test_a_last_evaluation_that_is_the_best_takes_no_space(train):
    trained = train(*NOISY)
    assert trained.folder.best_file.samefile(trained.folder.checkpoint_file)
    assert trained.result.best.scores == trained.result.scores


def test_a_result_of_the_first_release_has_a_ranking_score():
    (file,) = ROOT.glob("tests/fixtures/format-1/outputs/2*/0/result.json")
    result = Result.model_validate_json(file.read_bytes())
    score = ranking_score(result)
    assert (score.name, score.cost) == ("accuracy", -result.metrics.val_accuracy)


class Scaled(Task):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def loss(self, outputs, labels):
        return functional.cross_entropy(outputs * self.scale, labels)


def test_the_tasks_weights_are_averaged_and_kept_with_the_models(train):
    trained = train(*NOISY, *port(task=Scaled), "epochs=12", "ema=0.5")
    model, (inputs, labels) = net().eval(), noisy()[1].tensors
    model.load_state_dict(best_of(trained))
    loss = functional.cross_entropy(
        model(inputs) * torch.load(trained.folder.best_task_file)["scale"], labels
    )
    assert trained.result.best.steps < trained.metrics.steps
    assert trained.result.best.scores["val"]["loss"] == pytest.approx(loss.item())


@pytest.mark.parametrize(("monitor", "mode"), [("null", "min"), ("f1", "max"), ("min:f1", "min")])
def test_the_plateau_scheduler_follows_the_monitor(train, monitor, mode):
    plateau = ("scheduler=plateau", "scheduler.patience=0", "scheduler.factor=0.7")
    trained = train(*NOISY, *plateau, "epochs=6", f"monitor={monitor}")
    optimizer, rates = torch.optim.SGD(net().parameters(), lr=0.3), []
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode, factor=0.7, patience=0)
    for value in trained.series("val", "loss" if monitor == "null" else "f1"):
        rates.append(optimizer.param_groups[0]["lr"])
        scheduler.step(value)
    assert trained.series("train", "lr")[::4] == pytest.approx(rates)


def averaged_like(model):
    return AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=True)


def assert_averages(trained, averaged, tolerance=1e-5):
    expected = {name: x for name, x in averaged.module.state_dict().items() if name[0].isdigit() and x.ndim}
    found = {name: trained.weights[name] for name in expected}
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def test_ema_equals_torchs_and_leaves_the_training_alone(train, device):
    plain, loss_of = plain_loop()
    averaged, losses = averaged_like(plain.model), []
    for _ in range(3):
        plain.train(noisy()[0], loss_of, lambda: averaged.update_parameters(plain.model))
        losses.append(loss_on(1, averaged.module.state_dict()))
    trained = train(*NOISY, "epochs=3", "ema=0.8", f"device={device}")
    assert_averages(trained, averaged)
    assert trained.series("val", "loss") == pytest.approx(losses, rel=1e-5)
    assert warned(trained, "still 9% of the average")


def test_ema_follows_a_layer_that_is_thawed_and_spares_other_buffers(train):
    plain, loss_of = plain_loop(partly_frozen)
    averaged = averaged_like(plain.model)

    def after_step():
        averaged.update_parameters(plain.model)
        if len(plain.rates) == 5:
            plain.optimizer.add_param_group({"params": list(plain.model[0].requires_grad_().parameters())})

    for _ in range(3):
        plain.train(noisy()[0], loss_of, after_step)
    hook = f"+hooks.thaw._target_={__name__}.Thaw"
    trained = train(*NOISY, *port(model=partly_frozen), hook, "epochs=3", "ema=0.8")
    assert_averages(trained, averaged)
    assert trained.weights["mask"] == -torch.inf


def test_ema_through_the_steps_that_fp16_skips(train):
    (plain, _), scaler = plain_loop(), torch.amp.GradScaler("cpu")
    averaged = averaged_like(plain.model)
    for inputs, labels in [*plain.batches(noisy()[0])] * 2:
        with torch.autocast("cpu", torch.float16):
            outputs = plain.model(inputs)
        scaler.scale(BATCH * functional.cross_entropy(outputs.float(), labels)).backward()
        scaler.step(plain.optimizer)
        scaler.update()
        plain.optimizer.zero_grad()
        averaged.update_parameters(plain.model)
    assert scaler.get_scale() < 2**16
    trained = train(*NOISY, "+loss.reduction=sum", "precision=fp16", "epochs=2", "ema=0.8", "engine=plain")
    assert_averages(trained, averaged, 1e-2)


def test_ema_with_a_schedule_free_optimizer(train):
    schedulefree = pytest.importorskip("schedulefree")
    plain, loss_of = plain_loop()
    plain.optimizer, averaged = (
        schedulefree.SGDScheduleFree(plain.model.parameters(), lr=0.3),
        averaged_like(plain.model),
    )
    for _ in range(3):
        plain.optimizer.train()
        plain.train(noisy()[0], loss_of, lambda: averaged.update_parameters(plain.model))
        plain.optimizer.eval()
    optimizer = use("optimizer", "schedulefree.SGDScheduleFree")
    trained = train(*port(dataset=noisy, model=net), *optimizer, *SETTINGS[-2:], "epochs=3", "ema=0.8")
    assert_averages(trained, averaged, 1e-4)


def test_all_of_it_is_resumed_bit_for_bit(attempt):  # noqa: F811
    overrides = (*NOISY, "epochs=40", "monitor=loss", "patience=3", "ema=0.5", "metrics=[f1]")
    whole = attempt("whole", *overrides)
    for stop in (3, whole.result.best.steps, whole.result.best.steps + 6):
        assert attempt("broken", *overrides, stop=stop).result.status == "interrupted"
    resumed = attempt("broken", *overrides)
    assert_same(resumed, whole)
    assert (resumed.result.best, resumed.result.stopped_early) == (whole.result.best, True)
    torch.testing.assert_close(best_of(resumed), best_of(whole), rtol=0, atol=0)


class Crash:
    at = None

    def step(self, trial):
        if trial.steps == self.at:
            raise RuntimeError("crashed")


def test_the_best_weights_of_the_last_checkpoint_outlive_better_ones_that_were_lost(attempt, monkeypatch):  # noqa: F811
    overrides = (*NOISY, "epochs=3", "monitor=loss", f"+hooks.crash._target_={__name__}.Crash")
    attempt("one", *overrides, "lr=0.03", stop=5)
    monkeypatch.setattr(Crash, "at", 9)
    losses = attempt("one", *overrides, "lr=0.03").series("val", "loss")
    assert losses[1] < losses[0]
    monkeypatch.setattr(Crash, "at", None)
    worse = attempt("one", *overrides, "lr=5")  # It stands in for a GPU that does not repeat itself.
    assert worse.result.best.steps == 4
    assert loss_on(1, best_of(worse)) == pytest.approx(losses[0])
