"""dataset=folder: images in a folder per class, with or without `train/` and `val/` above them."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from runner.common.text import some_of
from runner.data.sources.cache import Cache
from runner.data.sources.image_list import Decoding, Entry, decode_images, rows_by_part
from runner.data.sources.labelled import PARTS, Labelled, number_classes
from runner.data.sources.targets import read_targets
from runner.errors import RequestError, warn
from runner.records.targets import TargetInfo
from runner.spec.task_traits import Wanted

# What systems leave behind. Names that start with a dot, such as `.DS_Store`, are ignored too.
_SYSTEM_FILES = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "icon\r", "@eadir", "$recycle.bin"}
_NOT_CLASSES = {"images", "imgs", "jpegimages", "masks", "labels", "annotations"}


def read_folder(
    path: Path,
    cache: Cache,
    size: int | None,
    channels: int = 3,
    fit: str = "crop",
    skip_unreadable: bool = False,
    wanted: Wanted = "auto",
) -> Labelled:
    if not path.is_dir():
        raise RequestError(f"{path} is a file. Give a folder of class folders, or use dataset=csv or npz.")
    try:
        entries = list_images(path)
    except OSError as error:
        raise RequestError(f"Cannot read {error.filename}: {error.strerror}. Make it readable.") from None
    how = Decoding(size, channels, fit)
    samples, entries = decode_images(path, entries, how, cache, skip_unreadable, in_table=False)
    names, folders = [entry.shown for entry in entries], [entry.labels[0] for entry in entries]
    if wanted in ("numbers", "labels"):
        labels, target_info = read_targets({"folder": np.array(folders)}, wanted, names.__getitem__)
    else:
        labels, classes = number_classes(folders, by_value=False)
        target_info = TargetInfo(kind="classes", names=classes, reason="the images are in a folder per class")
    return Labelled(samples, labels, target_info, rows_by_part(entries), names)


def list_images(root: Path, may_have_one_class: bool = False) -> list[Entry]:
    parts = _part_folders(root)
    strays = [path for path in _contents(root) if root not in parts.values() and path not in parts.values()]
    entries: list[Entry] = []
    for part, folder in parts.items():
        for path in _contents(folder):
            files = list(files_under(path, (folder.resolve(),))) if path.is_dir() else []
            entries += [Entry(file, (path.name,), part, str(file.relative_to(root))) for file in files]
            strays += [] if files else [path]
    if not entries:
        raise RequestError(
            f"{root} has no class folders with files in them. Arrange the images as cat/1.jpg, dog/2.jpg, "
            "or list their labels for dataset=csv."
        )
    names = {entry.labels[0] for entry in entries}
    if len(names) == 1 and root in parts.values() and not may_have_one_class:
        raise RequestError(
            f"{root} holds only the folder {min(names)}. Give the folder that holds a folder for each class."
        )
    _check_spelling(entries)
    _check_class_folders(parts["train"], {entry.labels[0] for entry in entries if entry.part == "train"})
    if strays:
        shown = [path.relative_to(root) for path in strays]
        warn(f"Left out, as they are empty or in no class folder: {some_of(shown)}.")
    return entries


def _part_folders(root: Path) -> dict[str, Path]:
    folders = [path for path in _contents(root) if path.is_dir()]
    named = [(PARTS[path.name.lower()], path) for path in folders if path.name.lower() in PARTS]
    # `train/` is a part only if it holds folders. Otherwise it is a class, of pictures of trains.
    if not any(part == "train" and any(map(Path.is_dir, _contents(path))) for part, path in named):
        if named and len(named) == len(folders):
            raise RequestError(
                f"{root} has no class folders under train/. Arrange the images as train/cat/1.jpg, "
                "or list their labels for dataset=csv."
            )
        return {"train": root}
    parts: dict[str, Path] = {}
    for part, path in named:
        if parts.setdefault(part, path) != path:
            raise RequestError(f"{root} has both {parts[part].name}/ and {path.name}/. Keep one of them.")
    return dict(sorted(parts.items()))


def _check_spelling(entries: list[Entry]) -> None:
    trained = {entry.labels[0] for entry in entries if entry.part == "train"}
    spellings = {label.casefold().strip(): label for label in trained}
    for entry in entries:
        if (label := entry.labels[0]) not in trained and (twin := spellings.get(label.casefold().strip())):
            raise RequestError(
                f"The class '{twin}' is spelled '{label}' in {entry.shown}. Rename one of the folders."
            )


def _check_class_folders(parent: Path, classes: set[str]) -> None:
    """Warn where the classes look like a level of folders that means something else."""
    if odd := sorted(name for name in classes if name.lower() in _NOT_CLASSES or _names_a_part(name)):
        warn(
            f"These folders of {parent} count as classes, but do not look like any: {some_of(odd)}. "
            "dataset.path must hold a folder for each class, or train/ and val/ that do. For images "
            "with masks, use dataset=masks."
        )


def _names_a_part(name: str) -> bool:
    """As `seg_test` and `val2017` do. `train` is left out, since it is a common class."""
    return any(PARTS.get(word) in ("val", "test") for word in re.findall("[a-z]+", name.lower()))


def _contents(folder: Path) -> list[Path]:
    found = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted(
        (path for path in found if path.name.lower() not in _SYSTEM_FILES), key=lambda path: path.name
    )


def files_under(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every file at any depth. Links are followed, except those that lead back to an ancestor."""
    if (real := folder.resolve()) in ancestors:
        return
    for path in _contents(folder):
        yield from files_under(path, (*ancestors, real)) if path.is_dir() else [path]
