"""Decoding an image file of any kind to the pixels that a person sees in a viewer."""

import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from runner.common.text import first_line
from runner.data.sources.bit_depth import BitDepth, ValueRange

MAX_PIXELS = 178_956_970  # Pillow's own limit
ENDINGS = {
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
}
# Other formats are left out on purpose: Pillow hands EPS to Ghostscript, which runs it as a program.
_FORMATS = ("JPEG", "PNG", "AVIF", "BMP", "GIF", "HEIF", "JPEG2000", "PPM", "TIFF", "WEBP")
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations
_WHITE = (255, 255, 255, 255)
_GREY_WEIGHTS = np.array([[0.299], [0.587], [0.114]], np.float32)  # as in Pillow's convert("L")
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class UnreadableError(Exception):
    """A file cannot be decoded. The message says why in a few words."""


class NotAnImageError(UnreadableError):
    """Neither the file's name nor its content is an image's."""


@dataclass(frozen=True)
class ImageInfo:
    size: tuple[int, int]
    has_more_frames: bool
    # None for an image of 8 bits, whose pixels are not read.
    values: ValueRange | None


@cache
def formats() -> tuple[str, ...]:
    """The formats that this installation can read."""
    if importlib.util.find_spec("pillow_heif"):
        importlib.import_module("pillow_heif").register_heif_opener()
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def inspect_image(file: Path) -> ImageInfo | None:
    """None for a file that cannot be read, which `read_image` will explain."""
    try:
        with _open(file) as image:
            # The further frames of a phone's JPEG (MPO) are only previews and depth maps.
            has_more_frames = image.format != "MPO" and getattr(image, "is_animated", False)
            values = deep_values(image, file)
            return ImageInfo(
                image.size, has_more_frames, None if values is None else ValueRange.of(values[..., :3])
            )
    except Exception:
        return None


def inspect_upright(file: Path) -> tuple[tuple[int, int], ValueRange | None]:
    """The width and height that a viewer shows, and `ImageInfo.values`."""
    with reading(file) as image:
        values, (width, height) = deep_values(image, file), image.size
        if values is not None:
            return (values.shape[1], values.shape[0]), ValueRange.of(values[..., :3])
        # Pillow has already turned the size of a TIFF file.
        is_sideways = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
        return (height, width) if is_sideways else (width, height), None


def read_image(file: Path, size: int, channels: int, fit: str, depth: BitDepth) -> np.ndarray:
    with reading(file) as image:
        return to_pixels(image, size, channels, fit, depth, file)


@contextmanager
def reading(file: Path) -> Iterator[ImageFile.ImageFile]:
    """Whatever goes wrong while the image is open becomes an UnreadableError."""
    try:
        with _open(file) as image:
            yield image
    except (UnreadableError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise UnreadableError(f"it has more than {MAX_PIXELS:,} pixels; shrink it") from None
    except Exception as error:  # Pillow raises many types for a damaged file.
        raise UnreadableError(getattr(error, "strerror", None) or first_line(error)) from None


def to_pixels(
    image: Image.Image, size: int | None, channels: int, fit: str, depth: BitDepth, file: Path | None = None
) -> np.ndarray:
    """Values from 0 to 255, channels first: upright, on a white background, and square if `size` is given."""
    values = deep_values(image, file)
    if values is None:
        image = ImageOps.exif_transpose(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, _WHITE), image.convert("RGBA"))
        image = _square(image.convert("L" if channels == 1 else "RGB"), size, fit)
        return np.atleast_3d(np.asarray(image, depth.dtype)).transpose(2, 0, 1)

    pixels = depth.rescale(values[..., :3])
    if values.shape[2] == 4:
        opacity = values[..., 3:] / np.float32(65535)
        pixels = pixels * opacity + 255 * (1 - opacity)
    if pixels.shape[2] > channels:
        pixels = pixels @ _GREY_WEIGHTS
    # Pillow has no colour mode of more than 8 bits, so each channel is resized as an image of its own.
    bands = [_square(Image.fromarray(band), size, fit) for band in depth.cast(pixels).transpose(2, 0, 1)]
    return np.stack([np.asarray(band) for band in bands] * (channels // len(bands)))


def deep_values(image: Image.Image, file: Path | None = None) -> np.ndarray | None:
    """The upright pixels (height, width, channels) of an image of more than 8 bits, or else None."""
    if image.mode.startswith("I") or image.mode == "F":
        values, white = np.asarray(ImageOps.exif_transpose(image)), 1 if image.mode == "F" else 65535
        if not (values.min() >= 0 and values.max() <= white):
            raise UnreadableError(f"its values are not between 0 and {white}; save it with 8 or 16 bits")
        return values[..., None]
    if file is None or image.format not in ("PNG", "TIFF"):
        return None
    return _colour_of_16_bits(image, file)


def _colour_of_16_bits(image: Image.Image, file: Path) -> np.ndarray | None:
    """Pillow keeps only the high byte of 16-bit colour. The other byte order gives the low one."""
    tiles: list[Any] = []
    for tile in getattr(image, "tile", ()):
        raw_mode, *options = [tile[3]] if isinstance(tile[3], str) else tile[3]
        if not re.fullmatch("RGB[AX]?;16[BLN]", raw_mode):
            return None
        arguments = (raw_mode[:-1] + _OTHER_BYTE_ORDER[raw_mode[-1]], *options)
        # Tiles are named tuples from Pillow 11 on.
        tiles.append(tile._replace(args=arguments) if hasattr(tile, "_replace") else (*tile[:3], arguments))
    if not tiles:
        return None
    with _open(file) as swapped:
        swapped.tile = tiles
        high, low = (np.asarray(ImageOps.exif_transpose(half), np.uint16) for half in (image, swapped))
    values: np.ndarray = high << 8 | low
    return values


def _open(file: Path) -> ImageFile.ImageFile:
    error_type = UnreadableError if file.suffix.lower() in ENDINGS else NotAnImageError
    if not file.is_file():
        raise error_type("there is no such file")
    try:
        return Image.open(file, formats=formats())
    except UnidentifiedImageError:
        with file.open("rb") as opened:
            start = opened.read(12)
    if start[4:8] == b"ftyp" and start[8:] in _HEIC_BRANDS and "HEIF" not in formats():
        raise UnreadableError("it is HEIC, which needs the extra `heic`: pip install pillow-heif")
    raise error_type("it is not an image, or is damaged" if start else "it is empty")


def _square(image: Image.Image, size: int | None, fit: str) -> Image.Image:
    if size is None or image.size == (size, size):
        return image
    bilinear = Image.Resampling.BILINEAR
    if fit == "crop":
        return ImageOps.fit(image, (size, size), bilinear)
    if fit == "stretch":
        return image.resize((size, size), bilinear)
    left, top, width, height = padded_box(image.size, size)
    square = Image.new(image.mode, (size, size))
    square.paste(image.resize((width, height), bilinear), (left, top))
    return square


def padded_box(size: tuple[int, ...], side: int) -> tuple[int, int, int, int]:
    """The left, top, width and height of an image that is padded to a square."""
    width, height = (max(1, round(own * side / max(size))) for own in size)
    return (side - width) // 2, (side - height) // 2, width, height
