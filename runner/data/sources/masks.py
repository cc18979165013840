"""dataset=masks: images, each with a mask that gives the class of every pixel.

A decoded sample has the mask as its last channel, so that whatever moves the image moves the mask. Its
label is the number of pixels of each class.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import PIL

from runner.common.text import some_of
from runner.data.sources import image_file
from runner.data.sources.bit_depth import BitDepth, ValueRange
from runner.data.sources.cache import Cache
from runner.data.sources.image_file import UnreadableError
from runner.data.sources.image_list import DEFAULT_SIDE, FILES_PER_CHUNK, Decoding, decoding_threads
from runner.data.sources.labelled import Labelled
from runner.data.sources.mask_classes import find_classes
from runner.data.sources.mask_file import MaskSurvey, fit_mask, read_classes, survey_mask
from runner.data.sources.mask_pairs import Pair, find_pairs, read_lines
from runner.errors import RequestError
from runner.records.targets import MaskInfo, TargetInfo
from runner.spec.task_traits import Wanted

_NAME_FILES = ("classes.txt", "class_names.txt")
_MAX_NAMED_FILES = 20

Read = TypeVar("Read")


def read_masks(
    path: Path,
    cache: Cache,
    size: int | None,
    channels: int = 3,
    fit: str = "stretch",
    names: Sequence[str] | None = None,
    ignore_value: object = "auto",
    threshold: int | None = None,
    image_folder: str | None = None,
    mask_folder: str | None = None,
    skip_unpaired: bool = False,
    wanted: Wanted = "auto",
) -> Labelled:
    if wanted not in ("masks", "auto", None):
        raise RequestError(f"dataset=masks has a class for each pixel, not {wanted}. Use task=segmentation.")
    if not path.is_dir():
        raise RequestError(f"{path} is a file. Give the folder that holds the images and their masks.")
    if fit == "crop":
        raise RequestError("dataset.fit=crop would cut labelled pixels off the masks. Use stretch or pad.")
    try:
        pairs = find_pairs(path, image_folder, mask_folder, skip_unpaired)
        names = names or next(filter(None, (read_lines(path / file) for file in _NAME_FILES)), None)
    except OSError as error:
        raise RequestError(f"Cannot read {error.filename}: {error.strerror}. Make it readable.") from None
    how = Decoding(size, channels, fit)
    decoder = _Decoder(path, how, names, ignore_value, threshold)
    samples = cache.get(
        (decoder, PIL.__version__, image_file.formats()),
        [file for pair in pairs for file in (pair.image, pair.mask)],
        lambda facts: decoder.decode(pairs, cache, facts),
    )
    parts = np.array([pair.part for pair in pairs])
    return Labelled(
        samples,
        np.array(samples.facts["pixels"], np.int64),
        TargetInfo.model_validate(samples.facts["target_info"]),
        {str(part): np.flatnonzero(parts == part) for part in set(parts)},
        [str(pair.image.relative_to(path)) for pair in pairs],
    )


@dataclass(frozen=True)
class _Decoder:
    root: Path
    how: Decoding
    names: Sequence[str] | None
    ignore_value: object
    threshold: int | None

    def decode(self, pairs: list[Pair], cache: Cache, facts: dict[str, Any]) -> Iterator[np.ndarray]:
        with warnings.catch_warnings(action="ignore"), decoding_threads() as threads:
            surveys, ranges = zip(*self._each(threads, self._survey, pairs), strict=True)
            info, notes = find_classes(surveys, self.names, self.ignore_value)
            side = self.how.size or min(DEFAULT_SIDE, max(max(survey.size) for survey in surveys))
            depth = BitDepth.fitting(filter(None, ranges))
            if resized := sum(survey.size != (side, side) for survey in surveys):
                notes.append(
                    f"{resized:,} of the {len(pairs):,} images and masks are made {side}x{side} pixels "
                    f"(dataset.fit={self.how.fit}), and scored at that size. dataset.size changes it."
                )
            facts.update(warnings=[*notes, *depth.describe()], target_info=info.model_dump(), pixels=[])
            facts.update(are_images=True, are_pixels=True, white=depth.white)
            cache.require_room(
                len(pairs) * (self.how.channels + 1) * side**2 * np.dtype(depth.dtype).itemsize
            )

            def read(pair: Pair) -> np.ndarray:
                assert info.masks is not None
                return self._read(pair, side, depth, info.masks)

            for start in range(0, len(pairs), FILES_PER_CHUNK):
                samples = np.stack(self._each(threads, read, pairs[start : start + FILES_PER_CHUNK]))
                for mask in samples[:, -1].astype(np.uint8):
                    facts["pixels"].append(
                        np.bincount(mask.ravel(), minlength=256)[: len(info.names)].tolist()
                    )
                yield samples
                cache.progress(start + len(samples), len(pairs))

    def _survey(self, pair: Pair) -> tuple[MaskSurvey, ValueRange | None]:
        size, values = self._naming(pair.image, image_file.inspect_upright)
        survey = self._naming(pair.mask, survey_mask, self.threshold)
        if survey.size != size:
            raise UnreadableError(
                "{}: it has {}x{} pixels, but its image has {}x{}".format(
                    pair.mask.relative_to(self.root), *survey.size, *size
                )
            )
        return survey, values

    def _read(self, pair: Pair, side: int, depth: BitDepth, masks: MaskInfo) -> np.ndarray:
        pixels = self._naming(pair.image, image_file.read_image, side, self.how.channels, self.how.fit, depth)
        classes = self._naming(pair.mask, read_classes, masks, self.threshold)
        return np.concatenate([pixels, fit_mask(classes, side, self.how.fit)[None]])

    def _naming(self, file: Path, read: Callable[..., Read], *arguments: object) -> Read:
        try:
            return read(file, *arguments)
        except UnreadableError as error:
            raise UnreadableError(f"{file.relative_to(self.root)}: {error}") from None

    def _each(
        self, threads: ThreadPoolExecutor, read: Callable[[Pair], Read], pairs: list[Pair]
    ) -> list[Read]:
        """If any pair cannot be read, one message names them all."""
        futures = [threads.submit(read, pair) for pair in pairs]
        try:
            failed = [error for future in futures if isinstance(error := future.exception(), UnreadableError)]
        except KeyboardInterrupt:
            threads.shutdown(cancel_futures=True)
            raise
        if failed:
            raise RequestError(
                f"{len(failed):,} of the files of {self.root} cannot be used:\n  "
                + some_of(failed, _MAX_NAMED_FILES, "\n  ")
                + "\nRepair them, or remove them with their partners."
            )
        return [future.result() for future in futures]
