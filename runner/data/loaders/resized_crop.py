"""Random resized crop: a box of each image, resized to the full size."""

import math

import numpy as np
import torch
from torch import Tensor

# The box's width over its height lies between this and its inverse.
_MAX_RATIO = 4 / 3
_ATTEMPTS = 10


def draw_boxes(random: np.random.Generator, count: int, side: int, least_area: float) -> np.ndarray:
    """Rows of top, left, height and width. Where no attempt fits in the image, the box is all of it."""
    sizes, waiting = np.full((count, 2), side), np.arange(count)
    for _ in range(_ATTEMPTS):
        areas = side**2 * random.uniform(least_area, 1, len(waiting))
        ratios = _MAX_RATIO ** random.uniform(-1, 1, len(waiting))
        drawn = np.rint(np.sqrt([areas / ratios, areas * ratios])).T
        fits = ((drawn >= 1) & (drawn <= side)).all(1)
        sizes[waiting[fits]], waiting = drawn[fits], waiting[~fits]
    return np.hstack([random.integers(0, side - sizes + 1), sizes])


def crop_smoothly(images: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Bilinear, with antialiasing. Every image has its own box, which `interpolate` cannot do in one call."""
    top, left, height, width = boxes.T[..., None]
    return _resample(_resample(images.float(), 2, top, height, size), 3, left, width, size)


def crop_masks(masks: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Each pixel takes the value of the nearest."""
    top, left, height, width = boxes.T[..., None]
    centres = 2 * torch.arange(size, device=masks.device) + 1
    rows = _pick(masks, 2, top + centres * height // (2 * size))
    return _pick(rows, 3, left + centres * width // (2 * size))


def _resample(images: Tensor, dim: int, start: Tensor, length: Tensor, size: int) -> Tensor:
    """Each new pixel is a mean of its neighbours in the box, weighted by a triangle around its centre."""
    # Distances are whole numbers, of 2 * size to a pixel, so that every device gets the very same weights.
    pixel, reach = 2 * size, 2 * length.clamp_min(size)
    centres = (2 * torch.arange(size, device=images.device) + 1) * length - size
    neighbours = torch.arange(math.ceil(2 * max(1, images.shape[dim] / size)), device=images.device)
    places = (centres - reach) // pixel + 1 + neighbours[:, None, None]
    nearness = (reach - (places * pixel - centres).abs()).clamp_min(0) * ((places >= 0) & (places < length))
    weights = nearness / nearness.sum(0)
    places = (start + places).clamp(0, images.shape[dim] - 1)
    parts = (
        _pick(images, dim, at).mul_(_along(share, dim)) for at, share in zip(places, weights, strict=True)
    )
    total = next(parts)
    for part in parts:
        total += part
    return total


def _pick(images: Tensor, dim: int, places: Tensor) -> Tensor:
    shape = [*images.shape[:dim], -1, *images.shape[dim + 1 :]]
    return images.gather(dim, _along(places, dim).expand(shape))


def _along(values: Tensor, dim: int) -> Tensor:
    return values[:, None, :, None] if dim == 2 else values[:, None, None, :]
