"""Resize, crop, flip and normalise: for one sample on the CPU, or for a batch on the device."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from runner.training.data.order import CROP_PADDING, FLIP, LEFT, TOP
from runner.training.devices import Device


def _resize(images: Tensor, size: int) -> Tensor:
    if images.shape[-2:] == (size, size):
        return images
    shrinking = size < max(images.shape[-2:])
    return functional.interpolate(images.float(), size=(size, size), mode="bilinear", antialias=shrinking)


@dataclass(frozen=True)
class SampleTransform:
    """What a torchvision pipeline does to one image."""

    size: int
    mean: Tensor  # channels, 1, 1
    std: Tensor

    def __call__(self, pixels: Tensor, row: Sequence[int]) -> Tensor:
        image = _resize(pixels.unsqueeze(0), self.size)[0].float().div(255)
        if len(row) > 1:
            padded = functional.pad(image, [CROP_PADDING] * 4)
            image = padded[:, row[TOP] : row[TOP] + self.size, row[LEFT] : row[LEFT] + self.size]
            if row[FLIP]:
                image = image.flip(-1)
        return (image - self.mean) / self.std


class BatchTransform:
    """The same in a few kernels for a whole batch, with nothing read back from the device."""

    def __init__(self, sample: SampleTransform, device: Device) -> None:
        self._size = sample.size
        self._device = device
        self._scale = (1 / (255 * sample.std)).to(device.torch)
        self._shift = (-sample.mean / sample.std).to(device.torch)
        forwards = torch.arange(sample.size)
        self._columns = torch.stack([forwards, forwards.flip(0)]).to(device.torch)

    def __call__(self, pixels: Tensor, rows: Tensor, layout: torch.memory_format) -> Tensor:
        images = _resize(pixels, self._size)
        if rows.shape[1] > 1:
            images = self._crop_and_flip(images, rows)
        return self._device.normalise(images, self._scale, self._shift, layout)

    def _crop_and_flip(self, images: Tensor, rows: Tensor) -> Tensor:
        padded = functional.pad(images, [CROP_PADDING] * 4)
        count, channels, _, width = padded.shape
        ys = rows[:, TOP, None] + self._columns[0]
        xs = rows[:, LEFT, None] + self._columns.index_select(0, rows[:, FLIP])
        places = torch.add(xs[:, None, :], ys[:, :, None], alpha=width).view(count, 1, -1)
        return padded.flatten(2).gather(2, places.expand(-1, channels, -1)).view(images.shape)
