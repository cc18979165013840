"""Where conf/ and recipes/ are."""

from pathlib import Path

from runner.errors import RequestError

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package in a wheel, beside it in a checkout.
BUILT_IN = _PACKAGE if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent


def search_folders(config_dir: str | None) -> tuple[list[Path], list[Path]]:
    """The folders of settings and those of recipes. Earlier ones win."""
    settings, recipes = ([Path.cwd() / name, BUILT_IN / name] for name in ("conf", "recipes"))
    if config_dir is not None:
        given = Path(config_dir).expanduser().resolve()
        if not given.is_dir():
            raise RequestError(f"--config-dir {config_dir} is not a folder. Check the path.")
        settings.insert(0, given)
        recipes[:0] = [given, given / "recipes"]
    return _existing(settings), _existing(recipes)


def recipe_files(folders: list[Path]) -> dict[str, Path]:
    files = (file for folder in reversed(folders) for file in folder.glob("*.yaml"))
    return {file.stem: file for file in files if file.stem != "config"}


def _existing(folders: list[Path]) -> list[Path]:
    return list(dict.fromkeys(folder.resolve() for folder in folders if folder.is_dir()))
