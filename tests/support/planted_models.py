"""Models with a known fault or habit, chosen through `support.planted_models`."""

import os
import random
import signal
import sys
import time
import warnings

import torch
from torch import nn

MB = 1_000_000


class Linear(nn.Module):
    """Calls `habit` in each training pass."""

    def __init__(self, habit=None):
        super().__init__()
        self.layer = nn.Linear(3 * 32 * 32, 10)
        self.habit = habit

    def forward(self, images):
        if self.training and self.habit:
            images = self.habit(images)
        return self.layer(images.flatten(1))


def by_seed():
    """One sweep over `seed` meets every way to fail."""
    return [Linear, exhausts_memory, hangs, is_killed, raises, exits, aborts][torch.initial_seed()]()


def exhausts_memory():
    return Linear(lambda images: torch.empty(2**60, dtype=torch.uint8, device=images.device))


def hangs():
    return Linear(lambda images: time.sleep(600))


def is_killed():
    return Linear(lambda images: os.kill(os.getpid(), signal.SIGKILL))


def raises():
    return Linear(lambda images: images.view(7, 7))


def exits():
    return Linear(lambda images: sys.exit(0))


def aborts():
    print("failed assertion `buffer is not large enough'", file=sys.stderr)
    os.abort()


def fails_with(kind, text):
    def habit(images):
        raise {"runtime": RuntimeError, "missing": NotImplementedError, "type": TypeError}[kind](text)

    return Linear(habit)


def uses_float64():
    return Linear(lambda images: images.double().float())


def spikes():
    """Holds 200 MB for an instant, and has freed it before the forward pass ends."""
    return Linear(lambda images: images + torch.zeros(50 * MB, device=images.device).add_(0)[0].clone())


def holds():
    """Holds 200 MB from the forward pass to the backward pass."""
    weight = nn.Parameter(torch.zeros(()))

    def habit(images):
        return images + (weight.to(images.device) * torch.ones(50 * MB, device=images.device))[0]

    return Linear(habit)


def reads_back():
    return Linear(lambda images: images * (images.abs().max().item() > 0))


def draws_on_the_host():
    return Linear(lambda images: images * random.uniform(0.5, 1.5))


def breaks_capture():
    def habit(images):
        torch.cuda.synchronize()
        return images + 0.01 * torch.randn_like(images)

    return Linear(habit)


def describes_its_process():
    variables = {name: value for name, value in os.environ.items() if name.startswith("PYTORCH_")}
    print(f"pid={os.getpid()} parent={os.getppid()} mlflow={'mlflow' in sys.modules} {variables}")
    return Linear()


def talks_like_metal():
    if torch.initial_seed() == 0:
        print("Error: command buffer exited with error status.", file=sys.stderr)
    else:
        warnings.warn(
            "The operator 'aten::linalg_svd' is not currently supported on the MPS backend and will "
            "fall back to run on the CPU. This may have performance implications.",
            stacklevel=1,
        )
    return Linear()


class Views(nn.Module):
    """`.view` on a convolution's output fails in channels_last."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 32, 4, stride=4), nn.BatchNorm2d(32), nn.ReLU())
        self.dropout, self.head = nn.Dropout(0.2), nn.Linear(32 * 8 * 8, 10)

    def forward(self, images):
        return self.head(self.dropout(self.features(images).view(len(images), -1)))


def convnet():
    """Smooth throughout, so that rounding cannot flip a ReLU or a pool and grow from there."""
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 4, stride=4), nn.GELU(), nn.Conv2d(32, 32, 3, stride=2), nn.GELU()),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 3 * 3, 10)),
    )
