"""pytorch/examples, word_language_model: tied weights, clipping, and a state that outlasts the batch."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from runner.devices.cpu import Cpu
from runner.tasks import Task
from tests.ports.plain import ENGINES, Plain, draws, port, seeded, warned

WORDS, STREAMS, WINDOW = 11, 4, 5


def corpus():
    """Each sample continues the one at its place in the batch before."""

    def windows(count, seed):
        streams = torch.randint(WORDS, (STREAMS, count * WINDOW + 1), generator=draws(seed))
        rows = streams.unfold(1, WINDOW + 1, WINDOW).transpose(0, 1).flatten(0, 1)
        return TensorDataset(rows[:, :-1], rows[:, 1:])

    return windows(3, seed=1), windows(2, seed=2)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(WORDS, 6), nn.LSTM(6, 6, num_layers=2, dropout=0.2)
        self.decode = nn.Linear(6, WORDS)
        self.decode.weight = self.embed.weight

    def forward(self, words, state):
        outputs, state = self.lstm(self.embed(words.T), state)
        return self.decode(outputs).permute(1, 2, 0), tuple(part.detach() for part in state)


class InAttribute(Task):
    state = None

    def train(self, mode=True):
        self.state = None
        return super().train(mode)

    def run_model(self, model, inputs):
        logits, self.state = model(inputs, self.state)
        return logits

    def loss(self, outputs, targets):
        return functional.cross_entropy(outputs, targets)


class InBuffer(InAttribute):
    def __init__(self):
        super().__init__()
        self.register_buffer("stacked", None)

    @property
    def state(self):
        return None if self.stacked is None else tuple(self.stacked)

    @state.setter
    def state(self, parts):
        self.stacked = parts and torch.stack(parts)


def settings(task):
    return (
        *port(model=Recurrent, dataset=corpus, task=task),
        *("optimizer=sgd", "optimizer.momentum=0", "lr=20", "clip=0.25", f"batch={STREAMS}", "epochs=4"),
        *("scheduler=plateau", "scheduler.factor=0.25", "scheduler.patience=0", "++scheduler.threshold=0"),
    )


@pytest.fixture(scope="module")
def plain():
    model, (training, validation), carried = seeded(Recurrent), corpus(), {}
    plain = Plain(model, torch.optim.SGD(model.parameters(), lr=20), STREAMS, clip=0.25)

    def loss_of(batch):
        logits, carried["state"] = model(batch[0], carried.get("state"))
        return functional.cross_entropy(logits, batch[1])

    for _ in range(4):
        plain.train(training, loss_of)
        carried.clear()
        plain.validate(validation, loss_of)
        carried.clear()
        if plain.val_losses[-1] > min(plain.val_losses):
            plain.optimizer.param_groups[0]["lr"] /= 4
    assert plain.rates[-1] < 20
    return plain


@pytest.mark.parametrize("engine", ENGINES)
def test_it_trains_as_the_plain_loop(train, plain, engine):
    plain.assert_matches(train(*settings(InAttribute), engine))


@pytest.mark.parametrize("task", [InAttribute, InBuffer])
def test_the_carried_state_survives_resume(resume, plain, task):
    plain.assert_matches(resume(*settings(task), after=4))


def test_the_profiler_says_that_the_state_must_follow_the_size_of_the_batch(train):
    trained = train(*settings(InAttribute), "profile=true")
    assert trained.result.status == "ok", trained.result.reason
    assert warned(trained, "It also times a batch of 2 samples")


class Remembering(Recurrent):
    def __init__(self):
        super().__init__()
        self.state = None

    def forward(self, words):
        logits, self.state = super().forward(words, self.state)
        return logits


class Stateless(Task):
    supports_cuda_graphs = True

    def loss(self, outputs, targets):
        return functional.cross_entropy(outputs, targets)


def test_a_state_in_the_model_is_not_frozen_by_a_cuda_graph(train, monkeypatch):
    replayer = mock.Mock(run=lambda key, work, micro_batches: work(micro_batches))
    monkeypatch.setattr(Cpu, "replayer", lambda *_: replayer)
    monkeypatch.setattr(Cpu, "refused_speedups", lambda _: {})
    parts = port(model=Remembering, dataset=corpus, task=Stateless)
    result = train(*parts, "batch=4", "optimizer=sgd", "speedups.cuda_graph=true").result
    assert result.status == "ok", result.reason
    assert "assigns to state" in result.applied.speedups_left_out["cuda_graph"]
