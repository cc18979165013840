"""RandAugment (Cubuk et al.) with torchvision's operations and magnitudes, but for a whole batch at once.

A choice is a number: twice the operation's, plus 1 for the negative direction. The moves come first.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from runner.data.sources.mask_file import IGNORED

_MAGNITUDES = 31
_MOVES = 6  # None, two shears, two shifts and a rotation.
CHOICES = 2 * (_MOVES + 8)


@dataclass(frozen=True)
class RandAugment:
    magnitude: int
    # For each choice of a move and each pixel, where that pixel comes from, counted from 1. 0 is outside.
    sources: Tensor

    @classmethod
    def for_images(cls, size: int, magnitude: int) -> Self:
        """The moves are torchvision's own, applied once to an image of the pixels' numbers."""
        from torchvision.transforms.v2 import functional as vision

        numbers = torch.arange(1.0, size**2 + 1, dtype=torch.float32 if size <= 4096 else torch.float64)
        image = numbers.view(1, size, size)
        affine = partial(vision.affine, image, angle=0.0, translate=[0, 0], scale=1.0, shear=[0.0, 0.0])

        def moves(sign: int) -> list[Tensor]:
            shear = sign * math.degrees(math.atan(_between(0, 0.3, magnitude)))
            shift = sign * int(_between(0, 150 / 331 * size, magnitude))
            return [
                image,
                affine(shear=[shear, 0.0], center=[0, 0]),
                affine(shear=[0.0, shear], center=[0, 0]),
                affine(translate=[shift, 0]),
                affine(translate=[0, shift]),
                vision.rotate(image, sign * _between(0, 30, magnitude)),
            ]

        both_ways = zip(moves(1), moves(-1), strict=True)
        return cls(magnitude, torch.cat([moved for pair in both_ways for moved in pair]).flatten(1).long())

    def to(self, device: torch.device) -> Self:
        return replace(self, sources=self.sources.to(device))

    def __call__(
        self, images: Tensor, masks: Tensor | None, choices: Tensor, are_bytes: bool
    ) -> tuple[Tensor, Tensor | None]:
        """`images` are floats from 0 to 255. `choices` has a row for each, and a column for each round."""
        for chosen in choices.T:
            sources = self.sources.index_select(0, chosen.where(chosen < 2 * _MOVES, 0))
            images = self._recolour(_move(images, sources, 0), chosen, are_bytes).clamp_(0, 255)
            images = images.floor_() if are_bytes else images
            masks = None if masks is None else _move(masks, sources, IGNORED)
        return images, masks

    def _recolour(self, images: Tensor, chosen: Tensor, are_bytes: bool) -> Tensor:
        magnitude, operations = self.magnitude, chosen // 2 - _MOVES
        factors = (1 + _between(0, 0.9, magnitude) * (1 - 2 * (chosen % 2))).view(-1, 1, 1, 1)
        step, threshold = 2 ** round(_between(0, 4, magnitude)), 255 * _between(1, 0, magnitude)

        def grey(images: Tensor) -> Tensor:
            return _grey(images).floor() if are_bytes else _grey(images)

        def blurred(images: Tensor) -> Tensor:
            return _blurred(images).round() if are_bytes else _blurred(images)

        # Brightness, colour, contrast and sharpness move an image towards a duller one, or away from it.
        changes: list[Callable[[Tensor, Tensor], Tensor]] = [
            lambda images, factors: images * factors,
            lambda images, factors: _blend(images, grey(images), factors),
            lambda images, factors: _blend(images, _mean(grey(images)), factors),
            lambda images, factors: _blend(images, blurred(images), factors),
            lambda images, _: (images / step).floor() * step,
            lambda images, _: images.where(images < threshold, 255 - images),
            lambda images, _: _autocontrast(images),
            lambda images, _: _equalize(images),
        ]
        for number, change in enumerate(changes):
            applies = operations == number
            if not images.is_cpu:  # Asking which images it applies to would wait for the device.
                images = change(images, factors).where(applies.view(-1, 1, 1, 1), images)
            elif applies.any():
                images[applies] = change(images[applies], factors[applies])
        return images


@cache
def _between(weakest: float, strongest: float, magnitude: int) -> float:
    """In float32, as torchvision has it, since the last bit can decide which pixel is the nearest."""
    return float(torch.linspace(weakest, strongest, _MAGNITUDES)[magnitude])


def _move(images: Tensor, sources: Tensor, outside: int) -> Tensor:
    flat = functional.pad(images.flatten(2), [1, 0], value=outside)
    return flat.gather(2, sources[:, None].expand(-1, images.shape[1], -1)).view(images.shape)


def _blend(images: Tensor, dull: Tensor, factors: Tensor) -> Tensor:
    return dull + (images - dull) * factors


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] == 1:
        return images
    red, green, blue = images.chunk(3, dim=1)
    return 0.2989 * red + 0.587 * green + 0.114 * blue


def _mean(images: Tensor) -> Tensor:
    """Devices divide by a constant in different ways, but multiply alike."""
    return images.sum((2, 3), keepdim=True) * (1 / math.prod(images.shape[2:]))


def _blurred(images: Tensor) -> Tensor:
    """A pixel counts five times, and each of its eight neighbours once. The border stays."""
    blurred = images.clone()
    if min(images.shape[2:]) > 2:
        inner = images[..., 1:-1, 1:-1]
        blurred[..., 1:-1, 1:-1] = (9 * functional.avg_pool2d(images, 3, stride=1) + 4 * inner) / 13
    return blurred


def _autocontrast(images: Tensor) -> Tensor:
    low = images.amin((2, 3), keepdim=True)
    span = images.amax((2, 3), keepdim=True) - low
    return ((images - low) * 255 / span).where(span > 0, images)


def _equalize(images: Tensor) -> Tensor:
    """As Pillow does it: the brightest level of a channel is left out of its histogram."""
    levels = images.flatten(2).long().clamp_(0, 255)
    histogram = torch.zeros(*levels.shape[:2], 256, dtype=torch.int32, device=images.device)
    histogram.scatter_add_(2, levels, torch.ones_like(levels, dtype=torch.int32))
    darker = histogram.cumsum(2) - histogram
    step = darker.gather(2, levels.amax(2, keepdim=True)) // 255
    table = ((darker + step // 2) // step.clamp_min(1)).float()
    return table.gather(2, levels).view(images.shape).where(step[..., None] > 0, images)
