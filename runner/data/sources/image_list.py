"""Decoding a list of image files into the cache, whether a folder or a table gave the list."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL

from runner.common import machine
from runner.common.text import some_of
from runner.data.sources import image_file
from runner.data.sources.bit_depth import BitDepth
from runner.data.sources.cache import Cache, Samples
from runner.data.sources.image_file import ImageInfo
from runner.data.sources.labelled import Parts
from runner.errors import RequestError, warn

MAX_SIDE = 8192
DEFAULT_SIDE = 224
_MAX_THREADS = 8
FILES_PER_CHUNK = 32
_MAX_NAMED_FILES = 100

# For images that lie within other files: those files, and what gives each entry a temporary file.
Packed = tuple[Sequence[Path], Callable[[], AbstractContextManager[Sequence[Path]]]]


class Entry(NamedTuple):
    file: Path
    # The text of each column of targets.
    labels: tuple[str, ...]
    part: str
    # How a message refers to the file.
    shown: str


@dataclass(frozen=True)
class Decoding:
    size: int | None
    channels: int
    fit: str

    def __post_init__(self) -> None:
        if self.channels not in (1, 3):
            raise RequestError(
                f"dataset.channels={self.channels}: images are read as 3 (colour) or 1 (grey)."
            )
        if self.size and self.size > MAX_SIDE:
            raise RequestError(
                f"Images are decoded to at most {MAX_SIDE:,} pixels a side. Lower dataset.size."
            )


def decode_images(
    path: Path,
    entries: Sequence[Entry],
    how: Decoding,
    cache: Cache,
    skip_unreadable: bool,
    in_table: bool,
    packed: Packed | None = None,
) -> tuple[Samples, list[Entry]]:
    """Also returns the entries that were read.

    Files that are not images are passed over in a folder, but are an error if a table lists them.
    """
    files = [entry.file for entry in entries]
    source = (str(path), how, PIL.__version__, image_file.formats())
    origins, unpack = packed or (files, lambda: nullcontext(files))

    def decode(facts: dict[str, Any]) -> Iterator[np.ndarray]:
        with unpack() as unpacked:
            yield from _decode(unpacked, how, cache, facts)

    samples = cache.get(source, [*origins, *files] if packed else files, decode)

    failed = {row: (why, is_other) for row, why, is_other in samples.facts["failed"]}
    others = [entries[row].shown for row, (_, is_other) in failed.items() if is_other and not in_table]
    unreadable = [
        f"{entries[row].shown}: {why}" for row, (why, is_other) in failed.items() if in_table or not is_other
    ]
    if unreadable and not skip_unreadable:
        none_found = in_table and len(failed) == len(files)
        hint = " If the paths start elsewhere, set dataset.image_dir." if none_found else ""
        raise RequestError(
            f"{len(unreadable):,} of the files of {path} cannot be read:\n  "
            + some_of(unreadable, _MAX_NAMED_FILES, "\n  ")
            + f"\nRepair or remove them, or add dataset.skip_unreadable=true.{hint}"
        )
    if unreadable:
        warn(f"Left out, as they cannot be read: {some_of(unreadable, _MAX_NAMED_FILES, '; ')}.")
    if others:
        warn(f"Left out, as they are not images: {some_of(others, _MAX_NAMED_FILES)}.")
    kept = [entry for row, entry in enumerate(entries) if row not in failed]
    if not kept:
        raise RequestError(f"{path} has no images that can be read. Check dataset.path.")
    return samples, kept


def rows_by_part(entries: Sequence[Entry]) -> Parts:
    parts = np.array([entry.part for entry in entries])
    return {str(name): np.flatnonzero(parts == name) for name in set(parts)}


def decoding_threads() -> ThreadPoolExecutor:
    """Threads are enough, since Pillow releases the GIL."""
    return ThreadPoolExecutor(min(_MAX_THREADS, machine.usable_cores()))


def _decode(
    files: Sequence[Path], how: Decoding, cache: Cache, facts: dict[str, Any]
) -> Iterator[np.ndarray]:
    failed = facts["failed"] = []
    starts = range(0, len(files), FILES_PER_CHUNK)
    chunks = [range(start, min(start + FILES_PER_CHUNK, len(files))) for start in starts]
    # Pillow's warnings are about metadata, not pixels.
    with warnings.catch_warnings(action="ignore"), decoding_threads() as threads:
        inspected = threads.map(lambda rows: [image_file.inspect_image(files[row]) for row in rows], chunks)
        images = [info for chunk in inspected for info in chunk if info]
        size = how.size or min(DEFAULT_SIDE, max((min(info.size) for info in images), default=1))
        depth = BitDepth.fitting(info.values for info in images if info.values)
        notes = [*_describe_losses(images, how), *depth.describe()]
        facts.update(warnings=notes, are_images=True, are_pixels=True, white=depth.white)
        cache.require_room(len(files) * how.channels * size**2 * np.dtype(depth.dtype).itemsize)

        def read(row: int) -> np.ndarray | None:
            try:
                return image_file.read_image(files[row], size, how.channels, how.fit, depth)
            except image_file.UnreadableError as error:
                failed.append((row, str(error), isinstance(error, image_file.NotAnImageError)))
                return None

        for rows in chunks:
            yield from (pixels[None] for pixels in threads.map(read, rows) if pixels is not None)
            cache.progress(rows.stop, len(files))
    failed.sort()


def _describe_losses(images: Sequence[ImageInfo], how: Decoding) -> Iterator[str]:
    kept_shares = [min(info.size) / max(info.size) for info in images if len(set(info.size)) > 1]
    if kept_shares and how.fit == "crop":
        yield (
            f"{len(kept_shares):,} of the {len(images):,} images are not square, and lose up to "
            f"{1 - min(kept_shares):.0%} to a centre crop. dataset.fit=pad or stretch keeps them whole."
        )
    if count := sum(info.has_more_frames for info in images):
        yield f"{count:,} of the {len(images):,} images have several frames, of which only the first is used."
