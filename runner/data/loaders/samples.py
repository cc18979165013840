"""Turning the samples of a user's Dataset into tensors, and seeding the generators that it draws from."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from runner.data.sources.arrays import channels_first
from runner.data.sources.bit_depth import BitDepth, ValueRange
from runner.data.sources.image_file import deep_values, to_pixels
from runner.errors import RequestError

_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
_MAX_CHANNELS = 4


@contextmanager
def keeping_generators() -> Iterator[None]:
    """Restore the global generators afterwards, since dropout draws from them."""
    python, numpy, pytorch = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(pytorch)


def seed_generators(seed: int) -> None:
    # All three are Mersenne Twisters, and would draw alike from one seed.
    random.seed(seed)
    np.random.seed((seed + 1) % 2**32)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would seed the GPU too


def pair(sample: object, index: int) -> tuple[Any, int | str]:
    """The input as it is, and the label as a number or a name."""
    if not isinstance(sample, tuple | list) or len(sample) != 2:
        size = f" of {len(sample)}" if isinstance(sample, tuple | list) else ""
        raise RequestError(
            f"The dataset's sample {index} is a {type(sample).__name__}{size}. "
            "Return a pair: input, label. Other samples need a task of your own."
        )
    inputs, label = sample
    if isinstance(label, Tensor | np.ndarray | np.generic) and np.prod(label.shape) == 1:
        label = label.item()
    if isinstance(label, str):
        return inputs, label
    if isinstance(label, int | float) and label >= 0 and label % 1 == 0:
        return inputs, int(label)
    if isinstance(label, int) and label < 0:
        raise RequestError(
            f"The dataset's sample {index} has the label {label}. Classes are numbered from 0. "
            "If it is a placeholder for a missing label, leave such samples out."
        )
    shown = f"of shape {tuple(label.shape)}" if hasattr(label, "shape") else repr(label)[:40]
    raise RequestError(
        f"The dataset's sample {index} has the label {shown}. "
        "Return one class: a number from 0, or a name. "
        "For amounts, use task=regression, and for a 0 or 1 for each label, task=multilabel."
    )


@dataclass(frozen=True)
class Converter:
    # The channels to which PIL images are converted. Arrays keep their own.
    channels: int
    # The side to which images are cropped and resized; None leaves them.
    side: int | None = None
    # For images of more than 8 bits, which become floats from 0 to 255.
    depth: BitDepth | None = None

    @classmethod
    def like(cls, inputs: Sequence[object]) -> "Converter":
        channels = 1 if all(getattr(each, "mode", None) in _GREY_MODES for each in inputs) else 3
        ranges = [ValueRange.of(values) for values in map(_deep_values, inputs) if values is not None]
        # Always floats, which also hold a later image that is brighter than these.
        return cls(channels, depth=BitDepth(BitDepth.fitting(ranges).white, "float32") if ranges else None)

    def __call__(self, inputs: object) -> Tensor:
        depth = self.depth or BitDepth()
        if isinstance(inputs, Image.Image):
            channels = self.channels if inputs.mode in _GREY_MODES else 3
            return torch.from_numpy(to_pixels(inputs, self.side, channels, "crop", depth).copy())
        if (values := _deep_values(inputs)) is None:
            tensor = _to_tensor(inputs)
        else:
            pixels = depth.cast(depth.rescale(values))
            tensor = torch.from_numpy(channels_first(pixels[None])[0] if pixels.ndim < 4 else pixels)
        return tensor if self.side is None or not is_image(tensor) else _fit(tensor, self.side)


def _deep_values(inputs: object) -> np.ndarray | None:
    if isinstance(inputs, Image.Image):
        return deep_values(inputs)
    return (
        inputs if isinstance(inputs, np.ndarray) and inputs.dtype == np.uint16 and inputs.ndim > 1 else None
    )


def is_image(tensor: Tensor) -> bool:
    return tensor.ndim == 3 and (
        tensor.dtype == torch.uint8 or (tensor.is_floating_point() and len(tensor) <= _MAX_CHANNELS)
    )


def _to_tensor(inputs: object) -> Tensor:
    if isinstance(inputs, Tensor):
        tensor, may_end_in_channels = inputs.detach().as_subclass(Tensor), False
    else:
        try:
            tensor, may_end_in_channels = torch.from_numpy(np.array(inputs, order="C")), True
        except (TypeError, ValueError, RuntimeError):
            raise RequestError(
                f"The dataset's input is a {type(inputs).__name__}. Return one tensor, array or PIL image."
            ) from None
    if tensor.dtype == torch.uint8 and tensor.ndim in (2, 3):
        return torch.from_numpy(channels_first(tensor.cpu().numpy()[None])[0])
    if may_end_in_channels and tensor.ndim == 3 and tensor.shape[2] <= _MAX_CHANNELS < len(tensor):
        tensor = tensor.permute(2, 0, 1)
    # Whole numbers may be what an embedding looks up. MPS has no float64.
    return tensor if tensor.dtype in (torch.int32, torch.int64) else tensor.float()


def _fit(image: Tensor, side: int) -> Tensor:
    """Crop to the middle square, and resize it to `side` pixels."""
    height, width = image.shape[1:]
    short = min(height, width)
    image = image.narrow(1, (height - short) // 2, short).narrow(2, (width - short) // 2, short)
    if short == side:
        return image
    return functional.interpolate(image[None], (side, side), mode="bilinear", antialias=True)[0]
