"""Bringing images of more than 8 bits to the scale of bytes, 0 to 255, without merging any two levels."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from runner.errors import warn

# Cameras and scanners store 8, 10, 12 or 14 bits in 16, and files rarely say which.
_WHITES = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))
# A standard deviation, on a scale of 0 to 1. Photographs have about 0.25.
_MIN_CONTRAST = 0.02


@dataclass(frozen=True)
class ValueRange:
    """What one image uses of its type: whole numbers up to 65535, or floats from 0 to 1."""

    brightest: int  # 0 for floats, whose white is always 1
    is_widened_bytes: bool  # as `byte * 257` or `byte / 255` is

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        if values.dtype.kind == "f":
            return cls(0, are_whole(values * np.float32(255)))
        return cls(int(values.max()), not (values % 257).any())


@dataclass(frozen=True)
class BitDepth:
    """How the deep images of one dataset are scaled. One scale serves all, as brightness is information."""

    white: int = 65535
    # Bytes where they lose nothing, and float32 otherwise.
    dtype: str = "uint8"

    @classmethod
    def fitting(cls, ranges: Iterable[ValueRange]) -> Self:
        ranges = list(ranges)
        if all(each.is_widened_bytes for each in ranges):
            return cls()
        brightest = max(each.brightest for each in ranges)
        white = next(white for white in _WHITES if white >= brightest)
        has_fine_floats = any(not (each.brightest or each.is_widened_bytes) for each in ranges)
        return cls(white, "uint8" if white == 255 and not has_fine_floats else "float32")

    def describe(self) -> Iterator[str]:
        if self.white < _WHITES[-1]:
            bits = self.white.bit_length()
            yield f"The 16-bit images use only {bits} bits, so {self.white} is taken as white."

    def rescale(self, values: np.ndarray) -> np.ndarray:
        white = 1 if values.dtype.kind == "f" else self.white
        return values.astype(np.float32) * np.float32(255) / np.float32(white)

    def cast(self, pixels: np.ndarray) -> np.ndarray:
        return (np.rint(pixels) if self.dtype == "uint8" else pixels).astype(self.dtype)


def warn_of_low_contrast(pixels: np.ndarray) -> None:
    """Thermal and medical images often use a narrow band of their range, and then look flat to a model."""
    mean, std = float(pixels.mean(dtype=np.float64)) / 255, float(pixels.std(dtype=np.float64)) / 255
    if 0 < std < _MIN_CONTRAST:
        warn(
            "The images use so little of their range that they look almost flat. "
            f"dataset.mean={mean:.6g} dataset.std={std:.3g} would spread them out."
        )


def are_whole(values: np.ndarray) -> bool:
    """Whether these floats are whole numbers, but for rounding errors."""
    return bool(np.abs(values - np.rint(values)).max() < 1e-3)
