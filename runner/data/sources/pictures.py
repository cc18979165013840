"""From an image file of any kind to the pixels that a person sees in a viewer."""

import importlib.util
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from runner.common.text import first_line

MAX_PIXELS = 178_956_970  # where Pillow itself stops
ENDINGS = {
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"),
}
# Not all that Pillow knows: it hands EPS to Ghostscript, which runs it as a program.
_FORMATS = ("JPEG", "PNG", "AVIF", "BMP", "GIF", "HEIF", "JPEG2000", "PPM", "TIFF", "WEBP")
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis", b"mif1", b"msf1")
_WHITE = (255, 255, 255, 255)


class UnreadableError(Exception):
    """Says why, in a few words."""


class NoImageError(UnreadableError):
    """Neither the file's name nor its content is an image's."""


@cache
def formats() -> tuple[str, ...]:
    """Those that can be read here."""
    if importlib.util.find_spec("pillow_heif"):
        importlib.import_module("pillow_heif").register_heif_opener()
    Image.init()
    return tuple(name for name in _FORMATS if name in Image.OPEN)


def short_side(file: Path) -> int:
    """From the header alone. 0 for a file that `read_picture` will explain."""
    try:
        with _open(file) as image:
            return min(image.size)
    except Exception:
        return 0


def read_picture(file: Path, size: int, channels: int, fit: str) -> np.ndarray:
    try:
        with _open(file) as image:
            return to_pixels(image, size, channels, fit)
    except (UnreadableError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise UnreadableError(f"it has more than {MAX_PIXELS:,} pixels; shrink it") from None
    except Exception as error:  # A damaged file raises whatever its bytes lead to.
        raise UnreadableError(getattr(error, "strerror", None) or first_line(error)) from None


def to_pixels(image: Image.Image, size: int | None, channels: int, fit: str = "crop") -> np.ndarray:
    """Bytes, channels first: upright, on white where it is transparent, and square if `size` is given."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, _WHITE), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    if size is not None and image.size != (size, size):
        image = _square(image, size, fit)
    return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


def _open(file: Path) -> Image.Image:
    named_as_image = file.suffix.lower() in ENDINGS
    if not file.is_file():
        raise (UnreadableError if named_as_image else NoImageError)("there is no such file")
    try:
        return Image.open(file, formats=formats())
    except UnidentifiedImageError:
        with file.open("rb") as opened:
            start = opened.read(12)
    if start[4:8] == b"ftyp" and start[8:] in _HEIC_BRANDS and "HEIF" not in formats():
        raise UnreadableError("it is HEIC, which needs the extra `heic`: pip install pillow-heif")
    why = "it is not an image, or is damaged" if start else "it is empty"
    raise (UnreadableError if named_as_image else NoImageError)(why)


def _to_8_bits(image: Image.Image) -> Image.Image:
    # Pillow's own conversion clips, which turns all but the darkest pixels white.
    values, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise UnreadableError(f"its values are not between 0 and {white}; save it with 8 or 16 bits")
    return Image.fromarray(np.rint(values * np.float32(255 / white)).astype(np.uint8))


def _square(image: Image.Image, size: int, fit: str) -> Image.Image:
    smooth = Image.Resampling.BILINEAR
    if fit == "crop":
        return ImageOps.fit(image, (size, size), smooth)
    if fit == "stretch":
        return image.resize((size, size), smooth)
    width, height = (max(1, round(side * size / max(image.size))) for side in image.size)
    square = Image.new(image.mode, (size, size))
    square.paste(image.resize((width, height), smooth), ((size - width) // 2, (size - height) // 2))
    return square
