"""The batches that a model would get, without training one."""

import torch

from runner import devices
from runner.data.loading import load_data
from runner.devices.speedups import SpeedupFlags
from tests.support import small, spec_of


def load(*overrides):
    spec = spec_of(*small(*overrides))
    device = devices.select(spec)
    return load_data(spec, device, SpeedupFlags(spec, device))


def epoch(loader, number=0, device="cpu"):
    batches = (tuple(tensor.to(device) for tensor in batch) for batch in loader.batches(number))
    inputs, labels = zip(*(loader.prepare(batch, torch.contiguous_format) for batch in batches), strict=True)
    return torch.cat(inputs).cpu(), torch.cat(labels).cpu()
