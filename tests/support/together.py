"""Models for trials of several processes, and a program that trains many such trials in one start.

`python -m tests.support.together FOLDER` is the program. It reads FOLDER/cases.json, a config by name.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from torch import distributed, nn

from runner.devices.cpu import Cpu
from runner.distributed.gloo_group import GlooGroup
from runner.records.outputs import TrialFolder
from runner.spec import Spec
from runner.trial.trial import Trial
from tests.support.planted_models import Linear


def model(name):
    return ("model=lenet", f"model._target_=tests.support.together.{name}")


class smooth(nn.Module):
    """No ReLU for rounding to flip, and a layer that is never used."""

    def __init__(self, norm=False, dropout=0.0):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, 8, 8, stride=8), nn.GELU(), nn.Flatten(), nn.Linear(128, 16)),
            *(
                nn.BatchNorm1d(16) if norm else nn.Identity(),
                nn.GELU(),
                nn.Dropout(dropout),
                nn.Linear(16, 10),
            ),
        )
        self.spare = nn.Linear(2, 2)

    def forward(self, images):
        return self.layers(images)


class views(nn.Module):
    """The first step fails in channels_last, and is tried again once the weights have been laid out anew."""

    def __init__(self, reshapes=False):
        super().__init__()
        self.flat = torch.Tensor.reshape if reshapes else torch.Tensor.view
        self.features, self.head = nn.Conv2d(3, 32, 8, stride=8), nn.Linear(32 * 4 * 4, 10)

    def forward(self, images):
        return self.head(self.flat(self.features(images).tanh(), len(images), -1))


def second_fails():
    """In the way that the seed chooses."""
    seed = torch.initial_seed()

    def habit(images):
        if os.environ["RANK"] == "1" and seed == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        if os.environ["RANK"] == "1" and seed == 1:
            torch.empty(2**60, dtype=torch.uint8)
        return images

    return Linear(habit)


def main(folder):
    cases, rank = json.loads((folder / "cases.json").read_text()), int(os.environ["RANK"])
    for name, config in cases.items():
        spec = Spec.model_validate(config)
        # As on a GPU that another program has partly filled.
        Cpu.has_room_for = lambda *_, is_crowded=(name, rank) == ("crowded", 1): not is_crowded
        if rank < spec.processes:
            (path := folder / name / str(rank)).mkdir(parents=True)
            store = distributed.FileStore(str(folder / name / "store"), spec.processes)
            Trial(spec, TrialFolder(path), GlooGroup(spec, store, rank)).run()
            distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
