"""Finding each image's mask, and the part that the two belong to, in the layouts that people have."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from runner.common.encoding import decode_text
from runner.common.text import some_of
from runner.data.sources.folder import files_under
from runner.data.sources.image_file import ENDINGS
from runner.data.sources.labelled import PARTS
from runner.errors import RequestError, warn

_IMAGE_WORDS = "images?|imgs?|jpegimages|sat"
_MASK_WORDS = "masks?|labels?|annotations?|annot|ann|seg|segmentations?|trimaps?|gt|ground.?truth"
# A folder's name that says only what it holds, as `masks`, `train_images`, `ann_dir` and `val2017` do.
_TELLING_FOLDER = re.compile(
    rf"(?:(?P<part>{'|'.join(PARTS)})|(?P<image>{_IMAGE_WORDS})|(?P<mask>{_MASK_WORDS})|dir|[\W\d_])+"
)
_MASK_NAME = re.compile(rf"^({_MASK_WORDS})[\W_]|[\W_]({_MASK_WORDS})$|^masks?\d*$")
# CamVid ends its masks' names with `_L`.
_AFFIX = re.compile(
    rf"^({_IMAGE_WORDS}|{_MASK_WORDS})(?![a-z])[\W_]?|[\W_]({_IMAGE_WORDS}|{_MASK_WORDS}|l)$", re.IGNORECASE
)
_VOC_IMAGES, _VOC_MASKS, _VOC_LISTS = "JPEGImages", "SegmentationClass", "ImageSets/Segmentation"
_ENDINGS = (*ENDINGS, *map(str.upper, ENDINGS))
_MAX_NAMED_FILES = 20


class Pair(NamedTuple):
    image: Path
    mask: Path
    part: str


class _File(NamedTuple):
    path: Path
    is_mask: bool
    part: str | None
    # The folders above it whose names say nothing of its role, such as a city's or a patient's.
    place: tuple[str, ...]


def find_pairs(
    root: Path, image_folder: str | None, mask_folder: str | None, skip_unpaired: bool
) -> list[Pair]:
    paths = [path for path in files_under(root) if path.suffix.lower() in ENDINGS]
    voc = {folder.parent for folder in {path.parent for path in paths} if folder.name == _VOC_IMAGES}
    voc = {folder for folder in voc if (folder / (mask_folder or _VOC_MASKS)).is_dir()}
    if voc:
        image_folder, mask_folder = image_folder or _VOC_IMAGES, mask_folder or _VOC_MASKS
    files = [file for path in paths if (file := _classify(path, root, image_folder, mask_folder))]
    if len({file.is_mask for file in files}) < 2:
        raise RequestError(
            f"{root} has no {'images' if all(file.is_mask for file in files) else 'masks'}. Arrange the "
            "files as images/1.jpg and masks/1.png, or as 1.jpg and 1_mask.png, or name their folders with "
            "dataset.image_folder and dataset.mask_folder."
        )
    if not any(file.is_mask and file.part == "test" for file in files) and any(
        f.part == "test" for f in files
    ):
        warn("The test images have no masks, so the test set is left out.")
        files = [file for file in files if file.part != "test"]

    pairs, single = _match(files, root, str.casefold)
    more, single = _match(single, root, lambda stem: _AFFIX.sub("", stem.casefold()))
    pairs = sorted(pairs + more)
    lists = _voc_lists(min(voc)) if len(voc) == 1 else {}
    if lists:
        # VOC keeps the images of all its tasks in one folder, so only the listed ones need a mask.
        single = [file for file in single if file.is_mask or lists.get(file.path.stem) in ("train", "val")]
        pairs = _as_listed(pairs, lists, {file.path.stem for file in single}, root)
    _report_unpaired(single, root, may_skip=skip_unpaired and bool(pairs))
    return pairs


def read_lines(file: Path) -> list[str]:
    """Those that are not empty. A file that is not there has none."""
    text = decode_text(file.read_bytes(), str(file)) if file.is_file() else ""
    return list(filter(None, map(str.strip, text.splitlines())))


def _classify(path: Path, root: Path, image_folder: str | None, mask_folder: str | None) -> _File | None:
    """None for a file outside the folder that the settings name for its kind."""
    role, part, place, is_in_named_folder = None, None, [], False
    for folder in path.relative_to(root).parts[:-1]:
        told = _TELLING_FOLDER.fullmatch(folder.casefold())
        if folder in (image_folder, mask_folder):
            role, is_in_named_folder = "mask" if folder == mask_folder else "image", True
        elif not (told and any(told.groups())):
            place.append(folder)
        elif not is_in_named_folder:
            role = "mask" if told["mask"] else "image" if told["image"] else role
        part = PARTS[told["part"]] if told and told["part"] else part
    is_mask = role == "mask" if role else bool(_MASK_NAME.search(path.stem.casefold()))
    # A folder called `images` may hold both: 1.png, and 1_mask.png beside it.
    if role == "image" and not (mask_folder or is_mask) and _MASK_NAME.search(path.stem.casefold()):
        is_mask = any(path.with_name(_AFFIX.sub("", path.stem) + ending).exists() for ending in _ENDINGS)
    if (mask_folder if is_mask else image_folder) and not is_in_named_folder:
        return None
    return _File(path, is_mask, part, tuple(place))


def _match(files: list[_File], root: Path, name: Callable[[str], str]) -> tuple[list[Pair], list[_File]]:
    """The pairs among files whose stems have one `name`, and the files that are left."""
    groups = defaultdict(list)
    for file in files:
        groups[file.part, file.place, name(file.path.stem)].append(file)
    pairs, single = [], []
    for group in groups.values():
        images, masks = ([file.path for file in group if file.is_mask == wanted] for wanted in (False, True))
        if not (images and masks):
            single += group
        elif len(group) == 2:
            pairs.append(Pair(images[0], masks[0], group[0].part or "train"))
        else:
            shown = some_of([file.path.relative_to(root) for file in group])
            raise RequestError(
                f"These files of {root} go by one name: {shown}. Keep one image and one mask, or choose "
                "among folders with dataset.image_folder and dataset.mask_folder."
            )
    return pairs, single


def _voc_lists(folder: Path) -> dict[str, str]:
    """The part of each image, by its stem. It is empty if there is no list of training images."""
    files = {part: folder / _VOC_LISTS / f"{part}.txt" for part in ("test", "val", "train")}
    if not files["train"].is_file():
        return {}
    parts: dict[str, str] = {}
    for part, file in files.items():
        for stem in read_lines(file):
            if parts.setdefault(stem, part) != part:
                raise RequestError(f"'{stem}' is in {file} and in {parts[stem]}.txt. Take it out of one.")
    return parts


def _as_listed(pairs: list[Pair], lists: dict[str, str], unpaired: set[str], root: Path) -> list[Pair]:
    found = {pair.image.stem for pair in pairs} | unpaired
    if absent := [f"'{stem}'" for stem, part in lists.items() if stem not in found and part != "test"]:
        raise RequestError(
            f"{_VOC_LISTS} lists images that {root} lacks: {some_of(absent)}. Correct the lists."
        )
    if untested := [stem for stem in lists if stem not in found]:
        warn(f"Left out, as these test images have no masks: {some_of(untested)}.")
    if unlisted := [pair.image.name for pair in pairs if pair.image.stem not in lists]:
        warn(f"Left out, as they are in no list of {_VOC_LISTS}: {some_of(unlisted)}.")
    return [pair._replace(part=lists[pair.image.stem]) for pair in pairs if pair.image.stem in lists]


def _report_unpaired(files: list[_File], root: Path, may_skip: bool) -> None:
    def lines() -> Iterator[str]:
        for file in sorted(files, key=lambda file: file.path):
            yield f"{file.path.relative_to(root)} has no {'image' if file.is_mask else 'mask'}"

    if files and may_skip:
        warn(f"Left out: {some_of(list(lines()), _MAX_NAMED_FILES, '; ')}.")
    elif files:
        raise RequestError(
            f"{len(files):,} of the files of {root} have no partner:\n  "
            + some_of(list(lines()), _MAX_NAMED_FILES, "\n  ")
            + "\nGive an image and its mask one name, or add dataset.skip_unpaired=true."
        )
