"""Resize, crop, flip and normalise: for one sample on the CPU, or for a batch on the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from runner.data.loaders.sampler import CROP_PADDING, FLIP, LEFT, TOP
from runner.devices import Device


def _resize(images: Tensor, size: int) -> Tensor:
    """Resize as PIL does, since published pipelines use it: width, then height, rounding bytes each time."""
    are_bytes = images.dtype == torch.uint8
    for shape in ((images.shape[-2], size), (size, size)):
        if images.shape[-2:] != shape:
            shrinking = shape < images.shape[-2:]
            smooth = functional.interpolate(images.float(), shape, mode="bilinear", antialias=shrinking)
            images = smooth.add_(0.5).floor_() if are_bytes else smooth
    return images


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

    @property
    def margin(self) -> int:
        return self.resize - self.size if self.resize else 2 * CROP_PADDING

    def frame(self, images: Tensor, augmenting: bool) -> Tensor:
        """Resize to `size`, plus `margin` if a random crop follows."""
        images = _resize(images, self.resize or self.size)
        if augmenting:
            return images if self.resize else functional.pad(images, [CROP_PADDING] * 4)
        centre = slice(self.margin // 2, self.margin // 2 + self.size)
        return images[..., centre, centre] if self.resize else images

    def __call__(self, pixels: Tensor, row: Sequence[int]) -> Tensor:
        image = self.frame(pixels.unsqueeze(0), augmenting=len(row) > 1)[0]
        if len(row) > 1:
            image = image[:, row[TOP] : row[TOP] + self.size, row[LEFT] : row[LEFT] + self.size]
            if row[FLIP]:
                image = image.flip(-1)
        return (image / self.white - self.mean) / self.std


class BatchTransform:
    """Applies a SampleTransform to a whole batch in a few kernels, without synchronising the device."""

    def __init__(self, sample: SampleTransform, device: Device) -> None:
        self._sample = sample
        self._device = device
        self._scale = (1 / (sample.white * sample.std)).to(device.torch)
        self._shift = (-sample.mean / sample.std).to(device.torch)
        forwards = torch.arange(sample.size)
        self._columns = torch.stack([forwards, forwards.flip(0)]).to(device.torch)

    def __call__(self, pixels: Tensor, rows: Tensor, layout: torch.memory_format) -> Tensor:
        images = self._sample.frame(pixels, augmenting=rows.shape[1] > 1)
        if rows.shape[1] > 1:
            images = self._crop_and_flip(images, rows)
        if images.shape[1] < len(self._scale):  # Grey images, for a model pretrained on colour.
            images = images.repeat(1, len(self._scale), 1, 1)
        return self._device.normalise(images, self._scale, self._shift, layout)

    def _crop_and_flip(self, images: Tensor, rows: Tensor) -> Tensor:
        (count, channels, _, width), size = images.shape, self._sample.size
        ys = rows[:, TOP, None] + self._columns[0]
        xs = rows[:, LEFT, None] + self._columns.index_select(0, rows[:, FLIP])
        places = torch.add(xs[:, None, :], ys[:, :, None], alpha=width).reshape(count, 1, -1)
        return images.flatten(2).gather(2, places.expand(-1, channels, -1)).view(count, channels, size, size)
