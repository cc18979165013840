"""pytorch/examples, mnist: log-probabilities, dropout, Adadelta, StepLR and a shuffling loader."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from tests.ports.plain import ENGINES, Plain, draws, port, seeded


def digits():
    images, labels = torch.randn(30, 1, 10, 10, generator=draws(1)), torch.arange(30) % 10
    return TensorDataset(images[:20], labels[:20]), TensorDataset(images[20:], labels[20:])


def net():
    features = nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Conv2d(4, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(72, 10), nn.LogSoftmax(1))


class Shuffling(Plain):
    def batches(self, dataset):
        if not self.model.training:
            return super().batches(dataset)
        return DataLoader(dataset, self.batch, sampler=SubsetRandomSampler(range(len(dataset))))


SETTINGS = (
    *port(model=net, dataset=digits, scheduler=StepLR, loss=functional.nll_loss),
    *("++scheduler.step_size=1", "++scheduler.gamma=0.7", "optimizer=adadelta"),
    *("shuffle=global", "batch=8", "epochs=3"),
)


@pytest.fixture(scope="module")
def plain():
    model = seeded(net)
    optimizer = torch.optim.Adadelta(model.parameters())
    scheduler = StepLR(optimizer, 1, gamma=0.7)
    return Shuffling(model, optimizer, batch=8).fit(
        digits(), lambda batch: functional.nll_loss(model(batch[0]), batch[1]), 3, scheduler.step
    )


@pytest.mark.parametrize("engine", ENGINES)
def test_it_trains_as_the_plain_loop(train, plain, engine):
    plain.assert_matches(train(*SETTINGS, engine))
