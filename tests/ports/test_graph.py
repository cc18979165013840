"""pytorch/examples, gcn: one sparse graph as the only sample, with masks that tell the parts apart."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from runner.tasks import Task
from runner.tools.doctor.probes import check_step
from tests.ports.plain import ENGINES, Plain, draws, port, seeded, warned
from tests.support import small, spec_of

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")

NODES = 12


def links():
    linked = (torch.rand(NODES, NODES, generator=draws(1)) < 0.2) + torch.eye(NODES)
    return linked / linked.sum(1, keepdim=True)


def citations():
    features = torch.randn(NODES, 5, generator=draws(2)).relu().to_sparse()
    labels, is_training = torch.arange(NODES) % 3, torch.arange(NODES) < 8
    return [[(features, {"labels": labels, "mask": mask})] for mask in (is_training, ~is_training)]


class GraphNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("links", links().to_sparse_csr())
        self.first, self.second = nn.Parameter(torch.randn(5, 4)), nn.Parameter(torch.randn(4, 3))

    def forward(self, features):
        hidden = functional.dropout((self.links @ (features @ self.first)).relu(), 0.5, self.training)
        return (self.links @ (hidden @ self.second)).log_softmax(1)


def masked_loss(outputs, targets):
    return functional.nll_loss(outputs[targets["mask"]], targets["labels"][targets["mask"]])


class Nodes(Task):
    @staticmethod
    def collate(samples):
        return samples[0]

    def loss(self, outputs, targets):
        return masked_loss(outputs, targets)


SETTINGS = (
    *port(model=GraphNet, dataset=citations, task=Nodes),
    *("optimizer=adam", "optimizer.weight_decay=0.0005", "lr=0.01", "batch=1", "epochs=5"),
)


@pytest.fixture(scope="module")
def plain():
    model = seeded(GraphNet)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=0.0005)
    return Plain(model, optimizer, batch=1, collate=lambda samples: samples[0]).fit(
        citations(), lambda graph: masked_loss(model(graph[0]), graph[1]), epochs=5
    )


@pytest.mark.parametrize("engine", ENGINES)
def test_it_trains_as_the_plain_loop(train, plain, engine):
    trained = train(*SETTINGS, engine)
    plain.assert_matches(trained)
    assert not warned(trained, "FLOP")


def test_the_sparse_buffer_survives_resume(resume, plain):
    plain.assert_matches(resume(*SETTINGS, after=2))


def test_the_doctor_can_check_its_step():
    check = check_step(spec_of(*small(*SETTINGS)))
    assert check.passed, check.problem


@pytest.mark.mps
def test_on_mps_it_trains_or_is_told_that_sparse_tensors_are_the_cause(train):
    result = train(*SETTINGS, "device=mps").result
    assert result.status == "ok" or (result.status, "sparse" in result.reason.lower()) == (
        "unsupported",
        True,
    )
