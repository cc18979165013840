"""The textbook loop, which uses nothing of runner's."""

import random
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

ENGINES = ("engine=plain", "engine=fast")


def port(**parts):
    """Overrides that fill each group with a class or function. Samples come in order, at a constant rate."""
    overrides = ["shuffle=false", "scheduler=constant", "log_every=1"]
    for group, part in parts.items():
        overrides += [f"~{group}", f"++{group}._target_={part.__module__}.{part.__name__}"]
    return tuple(overrides)


def seeded(build):
    """What `build` makes from the random state that a trial begins with."""
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    return build()


@dataclass
class Plain:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    batch: int
    collate: object = None
    clip: float | None = None
    rates: list = field(default_factory=list)
    val_losses: list = field(default_factory=list)

    def batches(self, dataset):
        # With its own generator, the loader leaves dropout's draws alone.
        return DataLoader(dataset, self.batch, collate_fn=self.collate, generator=torch.Generator())

    def train(self, dataset, loss_of, after_step=lambda: None):
        for batch in self.batches(dataset):
            self.rates.append(max(group["lr"] for group in self.optimizer.param_groups))
            self.optimizer.zero_grad()
            loss_of(batch).backward()
            if self.clip:
                nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
            self.optimizer.step()
            after_step()

    @torch.no_grad()
    def validate(self, dataset, loss_of):
        self.model.eval()
        losses = [loss_of(batch).item() for batch in self.batches(dataset)]
        sizes = [len(rows) for rows in torch.arange(len(dataset)).split(self.batch)]
        self.val_losses.append(np.average(losses, weights=sizes))
        self.model.train()

    def fit(self, datasets, loss_of, epochs, after_epoch=lambda: None):
        for _ in range(epochs):
            self.train(datasets[0], loss_of)
            self.validate(datasets[1], loss_of)
            after_epoch()
        return self

    def assert_matches(self, trained, tolerance=2e-5):
        torch.testing.assert_close(trained.weights, self.model.state_dict(), rtol=tolerance, atol=tolerance)
        assert trained.series("val", "loss") == pytest.approx(self.val_losses, rel=tolerance)
        assert trained.series("train", "lr") == pytest.approx(self.rates)


def draws(seed):
    return torch.Generator().manual_seed(seed)


def warned(trained, words):
    return any(words in sentence for sentence in trained.result.warnings)
