"""pytorch/examples, time_sequence_prediction: L-BFGS on the whole data, in float64."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from runner.tasks import Task
from tests.ports.plain import ENGINES, Plain, draws, port, seeded, warned


def waves():
    values = (torch.arange(5) / 2 + 6 * torch.rand(9, 1, dtype=torch.float64, generator=draws(1))).sin()
    return TensorDataset(values[3:, :-1], values[3:, 1:]), TensorDataset(values[:3, :-1], values[:3, 1:])


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.read = nn.LSTMCell(1, 4), nn.Linear(4, 1)
        self.double()

    def forward(self, values):
        state, outputs = None, []
        for value in values.split(1, dim=1):
            state = self.cell(value, state)
            outputs.append(self.read(state[0]))
        return torch.cat(outputs, dim=1)


class Forecast(Task):
    def split(self, batch):
        return batch[0].mul_(2), batch[1]  # In place, which a closure must not repeat.

    def loss(self, outputs, targets):
        return functional.mse_loss(outputs, targets)


SETTINGS = (
    *port(model=Forecaster, dataset=waves, task=Forecast),
    *("optimizer=lbfgs", "optimizer.max_iter=4", "lr=0.8", "batch=6", "epochs=3"),
)


@pytest.fixture(scope="module")
def plain():
    model, (training, validation) = seeded(Forecaster), waves()
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.8, max_iter=4, line_search_fn="strong_wolfe")
    plain = Plain(model, optimizer, batch=6, rates=[0.8] * 3)

    def loss_of(batch):
        return functional.mse_loss(model(2 * batch[0]), batch[1])

    def closure():
        optimizer.zero_grad()
        loss = loss_of(training.tensors)
        loss.backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)
        plain.validate(validation, loss_of)
    return plain


@pytest.mark.parametrize("overrides", [(ENGINES[0],), (ENGINES[1], "batch=2", "accumulation=3")])
def test_it_trains_as_the_plain_loop(train, plain, overrides):
    trained = train(*SETTINGS, *overrides)
    plain.assert_matches(trained, tolerance=1e-10)
    assert not warned(trained, "float32")


def test_the_history_survives_resume(resume, plain):
    plain.assert_matches(resume(*SETTINGS, after=2), tolerance=1e-10)


def test_half_precision_is_refused_since_autocast_leaves_float64_alone(train):
    result = train(*SETTINGS, "precision=bf16").result
    assert (result.status, "float64" in result.reason) == ("unsupported", True)


def points():
    inputs = torch.randn(24, 5, dtype=torch.float64, generator=draws(1))
    return TensorDataset(inputs[:16], inputs[:16].argmax(1)), TensorDataset(
        inputs[16:], inputs[16:].argmax(1)
    )


def linear():
    return nn.Linear(5, 5).double()


def test_a_float64_classifier_is_told_why_its_inputs_are_float32(train):
    result = train(*port(model=linear, dataset=points)).result
    assert result.reason.startswith("Inputs are float32, unless the task is your own")
