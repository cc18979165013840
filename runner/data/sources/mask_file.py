"""Reading the values of a mask's file, and writing a predicted mask in the same values."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from runner.common.text import some_of
from runner.data.sources.image_file import UnreadableError, padded_box, reading
from runner.records.targets import MaskEncoding, MaskInfo, TargetInfo

# The class number of a pixel that is neither learned nor scored. The real classes are below it.
IGNORED = 255
GREY = 0x010101  # A grey value times this is its colour, as 0xRRGGBB.
_MAX_VALUES = 4096


@dataclass(frozen=True)
class MaskSurvey:
    """What one file holds."""

    size: tuple[int, int]
    encoding: MaskEncoding
    # The colour of each value that occurs, as 0xRRGGBB.
    colours: dict[int, int]
    # The values that fill 2x2 pixels somewhere. Those that come from smoothing an edge hardly ever do.
    solid: set[int]


def survey_mask(file: Path, threshold: int | None) -> MaskSurvey:
    values, encoding, palette = _read(file, threshold)
    found = _distinct(values)
    if len(found) > _MAX_VALUES:
        raise UnreadableError(f"it has {len(found):,} different values, as a photo would")
    corner = values[:-1, :-1]
    is_solid = (corner == values[1:, :-1]) & (corner == values[:-1, 1:]) & (corner == values[1:, 1:])
    colours = _as_colours(np.array(found), encoding, palette).tolist()
    size = values.shape[1], values.shape[0]
    return MaskSurvey(
        size, encoding, dict(zip(found, colours, strict=True)), set(_distinct(corner[is_solid]))
    )


def read_classes(file: Path, masks: MaskInfo, threshold: int | None) -> np.ndarray:
    """Each pixel's class number. The encoding is the whole dataset's, and need not be this file's."""
    values, own, palette = _read(file, threshold)
    if masks.encoding != own and (masks.encoding, own) != ("palette", "grey"):
        colours = _as_colours(values, own, palette)
        if masks.encoding == "palette" or (masks.encoding == "grey" and (colours % GREY).any()):
            raise UnreadableError(f"it is in colour, where the other masks are {masks.encoding} images")
        values = colours if masks.encoding == "colour" else colours // GREY
    if unknown := [value for value in _distinct(values) if value not in masks.values + masks.ignored]:
        shown = some_of([spell_value(value, masks.encoding) for value in unknown])
        raise UnreadableError(f"it has values that are no class of the model's: {shown}")
    known = np.array(masks.values)
    numbers = np.searchsorted(known, values).clip(max=len(known) - 1)
    classes: np.ndarray = np.where(known[numbers] == values, numbers, IGNORED).astype(np.uint8)
    return classes


def spell_value(value: int, encoding: MaskEncoding) -> str:
    return f"#{value:06x}" if encoding == "colour" else str(value)


def fit_mask(classes: np.ndarray, side: int, fit: str) -> np.ndarray:
    """Square, as its image is made. Each pixel takes the class of the nearest, and padding is ignored."""
    left, top, width, height = padded_box(classes.shape[::-1], side) if fit == "pad" else (0, 0, side, side)
    square = np.full((side, side), IGNORED, np.uint8)
    square[top : top + height, left : left + width] = _resize(classes, width, height)
    return square


def restore_mask(classes: np.ndarray, info: TargetInfo, size: tuple[int, int], fit: str) -> Image.Image:
    """The reverse of reading: from predicted class numbers to a mask like the dataset's own, of this size."""
    if fit == "pad":
        left, top, width, height = padded_box(size, len(classes))
        classes = classes[top : top + height, left : left + width]
    assert info.masks is not None
    known, encoding = np.array(info.masks.values), info.masks.encoding
    values = known[_resize(classes, *size)]
    if encoding == "colour":
        return Image.fromarray(as_rgb(values))
    image = Image.fromarray(values.astype(np.uint8 if known.max() < 256 else np.uint16))
    if encoding == "palette":
        palette = np.zeros(256, np.int64)
        palette[known] = info.masks.colours
        image.putpalette(as_rgb(palette).tobytes())
    return image


def as_rgb(colours: np.ndarray) -> np.ndarray:
    return np.asarray(colours[..., None] >> np.array([16, 8, 0]) & 255, np.uint8)


def _read(file: Path, threshold: int | None) -> tuple[np.ndarray, MaskEncoding, np.ndarray]:
    """The values, what they are, and the palette's colours."""
    palette = np.zeros(256, np.int64)
    with reading(file) as opened:
        if opened.format in ("JPEG", "MPO") and threshold is None:
            raise UnreadableError(
                "it is a JPEG, which changes values; save it as PNG or, for two classes, "
                "add dataset.threshold=128"
            )
        image = ImageOps.exif_transpose(opened)
        if image.mode == "P" and threshold is None:
            colours = _packed(np.array(image.getpalette() or []).reshape(-1, 3))
            palette[: len(colours)] = colours
            return np.asarray(image), "palette", palette
        if "A" in image.getbands() and np.asarray(image.getchannel("A")).min() < 255:
            raise UnreadableError("it has transparent pixels; give them a value or a colour of their own")
        is_deep = image.mode.startswith("I") or image.mode == "F"
        if not is_deep and image.mode not in ("1", "L", "LA") and threshold is None:
            return _packed(np.asarray(image.convert("RGB"))), "colour", palette
        values = np.asarray(image if is_deep else image.convert("L"))
    if threshold is not None:
        return (values >= threshold) * np.uint8(255), "grey", palette
    if is_deep and ((values % 1).any() or not 0 <= values.min() <= values.max() <= 65535):
        raise UnreadableError("its values are not whole numbers from 0 to 65535")
    return values.astype(np.uint16) if is_deep else values, "grey", palette


def _packed(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(rgb.astype(np.int32), -1, 0)
    colours: np.ndarray = red << 16 | green << 8 | blue
    return colours


def _as_colours(values: np.ndarray, encoding: MaskEncoding, palette: np.ndarray) -> np.ndarray:
    if encoding == "palette":
        return palette.take(values)
    return values.astype(np.int64) * (GREY if encoding == "grey" else 1)


def _distinct(values: np.ndarray) -> list[int]:
    """Masks are long runs of one value, so only the runs' starts need sorting."""
    flat = values.ravel()
    return list(map(int, np.unique(np.concatenate([flat[:1], flat[1:][flat[1:] != flat[:-1]]]))))


def _resize(classes: np.ndarray, width: int, height: int) -> np.ndarray:
    image = Image.fromarray(np.ascontiguousarray(classes, np.uint8))
    return np.asarray(image.resize((width, height), Image.Resampling.NEAREST))
