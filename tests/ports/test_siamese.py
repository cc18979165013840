"""pytorch/examples, siamese_network: two inputs through one backbone, and a probability as the output."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from runner.tasks import Task
from tests.ports.plain import Plain, draws, port, seeded, warned


def pairs():
    left, right = torch.randn(2, 30, 1, 6, 6, generator=draws(1))
    columns = left, right, torch.arange(30.0) % 2
    return TensorDataset(*(each[:20] for each in columns)), TensorDataset(*(each[20:] for each in columns))


class Twins(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Conv2d(4, 32, 3, bias=False), nn.BatchNorm2d(32))
        self.compare = nn.Linear(2 * 32 * 4, 1)

    def forward(self, left, right):
        features = [self.backbone(images).view(len(images), -1) for images in (left, right)]
        return self.compare(torch.cat(features, dim=1)).sigmoid()


class Matching(Task):
    monitor, higher_is_better = "accuracy", True

    def split(self, batch):
        left, right, is_same = batch
        # In place, as scripts do with a batch that they use only once.
        return (left.div_(2), right.div_(2)), is_same

    def run_model(self, model, inputs):
        return model(*inputs)

    def loss(self, outputs, targets):
        return functional.binary_cross_entropy(outputs.squeeze(1), targets)

    def observe(self, outputs, targets):
        return {"right": (outputs.squeeze(1) > 0.5) == targets}

    def scores(self, observed):
        return {"accuracy": observed["right"].float().mean()}


class Unsqueezed(Matching):
    def loss(self, outputs, targets):
        return functional.mse_loss(outputs, targets)


SETTINGS = (*port(model=Twins, dataset=pairs, task=Matching), "optimizer=adadelta", "batch=8", "epochs=2")


@pytest.fixture(scope="module")
def plain():
    model = seeded(Twins)

    def loss_of(batch):
        return functional.binary_cross_entropy(model(batch[0] / 2, batch[1] / 2).squeeze(1), batch[2])

    return Plain(model, torch.optim.Adadelta(model.parameters()), batch=8).fit(pairs(), loss_of, epochs=2)


@pytest.mark.parametrize("overrides", [("engine=plain",), ("engine=fast", "speedups.channels_last=true")])
def test_it_trains_as_the_plain_loop(train, plain, overrides):
    trained = train(*SETTINGS, *overrides)
    plain.assert_matches(trained)
    left, right, is_same = pairs()[1].tensors
    is_right = (plain.model.eval()(left / 2, right / 2).squeeze(1) > 0.5) == is_same
    assert trained.metrics.val_accuracy == pytest.approx(is_right.float().mean().item())
    assert not warned(trained, "shape")


def test_a_loss_that_compares_every_output_with_every_target_is_named(train):
    trained = train(*SETTINGS, *port(task=Unsqueezed), "optimizer=adadelta", "epochs=1")
    assert warned(trained, "outputs of shape [8, 1] with targets of shape [8]")


def test_without_a_task_its_sigmoid_is_named(train):
    trained = train(*port(model=Twins, dataset=pairs))
    assert (trained.result.status, trained.result.task) == ("ok", "classification")
    assert warned(trained, "ends in a sigmoid")
