"""The `transform` setting: a user's torchvision transform, applied to one image at a time."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from runner.common.text import first_line
from runner.data.loaders.samples import keeping_generators, seed_generators
from runner.errors import RequestError
from runner.spec import Component, factories

# Normalising puts about half of the values outside 0 to 1. Erasing with noise puts far fewer there.
_MAX_SHARE_OUTSIDE = 0.25


@dataclass
class OwnTransform:
    settings: Component
    # The sides that it may return, the first of which it is given.
    sides: tuple[int, ...]
    white: int
    _takes_pil: bool = False
    _function: Callable[..., Any] | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_function": None}  # A worker builds its own, so it need not be picklable.

    def check(self, channels: int, has_masks: bool) -> None:
        """Try it on noise, so that a mistake is explained here and not in a worker."""
        shape, random = (channels, self.sides[0], self.sides[0]), torch.Generator().manual_seed(0)
        noise = torch.rand(shape, generator=random)
        pixels = (noise * 255).byte() if self.white == 255 else noise
        mask = torch.zeros(1, *shape[1:], dtype=torch.uint8) if has_masks else None
        self._built()
        try:
            image, _ = self._call(pixels, mask, 0)
        except TypeError as error:
            if has_masks:
                raise RequestError(
                    f"The transform cannot take an image with its mask: {first_line(error).rstrip('.')}. Use "
                    "torchvision.transforms.v2, or a function that takes and returns both."
                ) from error
            self._takes_pil = True  # As ToTensor insists.
            image, _ = self._call(pixels, mask, 0)
        is_outside = (image < 0) | (image > 1)
        if self.white == 255 and image.is_floating_point() and is_outside.float().mean() > _MAX_SHARE_OUTSIDE:
            raise RequestError(
                "The transform returns values outside 0 to 1, and validation images would not get them. Take "
                "Normalize out, and set dataset.mean and dataset.std instead."
            )

    def __call__(self, pixels: Tensor, mask: Tensor | None, seed: int) -> tuple[Tensor, Tensor | None]:
        """Torchvision takes bytes, or floats from 0 to 1. The result is on the scale of `pixels`."""
        image, mask = self._call(pixels / self.white if pixels.is_floating_point() else pixels, mask, seed)
        return image * (self.white if image.is_floating_point() else self.white / 255), mask

    def _call(self, pixels: Tensor, mask: Tensor | None, seed: int) -> tuple[Tensor, Tensor | None]:
        from torchvision import tv_tensors
        from torchvision.transforms.v2 import functional as vision

        # Copies, since it may work in place.
        given = vision.to_pil_image(pixels) if self._takes_pil else pixels.clone()
        with keeping_generators():
            seed_generators(seed)
            if mask is None:
                image = self._built()(given)
            else:
                made = self._built()(tv_tensors.Image(given), tv_tensors.Mask(mask.clone()))
                if not (isinstance(made, tuple | list) and len(made) == 2):
                    raise factories.wrong_kind(self.settings, made, "an image and its mask")
                image, mask = made[0], made[1].as_subclass(Tensor)
        image = vision.pil_to_tensor(image) if isinstance(image, Image.Image) else image
        if not isinstance(image, Tensor):
            raise factories.wrong_kind(self.settings, image, "an image")
        if image.ndim == 3 and len(image) == 1:  # Grayscale returns one channel.
            image = image.expand(len(pixels), -1, -1)
        shapes = [(len(pixels), side, side) for side in self.sides]
        if image.shape not in shapes or (mask is not None and mask.shape != (1, *image.shape[1:])):
            raise RequestError(
                f"The transform returned shape {tuple(image.shape)}, where {shapes[-1]} is needed. "
                "Make its size and dataset.size agree, and crop only once."
            )
        return image.as_subclass(Tensor), mask

    def _built(self) -> Callable[..., Any]:
        if self._function is None:
            with keeping_generators():
                factory = factories.offer(factories.resolve(self.settings), size=self.sides[-1])
                # A function that still lacks its image is the transform itself. Anything else builds it.
                is_built = not inspect.isclass(factory.func) and factories.lacking(factory)
                self._function = factory if is_built else factories.call(self.settings, factory)
            if not callable(self._function):
                raise factories.wrong_kind(self.settings, self._function, "something to call with an image")
        return self._function
