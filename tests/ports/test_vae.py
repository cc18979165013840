"""pytorch/examples, vae: several outputs, noise in the model, a summed loss, and a KL warm-up."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from runner.tasks import Task
from tests.ports.plain import ENGINES, Plain, draws, port, seeded


def pictures():
    pixels = torch.rand(30, 16, generator=draws(1))
    return list(pixels[:20]), list(pixels[20:])


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 4))
        self.decode = nn.Sequential(nn.Linear(2, 16), nn.Sigmoid())
        self.seen = 0

    def forward(self, pixels):
        self.seen += len(pixels) * self.training
        mean, log_variance = self.encode(pixels).chunk(2, dim=1)
        # Drawn sample by sample, so that the noise does not depend on the size of a pass.
        noise = torch.stack([torch.randn_like(row) for row in mean])
        divergence = (mean**2 + log_variance.exp() - log_variance - 1).sum() / 2
        return self.decode(mean + noise * (log_variance / 2).exp()), divergence * min(1, self.seen // 20 / 2)


def summed_loss(outputs, pixels):
    return functional.binary_cross_entropy(outputs[0], pixels, reduction="sum") + outputs[1]


class LowerBound(Task):
    sums_gradients = True

    def split(self, batch):
        return batch, batch

    def loss(self, outputs, targets):
        return summed_loss(outputs, targets) / len(targets)


SETTINGS = (*port(model=Vae, dataset=pictures, task=LowerBound), "optimizer=sgd", "batch=8", "epochs=3")


@pytest.fixture(scope="module")
def plain():
    model, (training, validation) = seeded(Vae), pictures()
    # SGD, unlike Adam, tells a sum from a mean.
    plain = Plain(model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), batch=8)
    for _ in range(3):
        plain.train(training, lambda batch: summed_loss(model(batch), batch))
        plain.validate(validation, lambda batch: summed_loss(model(batch), batch) / len(batch))
    return plain


@pytest.mark.parametrize("overrides", [(ENGINES[0],), (ENGINES[1], "batch=4", "accumulation=2")])
def test_it_trains_as_the_plain_loop(train, plain, overrides):
    plain.assert_matches(train(*SETTINGS, *overrides))


def test_a_counter_in_the_model_survives_resume(resume, plain):
    plain.assert_matches(resume(*SETTINGS, after=4))
