"""Resize, augment and normalise: for one sample on the CPU, or for a batch on the device.

A mask comes and goes as its image's last channel. It is moved with the image, but never blended or scaled.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from runner.data.loaders.own_transform import OwnTransform
from runner.data.loaders.randaugment import CHOICES, RandAugment
from runner.data.loaders.resized_crop import crop_masks, crop_smoothly, draw_boxes
from runner.data.loaders.sampler import CROP_PADDING, FLIP, LEFT, TOP
from runner.data.sources.mask_file import IGNORED
from runner.devices import Device

# The columns that `SampleTransform.draw` adds to the sampler's.
SEED, BOX, ROUNDS = FLIP + 1, slice(FLIP + 2, FLIP + 6), slice(FLIP + 6, None)


def _resize(images: Tensor, size: int) -> Tensor:
    """Resize as PIL does, since published pipelines use it: width, then height, rounding bytes each time."""
    are_bytes = images.dtype == torch.uint8
    for shape in ((images.shape[-2], size), (size, size)):
        if images.shape[-2:] != shape:
            shrinking = shape < images.shape[-2:]
            smooth = functional.interpolate(images.float(), shape, mode="bilinear", antialias=shrinking)
            images = smooth.add_(0.5).floor_() if are_bytes else smooth
    return images


def _join(images: Tensor, masks: Tensor | None) -> Tensor:
    return images if masks is None else torch.cat([images, masks.to(images.dtype)], dim=-3)


@dataclass(frozen=True)
class SampleTransform:
    """What a torchvision pipeline does to one image."""

    size: int
    mean: Tensor  # channels, 1, 1
    std: Tensor
    # The side to which an image is enlarged before a crop. Without it, the image is padded with black.
    resize: int | None = None
    # The value of a pixel at full brightness.
    white: int = 255
    has_masks: bool = False
    # In training, in this order. `least_area` is the smallest share of the image that a resized crop keeps.
    own: OwnTransform | None = None
    least_area: float | None = None
    randaugment: RandAugment | None = None
    rounds: int = 0

    @property
    def margin(self) -> int:
        return self.resize - self.size if self.resize else 2 * CROP_PADDING

    @property
    def draws_more(self) -> bool:
        """Whether it needs more of chance than the sampler's crops and flips."""
        return bool(self.own or self.least_area or self.randaugment)

    def draw(self, random: np.random.Generator, count: int) -> np.ndarray:
        seeds, choices = random.integers(2**32, size=(count, 1)), random.spawn(1)[0]
        boxes = np.zeros((count, 4), np.int64)
        if self.least_area:
            boxes = draw_boxes(random, count, self.resize or self.size, self.least_area)
        return np.hstack([seeds, boxes, choices.integers(CHOICES, size=(count, self.rounds))])

    def apart(self, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        return (pixels[..., :-1, :, :], pixels[..., -1:, :, :]) if self.has_masks else (pixels, None)

    def resized(self, pixels: Tensor) -> Tensor:
        side = self.resize or self.size
        if pixels.shape[-2:] == (side, side):
            return pixels
        images, masks = self.apart(pixels)
        if masks is not None:
            masks = functional.interpolate(masks.float(), (side, side), mode="nearest-exact")
        return _join(_resize(images, side), masks)

    def frame(self, images: Tensor, augmenting: bool) -> Tensor:
        """Resize to `size`, plus `margin` if a random crop follows."""
        images = self.resized(images)
        if not augmenting:
            centre = slice(self.margin // 2, self.margin // 2 + self.size)
            return images[..., centre, centre] if self.resize else images
        if self.resize:
            return images
        images, masks = self.apart(images)
        border = [CROP_PADDING] * 4
        masks = None if masks is None else functional.pad(masks, border, value=IGNORED)
        return _join(functional.pad(images, border), masks)

    def resized_crop_and_flip(self, pixels: Tensor, rows: Tensor, are_bytes: bool) -> Tensor:
        images, masks = self.apart(self.resized(pixels))
        images = crop_smoothly(images, rows[:, BOX], self.size)
        masks = None if masks is None else crop_masks(masks, rows[:, BOX], self.size)
        cropped = _join(images.round_() if are_bytes else images, masks)
        return cropped.flip(-1).where(rows[:, FLIP, None, None, None] > 0, cropped)

    def randaugmented(self, pixels: Tensor, rows: Tensor, are_bytes: bool) -> Tensor:
        assert self.randaugment is not None
        images, masks = self.apart(pixels)
        images, masks = self.randaugment(images * (255 / self.white), masks, rows[:, ROUNDS], are_bytes)
        return _join(images.mul_(self.white / 255), masks)

    def __call__(self, pixels: Tensor, row: Sequence[int]) -> Tensor:
        are_bytes = pixels.dtype == torch.uint8
        if len(row) == 1:
            images = self.frame(pixels[None], augmenting=False)
        else:
            images = self._augmented(pixels[None], row, are_bytes)
        image, mask = self.apart(images[0])
        return _join((image / self.white - self.mean) / self.std, mask)

    def _augmented(self, images: Tensor, row: Sequence[int], are_bytes: bool) -> Tensor:
        if self.own:
            images = _join(*self.own(*self.apart(self.resized(images)[0].to(images.dtype)), row[SEED]))[None]
        if self.least_area:
            images = self.resized_crop_and_flip(images, torch.tensor([row]), are_bytes)
        else:
            if not (self.own and self.resize and images.shape[-1] == self.size):  # Or it has cropped them.
                images = self.frame(images, augmenting=True)
                images = images[..., row[TOP] : row[TOP] + self.size, row[LEFT] : row[LEFT] + self.size]
            images = images.flip(-1) if row[FLIP] else images
        return self.randaugmented(images, torch.tensor([row]), are_bytes) if self.randaugment else images


class BatchTransform:
    """Applies a SampleTransform to a whole batch in a few kernels, without synchronising the device."""

    def __init__(self, sample: SampleTransform, device: Device) -> None:
        self._sample = replace(sample, randaugment=sample.randaugment and sample.randaugment.to(device.torch))
        self._device = device
        self._scale = (1 / (sample.white * sample.std)).to(device.torch)
        self._shift = (-sample.mean / sample.std).to(device.torch)
        forwards = torch.arange(sample.size)
        self._columns = torch.stack([forwards, forwards.flip(0)]).to(device.torch)

    def __call__(self, pixels: Tensor, rows: Tensor, layout: torch.memory_format) -> Tensor:
        sample = self._sample
        pixels = (
            self._augmented(pixels, rows) if rows.shape[1] > 1 else sample.frame(pixels, augmenting=False)
        )
        images, masks = sample.apart(pixels)
        if images.shape[1] < len(self._scale):  # Grey images, for a model pretrained on colour.
            images = images.repeat(1, len(self._scale), 1, 1)
        return _join(self._device.normalise(images, self._scale, self._shift, layout), masks)

    def _augmented(self, pixels: Tensor, rows: Tensor) -> Tensor:
        sample, are_bytes = self._sample, pixels.dtype == torch.uint8
        if sample.least_area:
            images = sample.resized_crop_and_flip(pixels, rows, are_bytes)
        else:
            images = self._crop_and_flip(sample.frame(pixels, augmenting=True), rows)
        return sample.randaugmented(images, rows, are_bytes) if sample.randaugment else images

    def _crop_and_flip(self, images: Tensor, rows: Tensor) -> Tensor:
        (count, channels, _, width), size = images.shape, self._sample.size
        ys = rows[:, TOP, None] + self._columns[0]
        xs = rows[:, LEFT, None] + self._columns.index_select(0, rows[:, FLIP])
        places = torch.add(xs[:, None, :], ys[:, :, None], alpha=width).reshape(count, 1, -1)
        return images.flatten(2).gather(2, places.expand(-1, channels, -1)).view(count, channels, size, size)
