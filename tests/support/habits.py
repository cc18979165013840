"""Blocks whose second run could differ from their first."""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

HABITS = (
    *("overwrites_its_input", "draws_on_the_host", "spectral_norm"),
    *("replaces_a_buffer", "updates_a_large_buffer", "checkpoints_itself"),
    *("writes_to_a_large_buffers_data", "averages_into_a_frozen_weight"),
    *("writes_to_a_weights_data", "replaces_a_weight", "has_its_own_generators"),
    *("counts_in_attributes", "fills_a_buffer_once", "normalises", "normalises_many_features"),
)


class Habit(nn.Module):
    """A block that does something awkward."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.layer = kind, nn.Linear(32, 32)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("table", torch.ones(300, 300))
        self.register_buffer("first_mean", None)
        self.count, self.average = 0, torch.zeros(32)
        self.generators = torch.Generator(), random.Random(0)
        self.numpy, self.legacy = np.random.default_rng(0), np.random.RandomState(0)
        self.gain = nn.Parameter(torch.ones(32), requires_grad=False)
        if kind == "normalises_many_features":
            self.norm = nn.BatchNorm1d(600 * 32 * 4)
        if kind == "normalises":
            self.layer = nn.Sequential(self.layer, nn.BatchNorm1d(32))
        if kind == "spectral_norm":
            nn.utils.parametrizations.spectral_norm(self.layer)

    def forward(self, states):
        if self.kind == "overwrites_its_input":
            states.mul_(0.5).add_(1)
        elif self.kind == "draws_on_the_host":
            states = states * random.uniform(0.5, 1.5)
        elif self.kind == "replaces_a_buffer":
            self.calls = self.calls + 1
            states = states * self.calls
        elif self.kind == "updates_a_large_buffer":
            states = states * self.table.mul_(1.5)[0, :32].clone()
        elif self.kind == "writes_to_a_large_buffers_data":
            states = states * self.table.data.mul_(1.5)[0, :32].clone()
        elif self.kind == "averages_into_a_frozen_weight":
            states = states * self.gain.lerp_(states.detach().mean(0), 0.1).clone()
        elif self.kind == "writes_to_a_weights_data":
            self.layer.bias.data.add_(0.1)
        elif self.kind == "replaces_a_weight":
            self.gain = nn.Parameter(self.gain * 1.5, requires_grad=False)
            states = states * self.gain
        elif self.kind == "has_its_own_generators":
            noise = torch.rand(32, generator=self.generators[0]) + self.generators[1].random()
            states = states * (noise + self.numpy.random() + self.legacy.rand())
        elif self.kind == "counts_in_attributes":
            self.count, self.average = self.count + 1, self.average / 2 + states.detach().mean(0)
            states = states * self.count * self.average
        elif self.kind == "fills_a_buffer_once":
            if self.first_mean is None:
                self.first_mean = states.detach().mean()
                states = states.sin()
        elif self.kind == "normalises_many_features":
            pair = torch.stack([states.flatten().repeat(4), states.flatten().repeat(4).cos()])
            states = self.norm(pair)[0, : 600 * 32].view(600, 32)
        elif self.kind == "checkpoints_itself":
            states = checkpoint(torch.sin, states, use_reentrant=False)
        return self.layer(states).tanh() + 1


def with_habit(kind):
    shared = Habit(kind)
    return nn.Sequential(nn.Linear(32, 32), shared, Habit(kind), shared)


def classifier(kind):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(32), *with_habit(kind), nn.Linear(32, 10))
