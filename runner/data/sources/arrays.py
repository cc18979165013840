"""dataset=npz: NumPy arrays of images or of features, read a piece at a time. Nothing is unpickled."""

import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from runner.common.text import first_line, format_bytes, some_of
from runner.data.sources.cache import Cache
from runner.data.sources.labelled import PARTS, Labelled, number_classes
from runner.data.sources.pictures import MAX_PIXELS
from runner.errors import RequestError, warn

MAX_BYTES = 10**12  # of all arrays, unpacked
_MAX_BYTES_AT_ONCE = 2 * 10**9
_CHUNK_BYTES = 1 << 24
_NAMES = {
    "inputs": ("x", "images", "image", "imgs", "data", "inputs", "features", "arr_0"),
    "labels": ("y", "labels", "label", "targets", "target", "arr_1"),
}
_CLASS_NAMES = ("classes", "class_names", "target_names")


@dataclass(frozen=True)
class _Array:
    archive: zipfile.ZipFile
    key: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    by_column: bool

    @classmethod
    def open(cls, archive: zipfile.ZipFile, key: str) -> "_Array":
        with archive.open(f"{key}.npy") as file:
            shape, by_column, dtype = _header(file)
            held = archive.getinfo(f"{key}.npy").file_size - file.tell()
        array = cls(archive, key, shape, dtype, by_column)
        if dtype.hasobject:
            raise array.wrong("holds Python objects, and loading those could run code. Save numbers or text")
        if not shape or not array.nbytes:
            raise array.wrong("is empty. Give it a row for each sample")
        if array.nbytes != held:
            raise ValueError(f"'{key}' is not as long as its header says")
        return array

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def whole(self) -> np.ndarray:
        if self.nbytes > _MAX_BYTES_AT_ONCE:
            limit = format_bytes(_MAX_BYTES_AT_ONCE)
            raise self.wrong(
                f"must be read whole, and is above {limit}. Save it in C order, or as smaller numbers"
            )
        with self.archive.open(f"{self.key}.npy") as file:
            return npy.read_array(file, allow_pickle=False)

    def chunks(self) -> Iterator[np.ndarray]:
        if self.by_column:
            yield self.whole()
            return
        row_bytes = self.nbytes // self.shape[0]
        with self.archive.open(f"{self.key}.npy") as file:
            _header(file)
            while content := file.read(max(1, _CHUNK_BYTES // row_bytes) * row_bytes):
                yield np.frombuffer(content, self.dtype).reshape(-1, *self.shape[1:])

    def wrong(self, problem: str) -> RequestError:
        return RequestError(f"In {self.archive.filename}, '{self.key}' {problem}.")


def read_npz(
    path: Path, cache: Cache, inputs_key: str | None = None, labels_key: str | None = None
) -> Labelled:
    if not path.is_file() or not zipfile.is_zipfile(path):
        raise RequestError(f"{path} is not a whole .npz file. Save one with numpy.savez(FILE, x=..., y=...).")
    try:
        with zipfile.ZipFile(path) as archive:
            return _read(path, archive, cache, {"inputs": inputs_key, "labels": labels_key})
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError) as error:
        raise RequestError(f"{path} is damaged: {first_line(error)}. Save it again.") from None


def channels_first(images: np.ndarray) -> np.ndarray:
    """A batch of images, whose channels are the shorter of their first and last dimensions."""
    if images.ndim == 3:
        return images[:, None]
    return images.transpose(0, 3, 1, 2) if images.shape[3] < images.shape[1] else images


def _read(path: Path, archive: zipfile.ZipFile, cache: Cache, chosen: dict[str, str | None]) -> Labelled:
    if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
        raise RequestError(
            f"{path} unpacks to more than the limit of {format_bytes(MAX_BYTES)}. Split it up."
        )
    keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    inputs, labels = (
        {part: _Array.open(archive, key) for part, key in _find(path, keys, role, name).items()}
        for role, name in chosen.items()
    )
    _check(inputs, labels)
    inputs = {part: array for part, array in inputs.items() if part in labels}
    numbers, classes = number_classes(
        [name for part in inputs for name in _names(labels[part])], by_value=True
    )
    used = {array.key for array in (*inputs.values(), *labels.values())}
    if key := next((key for key in _CLASS_NAMES if key in keys), None):
        names = [str(name) for name in _Array.open(archive, key).whole().astype(str).ravel()]
        if all(name.isdecimal() and int(name) < len(names) for name in classes):
            numbers, classes, used = np.array(list(map(int, classes)))[numbers], names, used | {key}
    if unused := [key for key in keys if key not in used]:
        warn(f"These arrays of {path.name} are not used: {some_of(unused)}.")

    arrays = list(inputs.values())
    samples = cache.get(
        (str(path), [array.key for array in arrays]), [path], lambda _: _decode(arrays, cache)
    )
    rows = np.split(np.arange(len(numbers)), np.cumsum([array.shape[0] for array in arrays]))
    return Labelled(samples, numbers, classes, dict(zip(inputs, rows, strict=False)))


def _find(path: Path, keys: list[str], role: str, name: str | None) -> dict[str, str]:
    """The key for each part. A part's name may come before or after the array's: `x_train`, `val_images`."""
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


def _check(inputs: dict[str, _Array], labels: dict[str, _Array]) -> None:
    first = inputs["train"]
    for part, array in labels.items():
        if part not in inputs or array.shape[0] != inputs[part].shape[0]:
            count = inputs[part].shape[0] if part in inputs else 0
            raise array.wrong(f"has {array.shape[0]:,} labels for {count:,} samples. Give one for each")
    for array in inputs.values():
        if array.dtype.kind not in "biuf" or not 2 <= len(array.shape) <= 4:
            raise array.wrong(
                f"is {array.dtype} of shape {array.shape}. Give an image or a row of numbers per sample"
            )
        if (array.shape[1:], array.dtype.kind) != (first.shape[1:], first.dtype.kind):
            raise array.wrong(f"differs from '{first.key}' in shape or type. Save them alike")
        if math.prod(array.shape[1:]) > MAX_PIXELS:
            raise array.wrong(f"has more than {MAX_PIXELS:,} values in a sample. Shrink them")


def _names(array: _Array) -> list[str]:
    labels = array.whole()
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and labels.dtype.kind in "biuf":
        if not (np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()):
            raise array.wrong("has several labels for a sample. Give one class each, or one-hot rows")
        labels = labels.argmax(1)
    if labels.ndim != 1 or labels.dtype.kind not in "biufSU":
        raise array.wrong(f"is {labels.dtype} of shape {labels.shape}. Give a number or a name per sample")
    if labels.dtype.kind == "f":
        if (odd := np.flatnonzero(~np.isfinite(labels) | (labels != np.rint(labels)))).size:
            raise array.wrong(f"has the label {labels[odd[0]]} in row {odd[0]}. Give whole numbers or names")
        labels = labels.astype(np.int64)
    return [
        label.decode(errors="replace") if isinstance(label, bytes) else str(label)
        for label in labels.tolist()
    ]


def _decode(arrays: Sequence[_Array], cache: Cache) -> Iterator[np.ndarray]:
    are_images = len(arrays[0].shape) > 2
    white = _white(arrays) if are_images else None
    cache.require_room(sum(math.prod(array.shape) for array in arrays) * (1 if white else 4))
    done, total = 0, sum(array.shape[0] for array in arrays)
    for array in arrays:
        first_row = done
        for chunk in array.chunks():
            if white is None:
                with np.errstate(over="ignore"):
                    chunk = chunk.astype(np.float32)
                if (odd := np.flatnonzero(~np.isfinite(chunk).reshape(len(chunk), -1).all(1))).size:
                    raise array.wrong(
                        f"has NaN or infinity in row {done - first_row + odd[0]}. Fill it in, or drop it"
                    )
            elif chunk.dtype != np.uint8 or white != 255:
                chunk = np.rint(chunk * np.float64(255 / white)).astype(np.uint8)
            yield channels_first(chunk) if are_images else chunk
            cache.progress(done := done + len(chunk), total)


def _white(arrays: Sequence[_Array]) -> int | None:
    """The value of white, if these are bytes in another guise. Other numbers would lose by being rounded."""
    if all(array.dtype == np.uint8 for array in arrays):
        return 255
    possible = [1, 255, 65535] if arrays[0].dtype == np.uint16 else [1, 255]
    for chunk in (chunk for array in arrays for chunk in array.chunks()):
        possible = [white for white in possible if _fits(chunk, white)]
        if not possible:
            return None
    return possible[0]


def _fits(chunk: np.ndarray, white: int) -> bool:
    if not (chunk.min() >= 0 and chunk.max() <= white):
        return False
    if chunk.dtype.kind != "f":
        return True
    levels = chunk.astype(np.float32) * (255 / white)
    return bool(np.abs(levels - np.rint(levels)).max() < 1e-3)


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    first_version = npy.read_magic(file) == (1, 0)
    return npy.read_array_header_1_0(file) if first_version else npy.read_array_header_2_0(file)
