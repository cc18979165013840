"""dataset=npz: NumPy arrays of images or other numbers, with their labels."""

import math
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from runner.common.text import format_bytes, some_of
from runner.data.sources.array_labels import read_labels, with_names
from runner.data.sources.bit_depth import BitDepth, ValueRange, are_whole
from runner.data.sources.cache import Cache
from runner.data.sources.image_file import MAX_PIXELS
from runner.data.sources.labelled import PARTS, Labelled
from runner.data.sources.npz_file import StoredArray, opened_npz
from runner.errors import RequestError, warn
from runner.spec.task_traits import Wanted

MAX_BYTES = 10**12  # all arrays together, unpacked
_NAMES = {
    "inputs": ("x", "images", "image", "imgs", "data", "inputs", "features", "arr_0"),
    "labels": ("y", "labels", "label", "targets", "target", "arr_1"),
}
CLASS_NAMES = ("classes", "class_names", "target_names")
_MIN_IMAGE_SIDE = 16
# Above this, float32 cannot hold every whole number.
MAX_EXACT_FLOAT = 2**24


def read_npz(
    path: Path,
    cache: Cache,
    inputs_key: str | None = None,
    labels_key: str | None = None,
    images: bool | None = None,
    size: int | None = None,
    wanted: Wanted = "auto",
) -> Labelled:
    """`images` says whether the samples are images. If it is None, their shape or a given `size` decides."""
    with opened_npz(path) as (archive, keys):
        chosen = {"inputs": inputs_key, "labels": labels_key}
        return _read(path, archive, keys, cache, chosen, images, size, wanted)


def channels_first(images: np.ndarray) -> np.ndarray:
    """A batch of images as (samples, channels, height, width)."""
    if images.ndim == 3:
        return images[:, None]
    _, first, middle, last = images.shape
    # The channels are the shorter of the outer dimensions, unless the sample is a stack of squares.
    is_stack = middle == last > 4
    return images.transpose(0, 3, 1, 2) if last < first and not is_stack else images


def _read(
    path: Path,
    archive: zipfile.ZipFile,
    keys: list[str],
    cache: Cache,
    chosen: dict[str, str | None],
    images: bool | None,
    size: int | None,
    wanted: Wanted,
) -> Labelled:
    if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
        raise RequestError(
            f"{path} unpacks to more than the limit of {format_bytes(MAX_BYTES)}. Split it up."
        )
    inputs, labels = (
        {part: StoredArray.open(archive, key) for part, key in find_keys(path, keys, role, name).items()}
        for role, name in chosen.items()
    )
    _check(inputs, labels)
    inputs = {part: array for part, array in inputs.items() if part in labels}
    names_key = next((key for key in CLASS_NAMES if key in keys), None)
    numbers, target_info = read_labels([labels[part] for part in inputs], wanted)
    used = {array.key for array in (*inputs.values(), *labels.values())}
    if names_key and (named := with_names(numbers, target_info, StoredArray.open(archive, names_key))):
        (numbers, target_info), used = named, used | {names_key}
    if unused := [key for key in keys if key not in used]:
        warn(f"These arrays of {path.name} are not used: {some_of(unused)}.")

    arrays = list(inputs.values())
    shape = arrays[0].shape[1:]
    if images and len(shape) not in (2, 3):
        raise arrays[0].error(f"has samples of shape {shape}, not images. Leave out dataset.images")
    is_guess = images is None
    if is_guess:
        images = _look_like_images(arrays) or (len(shape) == 2 and size is not None)
    source = (str(path), [array.key for array in arrays], images, is_guess)

    def decode(facts: dict[str, Any]) -> Iterator[np.ndarray]:
        done, total = 0, sum(array.shape[0] for array in arrays)
        facts.update(warnings=[], are_images=images)
        chunks = _as_images(arrays, cache, facts, is_guess) if images else _as_stored(arrays, cache, facts)
        for chunk in chunks:
            yield chunk
            cache.progress(done := done + len(chunk), total)

    samples = cache.get(source, [path], decode)
    rows = np.split(np.arange(len(numbers)), np.cumsum([array.shape[0] for array in arrays]))
    return Labelled(samples, numbers, target_info, dict(zip(inputs, rows, strict=False)))


def could_be_image(shape: tuple[int, ...]) -> bool:
    return len(shape) == 2 and min(shape) >= _MIN_IMAGE_SIDE


def _look_like_images(arrays: Sequence[StoredArray]) -> bool:
    """A matrix is a sequence of (time, features), unless it is square, or wide and holds pixels."""
    shape = arrays[0].shape[1:]
    if len(shape) != 2:
        return len(shape) == 3
    return shape[0] == shape[1] or (could_be_image(shape) and _pixel_scale(arrays) is not None)


def find_keys(path: Path, keys: list[str], role: str, name: str | None) -> dict[str, str]:
    """The key of each part's array. The part may be named first or last, as in `val_images` and `x_train`."""
    found: dict[str, str] = {}
    words = "|".join(sorted(PARTS, key=len, reverse=True))
    stems = re.escape(name) if name else "|".join(_NAMES[role])
    for key in keys:
        if match := re.fullmatch(rf"(?:({words})[_ -]?)?(?:{stems})(?:[_ -]?({words}))?", key, re.IGNORECASE):
            part = PARTS[(match[1] or match[2] or "train").lower()]
            if found.setdefault(part, key) != key:
                raise RequestError(
                    f"In {path}, the {role} could be '{found[part]}' or '{key}'. "
                    f"Choose with dataset.{role}_key=NAME."
                )
    if "train" not in found:
        raise RequestError(
            f"{path} has the arrays {some_of(keys, 12) or '(none)'}. "
            f"Say which holds the {role}: dataset.{role}_key=NAME."
        )
    return {part: found[part] for part in PARTS.values() if part in found}


