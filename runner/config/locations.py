"""Where conf/ and recipes/ are."""

from collections.abc import Sequence
from pathlib import Path

from runner.errors import RequestError

_PACKAGE = Path(__file__).resolve().parents[1]
# The built-in conf/ and recipes/ are inside the package in a wheel, and beside it in a checkout.
BUILT_IN = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent
SUFFIXES = (".yaml", ".yml")


def search_folders(*config_dirs: str | None, root: Path | None = None) -> tuple[list[Path], list[Path]]:
    """Return the folders that hold settings, and those that hold recipes. Earlier folders win."""
    settings, recipes = ([(root or Path.cwd()) / name, BUILT_IN / name] for name in ("conf", "recipes"))
    for config_dir in reversed(list(filter(None, config_dirs))):
        given = Path(config_dir).expanduser().resolve()
        if not given.is_dir():
            raise RequestError(f"The config folder {config_dir} is not a folder. Check the path.")
        settings.insert(0, given)
        recipes[:0] = [given, given / "recipes"]
    return _existing(settings), _existing(recipes)


def is_built_in(file: Path) -> bool:
    return file.is_relative_to(BUILT_IN / "conf") or file.is_relative_to(BUILT_IN / "recipes")


def yaml_files(folders: Sequence[Path]) -> dict[str, Path]:
    """The files by name, without hidden ones such as the `._x.yaml` that macOS leaves on other disks."""
    patterns = [f"[!.]*{suffix}" for suffix in reversed(SUFFIXES)]
    return {file.stem: file for folder in reversed(folders) for p in patterns for file in folder.glob(p)}


def recipe_files(folders: Sequence[Path]) -> dict[str, Path]:
    return {name: file for name, file in yaml_files(folders).items() if name != "config"}


def _existing(folders: list[Path]) -> list[Path]:
    return list(dict.fromkeys(folder.resolve() for folder in folders if folder.is_dir()))
