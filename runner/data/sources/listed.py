"""Decoding a list of image files, wherever the list came from."""

import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL

from runner.common.text import some_of
from runner.data.sources import pictures
from runner.data.sources.cache import Cache
from runner.data.sources.labelled import Labelled, number_classes
from runner.errors import RequestError, warn

MAX_SIDE = 8192
_USUAL_SIDE = 224
_MAX_THREADS = 8
_CHUNK = 32
_MAX_NAMED = 100


class Entry(NamedTuple):
    file: Path
    label: str
    part: str
    # How a message refers to it.
    shown: str


@dataclass(frozen=True)
class Decoding:
    size: int | None
    channels: int
    fit: str


def decode_listed(
    path: Path, entries: Sequence[Entry], how: Decoding, cache: Cache, skip_unreadable: bool, in_table: bool
) -> Labelled:
    """A folder may hold other files besides the images. A table lists only what is meant to be one."""
    if how.channels not in (1, 3):
        raise RequestError(f"dataset.channels={how.channels}: images are read as 3 (colour) or 1 (grey).")
    if how.size and how.size > MAX_SIDE:
        raise RequestError(f"Images are decoded to at most {MAX_SIDE:,} pixels a side. Lower dataset.size.")
    files = [entry.file for entry in entries]
    source = (str(path), how, PIL.__version__, pictures.formats())
    samples = cache.get(source, files, lambda facts: _decode(files, how, cache, facts))

    failed = {row: (why, is_other) for row, why, is_other in samples.facts["failed"]}
    others = [entries[row].shown for row, (_, is_other) in failed.items() if is_other and not in_table]
    unreadable = [
        f"{entries[row].shown}: {why}" for row, (why, is_other) in failed.items() if in_table or not is_other
    ]
    if unreadable and not skip_unreadable:
        hint = " If the paths start elsewhere, set dataset.image_dir." * (
            in_table and len(failed) == len(files)
        )
        raise RequestError(
            f"{len(unreadable):,} of the files of {path} cannot be read:\n  "
            + some_of(unreadable, _MAX_NAMED, "\n  ")
            + f"\nRepair or remove them, or add dataset.skip_unreadable=true.{hint}"
        )
    if unreadable:
        warn(f"Left out, as they cannot be read: {some_of(unreadable, _MAX_NAMED, '; ')}.")
    if others:
        warn(f"Left out, as they are not images: {some_of(others, _MAX_NAMED)}.")
    kept = [entry for row, entry in enumerate(entries) if row not in failed]
    if not kept:
        raise RequestError(f"{path} has no images that can be read. Check dataset.path.")
    labels, classes = number_classes([entry.label for entry in kept], by_value=in_table)
    parts = np.array([entry.part for entry in kept])
    return Labelled(
        samples, labels, classes, {str(name): np.flatnonzero(parts == name) for name in set(parts)}
    )


def _decode(
    files: Sequence[Path], how: Decoding, cache: Cache, facts: dict[str, Any]
) -> Iterator[np.ndarray]:
    failed = facts["failed"] = []
    # Pillow decodes without Python's lock. It warns of odd metadata, which changes no pixel.
    with (
        warnings.catch_warnings(action="ignore"),
        ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as threads,
    ):
        size = how.size or _own_size(files)
        cache.require_room(len(files) * how.channels * size**2)

        def read(row: int) -> np.ndarray | None:
            try:
                return pictures.read_picture(files[row], size, how.channels, how.fit)
            except pictures.UnreadableError as error:
                failed.append((row, str(error), isinstance(error, pictures.NoImageError)))
                return None

        for start in range(0, len(files), _CHUNK):
            rows = range(start, min(start + _CHUNK, len(files)))
            yield from (pixels[None] for pixels in threads.map(read, rows) if pixels is not None)
            cache.progress(rows.stop, len(files))
    failed.sort()


def _own_size(files: Sequence[Path]) -> int:
    """The size at which no image is shrunk, if that is less than the usual one."""
    size = 1
    for file in files:
        if (size := max(size, pictures.short_side(file))) >= _USUAL_SIDE:
            return _USUAL_SIDE
    return size
