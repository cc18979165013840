"""Lightning's autoencoder: a LightningModule, which brings its own step and its own optimizer."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from runner.tasks import Task
from tests.ports.plain import ENGINES, Plain, draws, port, seeded, warned

lightning = pytest.importorskip("lightning")


def digits():
    images, labels = torch.rand(30, 1, 4, 4, generator=draws(1)), torch.arange(30) % 3
    return TensorDataset(images[:20], labels[:20]), TensorDataset(images[20:], labels[20:])


class Autoencoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Sequential(nn.Flatten(), nn.Linear(16, 3)), nn.Linear(3, 16)

    def forward(self, images):
        return self.encode(images)

    def training_step(self, batch, number):
        loss = functional.mse_loss(self.decode(self(batch[0])), batch[0].flatten(1))
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


def own_optimizer(model):
    return model.configure_optimizers()


class OwnStep(Task):
    def split(self, batch):
        return batch, None

    def run_model(self, model, inputs):
        return model.training_step(inputs, 0)

    def loss(self, outputs, targets):
        return outputs


class Scaled(OwnStep):
    def __init__(self):
        super().__init__()
        self.log_variance = nn.Parameter(torch.zeros(()))

    def loss(self, outputs, targets):
        return outputs / self.log_variance.exp() + self.log_variance


def settings(task):
    return (
        *port(model=Autoencoder, dataset=digits, task=task, optimizer=own_optimizer),
        "batch=8",
        "epochs=2",
    )


@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
@pytest.mark.parametrize(
    ("kind", "overrides"), [(OwnStep, (ENGINES[0],)), (Scaled, (ENGINES[1], "batch=4", "accumulation=2"))]
)
def test_it_trains_as_the_plain_loop(train, kind, overrides):
    model, task = seeded(Autoencoder), kind()
    optimizer = torch.optim.Adam([*model.parameters(), *task.parameters()], lr=0.02)
    plain = Plain(model, optimizer, batch=8)
    plain.fit(digits(), lambda batch: task.loss(model.training_step(batch, 0), None), epochs=2)
    trained = train(*settings(kind), *overrides)
    plain.assert_matches(trained)
    assert not warned(trained, "training_step")


def test_without_a_task_it_is_told_that_its_step_was_not_used(train):
    assert warned(train(*port(model=Autoencoder, dataset=digits)), "training_step")
