"""dataset=folder: images in a folder per class, with or without `train/` and `val/` above them."""

from collections.abc import Iterator
from pathlib import Path

from runner.common.text import some_of
from runner.data.sources.cache import Cache
from runner.data.sources.labelled import PARTS, Labelled
from runner.data.sources.listed import Decoding, Entry, decode_listed
from runner.errors import RequestError, warn

# Besides all that starts with a dot, as `.DS_Store`, `._cat.jpg` and `.ipynb_checkpoints` do.
_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "icon\r", "@eadir", "$recycle.bin"}


def read_folder(
    path: Path,
    cache: Cache,
    size: int | None,
    channels: int = 3,
    fit: str = "crop",
    skip_unreadable: bool = False,
) -> Labelled:
    if not path.is_dir():
        raise RequestError(f"{path} is a file. Give a folder of class folders, or use dataset=csv or npz.")
    try:
        entries = list_images(path)
    except OSError as error:
        raise RequestError(f"Cannot read {error.filename}: {error.strerror}. Make it readable.") from None
    return decode_listed(path, entries, Decoding(size, channels, fit), cache, skip_unreadable, in_table=False)


def list_images(root: Path) -> list[Entry]:
    parts = _parts(root)
    strays = [path for path in _contents(root) if root not in parts.values() and path not in parts.values()]
    entries: list[Entry] = []
    for part, folder in parts.items():
        for path in _contents(folder):
            files = list(_files(path, (folder.resolve(),))) if path.is_dir() else []
            entries += [Entry(file, path.name, part, str(file.relative_to(root))) for file in files]
            strays += [] if files else [path]
    if not entries:
        raise RequestError(
            f"{root} has no class folders with files in them. Arrange the images as cat/1.jpg, dog/2.jpg, "
            "or list their labels for dataset=csv."
        )
    if len(names := {entry.label for entry in entries}) == 1 and root in parts.values():
        raise RequestError(
            f"{root} holds only the folder {min(names)}. Give the folder that holds a folder for each class."
        )
    _check_spelling(entries)
    if strays:
        shown = [path.relative_to(root) for path in strays]
        warn(f"Left out, as they are empty or in no class folder: {some_of(shown)}.")
    return entries


def _parts(root: Path) -> dict[str, Path]:
    folders = [path for path in _contents(root) if path.is_dir()]
    named = [(PARTS[path.name.lower()], path) for path in folders if path.name.lower() in PARTS]
    # A folder of pictures of trains is a class, not a part.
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
    trained = {entry.label for entry in entries if entry.part == "train"}
    loosely = {label.casefold().strip(): label for label in trained}
    for entry in entries:
        if entry.label not in trained and (twin := loosely.get(entry.label.casefold().strip())):
            raise RequestError(
                f"The class '{twin}' is spelled '{entry.label}' in {entry.shown}. Rename one of the folders."
            )


def _contents(folder: Path) -> list[Path]:
    found = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted((path for path in found if path.name.lower() not in _LITTER), key=lambda path: path.name)


def _files(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """At any depth and through links, but not round in circles."""
    if (real := folder.resolve()) in above:
        return
    for path in _contents(folder):
        yield from _files(path, (*above, real)) if path.is_dir() else [path]
