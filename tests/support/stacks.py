"""Models, and a plain PyTorch step, for the tests of activations and memory limits."""

import copy
import random
import signal
import time

import torch
from torch import nn
from torchvision.ops import StochasticDepth

from runner import devices
from runner.backends.torch.activations import manage_activations
from runner.devices.speedups import SpeedupFlags
from runner.errors import STOP_SIGNAL
from tests.support import ROOT, spec_of
from tests.support.planted_models import MB, Linear

MIB = 2**20
MODES = ("recompute", "disk", "both")
# `tmp_path` will not do for activations: on many systems it is held in RAM.
ON_DISK = ROOT / "build"

_SPEC = spec_of(f"offload.dir={ON_DISK}")


def managed(model, mode, device="cpu", **offload):
    changes = {"activations": mode, "device": device, "offload": _SPEC.offload.model_copy(update=offload)}
    spec = _SPEC.model_copy(update=changes)
    chosen = devices.select(spec)
    return manage_activations(model, spec, chosen, SpeedupFlags(spec, chosen))


def outcome(model, inputs, mode=None, dtype=None, passes=2, compiled=False, **offload):
    """The gradients, buffers and next random numbers after a few passes; plain PyTorch without `mode`."""
    model, device = copy.deepcopy(model).to(inputs.device), inputs.device.type
    activations = managed(model, mode or "keep", device, **offload)
    forward = activations.compile(lambda given: model(given), dynamic=False) if compiled else model
    torch.manual_seed(0)
    random.seed(0)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        for _ in range(passes):
            with activations.saving(), torch.autocast(device, dtype, enabled=dtype is not None):
                loss = forward(inputs.clone()).float().square().mean()
            loss.backward()
    weights = dict(model.named_parameters())
    gradients = {f"{name}.grad": weight.grad for name, weight in weights.items() if weight.requires_grad}
    found = weights | gradients | dict(model.named_buffers())
    draws = {"next draw": torch.rand(4, device=device), "next on the host": torch.tensor(random.random())}
    return {name: tensor.cpu() for name, tensor in (found | draws).items()}, activations


def relative_gap(ours, theirs):
    """The largest error of any tensor, as a share of its norm."""
    assert list(ours) == list(theirs)
    pairs = [(ours[name].detach().double(), theirs[name].detach().double()) for name in ours]
    return max(float((one - other).norm() / other.norm().clamp_min(1e-4)) for one, other in pairs)


def assert_same(ours, theirs):
    assert list(ours) == list(theirs)
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []


def flush(tensor):
    """One more saved tensor, which is when the earlier ones are written."""
    return tensor.sum().exp().sin()


def mibs(spill):
    return round(spill.store.written_bytes / MIB)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.branch = nn.Sequential(
            *(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(inplace=True)),
            *(nn.Dropout(0.3), nn.Conv2d(width, width, 1), StochasticDepth(0.4, "row")),
        )

    def forward(self, images):
        return images + self.branch(images)


def noisy_resnet(width=32, depth=3, stride=2, momentum=None):
    """With all that a second run could get wrong. Without `momentum`, no CUDA graph can record it."""
    return nn.Sequential(
        *(
            nn.Conv2d(3, width, stride, stride),
            nn.BatchNorm2d(width, momentum=momentum),
            nn.ReLU(inplace=True),
        ),
        nn.Sequential(*(Residual(width) for _ in range(depth))),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)),
    )


class Widens(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 16))

    def forward(self, states):
        return states + self.layers(states)


def deep(depth=16):
    """Keeps 393 kB for each sample and block, and has next to no weights."""
    blocks = nn.Sequential(*(Widens() for _ in range(depth)))
    return nn.Sequential(nn.Flatten(), nn.Unflatten(1, (-1, 16)), blocks, nn.Flatten(), nn.Linear(3072, 10))


class OneLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.LazyLinear(10)

    def forward(self, images):
        return self.layer(images.flatten(1))


class Stops:
    """A hook that asks its trial to save its state and end."""

    def step(self, trial):
        if trial.steps == 2:
            signal.raise_signal(STOP_SIGNAL)


def grows():
    """Takes 1.5 GB, a little at a time, and then waits: a runaway that cannot harm the machine."""

    def habit(images):
        held = []
        for _ in range(30):
            held.append(torch.ones(50 * MB, dtype=torch.uint8, device=images.device))
            print(f"holding {50 * len(held)} MB")
            time.sleep(0.05)
        time.sleep(30)
        return images

    return Linear(habit)
