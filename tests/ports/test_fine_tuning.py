"""Lightning's computer_vision_fine_tuning: a frozen backbone that thaws later, at a tenth of the rate."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim.lr_scheduler import MultiStepLR
from torch.utils.data import TensorDataset

from runner.records.outputs import TrialFolder
from tests.ports.plain import ENGINES, Plain, draws, port, seeded, warned
from tests.support import ROOT, small, spec_of


def pets():
    images, labels = torch.randn(30, 3, 5, 5, generator=draws(1)), torch.arange(30) % 2
    return TensorDataset(images[:20], labels[:20]), TensorDataset(images[20:], labels[20:])


def unfrozen():
    backbone = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
    return nn.Sequential(backbone, nn.Linear(36, 2))


def frozen():
    model = unfrozen()
    model[0].requires_grad_(False).eval()
    return model


def thaw(model, optimizer):
    model[0].requires_grad_(True).train()
    optimizer.add_param_group({"params": model[0].parameters(), "lr": optimizer.param_groups[0]["lr"] / 10})


class Thaw:
    def epoch(self, trial):
        if trial.epochs == 1:
            thaw(trial.model, trial.optimizer)


SETTINGS = (*port(model=frozen, dataset=pets), "optimizer=adam", "lr=0.01", "batch=8", "epochs=3")
THAW = f"+hooks.thaw._target_={__name__}.Thaw"
OUR_STEPS = ("scheduler=step", "scheduler.milestones=[2]")
TORCHS_STEPS = (*port(scheduler=MultiStepLR), "++scheduler.milestones=[2]")


def loss_of(model):
    return lambda batch: functional.cross_entropy(model(batch[0]), batch[1])


@pytest.fixture(scope="module")
def plain():
    model = seeded(frozen)
    optimizer = torch.optim.Adam(model[1].parameters(), lr=0.01)
    scheduler = MultiStepLR(optimizer, [2])
    plain = Plain(model, optimizer, batch=8).fit(pets(), loss_of(model), 1, scheduler.step)
    thaw(model, optimizer)
    return plain.fit(pets(), loss_of(model), 2, scheduler.step)


@pytest.mark.parametrize("overrides", [(ENGINES[0], *TORCHS_STEPS), (ENGINES[1], *OUR_STEPS)])
def test_it_trains_as_the_plain_loop(train, plain, overrides):
    trained = train(*SETTINGS, THAW, *overrides)
    plain.assert_matches(trained)
    assert not warned(trained, "A hook changed")


@pytest.mark.parametrize("after", [3, 4])
def test_what_has_thawed_survives_resume(resume, plain, after):
    plain.assert_matches(resume(*SETTINGS, THAW, *OUR_STEPS, after=after))


def head_only(model, lr):
    return torch.optim.SGD(model[1].parameters(), lr=lr)


def test_weights_that_the_optimizer_lacks_are_named_and_are_neither_clipped_nor_counted(train):
    model = seeded(unfrozen)
    model[0].requires_grad_(False)
    plain = Plain(model, head_only(model, 0.1), batch=8, clip=0.5).fit(pets(), loss_of(model), 2)
    parts = port(model=unfrozen, dataset=pets, optimizer=head_only)
    trained = train(*parts, "lr=0.1", "clip=0.5", "batch=8", "epochs=2")
    plain.assert_matches(trained)
    assert trained.result.applied.trained_parameters == 2 * 36 + 2
    assert warned(trained, "0.0.weight")


class Anneal:
    def epoch(self, trial):
        trial.optimizer.param_groups[0]["lr"] /= 4


def test_a_rate_that_a_hook_sets_is_not_overwritten_in_silence(train):
    assert warned(train(*SETTINGS, f"+hooks.anneal._target_={__name__}.Anneal", *OUR_STEPS), "A hook changed")


@pytest.mark.slow
@pytest.mark.long
def test_two_processes_share_the_gradients_of_what_has_thawed(tmp_path, train):
    config = spec_of(*small(*SETTINGS, THAW, "batch=5", "processes=2")).as_config()
    (tmp_path / "cases.json").write_text(json.dumps({"thawed": config}))
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with ExitStack() as running:
        for rank in "01":
            program = [sys.executable, "-m", "tests.support.together", tmp_path]
            process = subprocess.Popen(program, cwd=ROOT, env=os.environ | loopback | {"RANK": rank})
            running.callback(process.kill)
            running.callback(process.wait, 600)
    together = torch.load(TrialFolder(tmp_path / "thawed" / "0").checkpoint_file)
    alone = train(*SETTINGS, THAW, "batch=5", "accumulation=2").weights
    torch.testing.assert_close(together["0.0.weight"], alone["0.0.weight"])