def _check(inputs: dict[str, StoredArray], labels: dict[str, StoredArray]) -> None:
    first = inputs["train"]
    for part, array in labels.items():
        if part not in inputs or array.shape[0] != inputs[part].shape[0]:
            count = inputs[part].shape[0] if part in inputs else 0
            raise array.error(f"has {array.shape[0]:,} labels for {count:,} samples. Give one for each")
    for array in inputs.values():
        if array.dtype.kind not in "biuf" or len(array.shape) < 2:
            raise array.error(f"is {array.dtype} of shape {array.shape}. Give an array of numbers per sample")
        if (array.shape[1:], array.dtype.kind) != (first.shape[1:], first.dtype.kind):
            raise array.error(f"differs from '{first.key}' in shape or type. Save them alike")
        if math.prod(array.shape[1:]) > MAX_PIXELS:
            raise array.error(f"has more than {MAX_PIXELS:,} values in a sample. Shrink them")


def _as_stored(arrays: Sequence[StoredArray], cache: Cache, facts: dict[str, Any]) -> Iterator[np.ndarray]:
    """The samples in their own shape. Whole numbers stay whole, since they may be an embedding's indices."""
    if arrays[0].dtype.kind == "f":
        yield from _as_floats(arrays, cache, facts["warnings"])
        return
    # A signed type, because torch has few operations for the others.
    dtype = np.result_type(np.int16, *(array.dtype for array in arrays))
    dtype = dtype if dtype.kind == "i" else np.dtype(np.int64)
    cache.require_room(_count_values(arrays) * dtype.itemsize)
    for array in arrays:
        for chunk in array.chunks():
            if (largest := int(chunk.max())) > np.iinfo(dtype).max:
                raise array.error(f"has the value {largest}, which int64 cannot hold. Save smaller numbers")
            facts["largest"] = max(facts.get("largest", 0), largest, -int(chunk.min()))
            yield chunk.astype(dtype)


def _as_floats(arrays: Sequence[StoredArray], cache: Cache, notes: list[str]) -> Iterator[np.ndarray]:
    cache.require_room(_count_values(arrays) * 4)
    for array in arrays:
        first_row, rounded = 0, None
        for chunk in array.chunks():
            with np.errstate(over="ignore"):
                floats = chunk.astype(np.float32)
            if (odd := np.flatnonzero(~np.isfinite(floats).reshape(len(chunk), -1).all(1))).size:
                raise array.error(f"has NaN or infinity in row {first_row + odd[0]}. Fill it in, or drop it")
            if rounded is None and np.abs(floats).max() >= MAX_EXACT_FLOAT:
                rounded = next(iter(chunk[np.abs(floats - chunk) >= 1]), None)
            first_row += len(chunk)
            yield floats
        if rounded is not None:
            notes.append(
                f"'{array.key}' is converted to float32, which rounds values as large as {rounded:.0f} "
                "by 1 or more. Subtract an offset from such columns."
            )


def _as_images(
    arrays: Sequence[StoredArray], cache: Cache, facts: dict[str, Any], is_guess: bool
) -> Iterator[np.ndarray]:
    """Channels first: as pixels from 0 to 255 where the numbers are pixels, and otherwise as they are."""
    first, notes = arrays[0], facts["warnings"]
    shape = channels_first(np.empty((0, *first.shape[1:]))).shape[1:]
    white, dtype = _pixel_scale(arrays) or (None, "float32")
    if (
        is_guess
        and first.dtype != np.uint8
        and (white or shape != first.shape[1:] or first.dtype.kind != "f")
    ):
        values = f"scaled so that {white} is white, and normalised" if white else "as float32"
        notes.append(
            f"'{first.key}' is {first.dtype.name} of shape {first.shape}, and is read as images of shape "
            f"{shape}, {values}. dataset.images=false keeps it as it is, and true confirms this reading."
        )
    if white and shape[1] != shape[2]:
        notes.append(
            f"The images of '{first.key}' are stretched from {shape[1]}x{shape[2]} to a square. "
            "dataset.images=false keeps them as they are."
        )
    if white is None:
        yield from map(channels_first, _as_floats(arrays, cache, notes))
        return
    facts.update(are_pixels=True, white=white)
    cache.require_room(_count_values(arrays) * np.dtype(dtype).itemsize)
    for chunk in _chunks(arrays):
        if chunk.dtype != np.uint8 or white != 255:
            chunk = BitDepth(white, dtype).cast(chunk * np.float64(255 / white))
        yield channels_first(chunk)


def _pixel_scale(arrays: Sequence[StoredArray]) -> tuple[int, str] | None:
    """The value of white and the type that holds every level, or None if the numbers are not pixels."""
    if all(array.dtype == np.uint8 for array in arrays):
        return 255, "uint8"
    for white in (1, 255):
        if all(_are_bytes(chunk, white) for chunk in _chunks(arrays)):
            return white, "uint8"
    if all(array.dtype.name == "uint16" for array in arrays):
        depth = BitDepth.fitting(map(ValueRange.of, _chunks(arrays)))
        return depth.white, depth.dtype
    return None


def _are_bytes(chunk: np.ndarray, white: int) -> bool:
    """Whether these numbers are bytes that were scaled to the range from 0 to `white`."""
    if not (chunk.min() >= 0 and chunk.max() <= white):
        return False
    return chunk.dtype.kind != "f" or are_whole(chunk.astype(np.float32) * (255 / white))


def _chunks(arrays: Sequence[StoredArray]) -> Iterator[np.ndarray]:
    return (chunk for array in arrays for chunk in array.chunks())


def _count_values(arrays: Sequence[StoredArray]) -> int:
    return sum(math.prod(array.shape) for array in arrays)
