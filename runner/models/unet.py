"""A small U-Net (Ronneberger et al.). It has GroupNorm, since segmentation trains on small batches."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.models.traits import built_in

_GROUPS = 4


@built_in(images="any")
class UNet(nn.Module):
    def __init__(self, in_channels: int, num_classes: int, width: int = 16, depth: int = 3) -> None:
        super().__init__()
        widths = [width * 2**level for level in range(depth + 1)]
        self.down = nn.ModuleList(_block(*pair) for pair in pairwise([in_channels, *widths]))
        rising = list(pairwise(reversed(widths)))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, stride=2) for pair in rising)
        self.up = nn.ModuleList(_block(*pair) for pair in rising)
        self.head = nn.Conv2d(width, num_classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        levels: list[Tensor] = []
        for block in self.down:
            levels.append(block(functional.max_pool2d(levels[-1], 2, ceil_mode=True) if levels else images))
        features = levels.pop()
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            skipped = levels.pop()
            # An odd side was rounded up when it was halved.
            enlarged = enlarge(features)[..., : skipped.shape[2], : skipped.shape[3]]
            features = block(torch.cat([skipped, enlarged], dim=1))
        logits: Tensor = self.head(features)
        return logits


def _block(inputs: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for channels in (inputs, outputs):
        norm = nn.GroupNorm(math.gcd(_GROUPS, outputs), outputs)
        layers += [nn.Conv2d(channels, outputs, 3, padding=1, bias=False), norm, nn.ReLU()]
    return nn.Sequential(*layers)
