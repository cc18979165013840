"""From one input as users have it to the tensor that the model takes, through the steps of training."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from runner.data.input_formats import build_transform
from runner.data.loaders.samples import Converter
from runner.data.loaders.transforms import BatchTransform
from runner.data.sources.arrays import channels_first
from runner.data.sources.bit_depth import BitDepth
from runner.data.sources.image_file import inspect_upright, read_image, to_pixels
from runner.devices import Device
from runner.records.preprocessing import Decoding, Preprocessing

# A sampler's row with no crop or flip.
_UNAUGMENTED = torch.zeros(1, dtype=torch.int64)
_MAX_CHANNELS = 4


class UnfitError(Exception):
    """The input is not what the model takes. The message says why, and does not name it."""


class Preparer:
    def __init__(self, record: Preprocessing, batching: Device | None) -> None:
        """`batching` is the CPU if training transformed whole batches, which rounds differently."""
        self._format, self._shape = record.inputs, record.input_shape
        self._transform = record.inputs.transform and build_transform(record.inputs.transform)
        self._batched = self._transform and batching and BatchTransform(self._transform, batching)
        self._dtype: torch.dtype = getattr(torch, record.inputs.dtype)

    def is_single(self, array: np.ndarray | Tensor) -> bool:
        """Whether this array is one input, and not several along its first dimension."""
        shape = self._format.given_shape or self._shape
        if self._format.kind == "images" and array.ndim == 3 and shape[0] == 1:
            return array.shape[0] == 1 or array.shape[2] <= _MAX_CHANNELS  # Or else it is many grey images.
        return array.ndim <= len(shape)

    def __call__(self, given: Any) -> Tensor:
        sample = self._sample(given)
        if self._batched:
            return self._batched(sample[None].clone(), _UNAUGMENTED[None], torch.contiguous_format)[0]
        if self._transform:
            return self._transform(sample, _UNAUGMENTED.tolist())
        takes_any_size = self._format.conversion and sample.ndim == 3 and sample.shape[0] == self._shape[0]
        if self._shape in (sample.shape, (1, *sample.shape)):
            sample = sample.reshape(self._shape)
        elif not takes_any_size:
            raise UnfitError(f"it has the shape {tuple(sample.shape)}, and the model takes {self._shape}")
        if sample.is_floating_point() and not self._dtype.is_floating_point and (sample % 1).any():
            raise UnfitError("it has fractions, and the model takes whole numbers")
        return sample.to(self._dtype)

    def _sample(self, given: Any) -> Tensor:
        decoding, conversion = self._format.decoding, self._format.conversion
        if isinstance(given, str | os.PathLike | Image.Image):
            if decoding is None:
                raise UnfitError(
                    f"the model was trained on arrays of shape {self._shape}, and how they were made from "
                    "images is not stored. Give such arrays, in an .npz file or from Python"
                )
            return torch.from_numpy(_decode(given, decoding).copy())
        values = _as_numbers(given)
        if decoding and not (conversion and values.dtype == np.uint8):
            sample = torch.from_numpy(self._pixels(values, decoding).copy())
        elif self._format.kind == "images" and not decoding and values.ndim in (2, 3):
            sample = torch.from_numpy(channels_first(values[None])[0].copy())
        else:
            sample = torch.from_numpy(values.copy())
        if conversion:
            # It takes a tensor's channels to come first, but looks for those of an array.
            is_array = self._format.kind == "arrays" and not isinstance(given, Tensor)
            sample = Converter(conversion.channels, conversion.side)(values if is_array else sample)
        if self._transform and (sample.ndim != 3 or len(sample) not in (1, self._shape[0])):
            raise UnfitError(f"it has the shape {values.shape}, and the model takes images of {self._shape}")
        return sample

    def _pixels(self, values: np.ndarray, decoding: Decoding) -> np.ndarray:
        if values.ndim not in (2, 3):
            raise UnfitError(f"it has the shape {values.shape}, which is not an image's")
        white = self._white(values, decoding)
        if values.min() < 0 or values.max() > white:
            raise UnfitError(
                f"its values run from {values.min():.3g} to {values.max():.3g}, and pixels of that type from "
                f"0 to {white}. Give the image as it was before any normalisation"
            )
        depth = BitDepth(white, decoding.dtype)
        pixels: np.ndarray = channels_first(depth.cast(values * np.float64(255 / white))[None])[0]
        if len(pixels) == decoding.channels and (
            not decoding.side or set(pixels.shape[1:]) == {decoding.side}
        ):
            return pixels
        if pixels.dtype == np.uint8 and len(pixels) <= _MAX_CHANNELS and decoding.channels in (1, 3):
            last = pixels.transpose(1, 2, 0)
            return _decode(Image.fromarray(last[..., 0] if len(pixels) == 1 else last), decoding)
        if len(pixels) != decoding.channels:
            raise UnfitError(f"it has {len(pixels)} channels, and the model takes {decoding.channels}")
        grey = decoding.model_copy(update={"channels": 1})
        return np.concatenate([_decode(Image.fromarray(band / np.float32(255)), grey) for band in pixels])

    def _white(self, values: np.ndarray, decoding: Decoding) -> int:
        """Bytes run to 255. Other types mean what they did in training's arrays, or else what is usual."""
        trained = self._format.array_white
        if values.dtype == np.uint8:
            return 255
        if values.dtype == np.uint16:
            return trained or decoding.white
        if values.dtype.kind == "f" and values.max() <= 1 and (values % 1).any():
            return 1
        return trained or (1 if values.dtype.kind in "fb" else 255)


def upright_size(image: Any) -> tuple[int, int]:
    """The width and height of an image in any form that `Preparer` takes."""
    if isinstance(image, str | os.PathLike):
        return inspect_upright(Path(image))[0]
    if isinstance(image, Image.Image):
        return ImageOps.exif_transpose(image).size
    *_, height, width = channels_first(_as_numbers(image)[None]).shape
    return width, height


def _decode(image: str | os.PathLike[str] | Image.Image, decoding: Decoding) -> np.ndarray:
    how: Any = decoding.side, decoding.channels, decoding.fit, BitDepth(decoding.white, decoding.dtype)
    return to_pixels(image, *how) if isinstance(image, Image.Image) else read_image(Path(image), *how)


def _as_numbers(given: Any) -> np.ndarray:
    if isinstance(given, Tensor):
        given = (given.float() if given.dtype == torch.bfloat16 else given).numpy(force=True)
    try:
        values = np.asarray(given)
    except ValueError:
        raise UnfitError("its rows differ in length") from None
    if values.dtype.kind not in "biuf" or not values.size:
        raise UnfitError(f"it is a {type(given).__name__}, and not an array of numbers")
    if not np.isfinite(values).all():
        raise UnfitError("it has NaN or infinity. Fill it in")
    return values.astype(values.dtype.newbyteorder("="), copy=False)
