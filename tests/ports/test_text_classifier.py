"""The PyTorch tutorial on text classification: a sparse EmbeddingBag, offsets, and the label first."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim.lr_scheduler import StepLR

from runner.tasks import Task
from runner.tools.doctor.probes import check_step
from tests.ports.plain import ENGINES, Plain, draws, port, seeded
from tests.support import small, spec_of


def news():
    articles = [(n % 4, torch.randint(40, (3 + n % 7,), generator=draws(n))) for n in range(30)]
    return articles[:20], articles[20:]


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.classify = nn.EmbeddingBag(40, 6, sparse=True), nn.Linear(6, 4)

    def forward(self, words, offsets):
        return self.classify(self.embed(words, offsets))


def join(samples):
    labels, texts = zip(*samples, strict=True)
    lengths = torch.tensor([len(text) for text in texts])
    return (torch.cat(texts), lengths.cumsum(0) - lengths), torch.tensor(labels)


class Topics(Task):
    collate = staticmethod(join)

    def run_model(self, model, inputs):
        return model(*inputs)

    def loss(self, outputs, targets):
        return functional.cross_entropy(outputs, targets)


PARTS = port(model=Bag, dataset=news, task=Topics, scheduler=StepLR)
SETTINGS = (
    *(*PARTS, "++scheduler.step_size=1", "++scheduler.gamma=0.9"),
    *("optimizer=sgd", "lr=4", "clip=0.1", "batch=8", "epochs=3"),
)


@pytest.fixture(scope="module")
def plain():
    model = seeded(Bag)
    model.embed.sparse = False  # torch cannot clip sparse gradients.
    optimizer = torch.optim.SGD(model.parameters(), lr=4, momentum=0.9)
    scheduler = StepLR(optimizer, 1, gamma=0.9)
    return Plain(model, optimizer, batch=8, collate=join, clip=0.1).fit(
        news(), lambda batch: functional.cross_entropy(model(*batch[0]), batch[1]), 3, scheduler.step
    )


@pytest.mark.parametrize("overrides", [(ENGINES[0],), (ENGINES[1], "batch=4", "accumulation=2")])
def test_it_trains_as_the_plain_loop(train, plain, overrides):
    plain.assert_matches(train(*SETTINGS, *overrides))


def test_sparse_momentum_survives_resume(resume, plain):
    plain.assert_matches(resume(*SETTINGS, after=4))


def test_the_default_optimizer_is_refused_with_one_that_works(train):
    result = train(*port(model=Bag, dataset=news, task=Topics)).result
    assert (result.status, result.metrics.steps) == ("unsupported", 0)
    assert "optimizer=sgd" in result.reason


def test_the_doctor_can_check_its_step():
    check = check_step(spec_of(*small(*SETTINGS)))
    assert check.passed, check.problem
