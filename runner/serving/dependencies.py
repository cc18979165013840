"""The code that a logged model carries, and the packages that it requires.

Both are read from what this process has imported, once the model has made a prediction.
"""

import ast
import importlib.metadata
import shutil
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import runner
from runner.config.locations import BUILT_IN

_PACKAGE = Path(runner.__file__).resolve().parent
# These log the model, and play no part in using it.
_NOT_CARRIED = ("serving", "tracking")


def copy_code(destination: Path) -> list[Path]:
    """Copy runner and the user's modules, and return the files of those that are in use.

    The package called `runner` on PyPI is not this one, so it cannot be a requirement.
    """
    modules = {name: file for name, file in _imported() if _is_carried(name, file)}
    # Whole packages of runner are taken, since other inputs may import more of them.
    packages = {name.split(".")[1] for name in modules if name.startswith("runner.")}
    unused = {part.name for part in _PACKAGE.iterdir() if part.is_dir()} - packages

    def ignored(folder: str, names: list[str]) -> set[str]:
        return {"__pycache__", *(unused if Path(folder) == _PACKAGE else ())}

    shutil.copytree(_PACKAGE, destination / "runner", ignore=ignored)
    shutil.copytree(BUILT_IN / "conf", destination / "runner" / "conf")
    for name, file in modules.items():
        if (parts := name.split("."))[0] != "runner":
            folder = destination.joinpath(*(parts if file.stem == "__init__" else parts[:-1]))
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, folder / file.name)
    return list(modules.values())


def requirements(files: Iterable[Path], targets: Iterable[str]) -> list[str]:
    """The installed packages that these files or `_target_`s import, at their present versions."""
    named = {*targets, *(name for file in files if file.suffix == ".py" for name in _imports_in(file))}
    modules = {name.partition(".")[0] for name in named} - {"runner", "mlflow"}  # MLflow adds itself.
    installed = {name for name, file in _imported() if name in modules and _is_installed(file)}
    packages = {package for module in installed for package in _packages().get(module, ())}
    # A local version, as in torch 2.14.1+cpu, is not on PyPI.
    return sorted(f"{name}=={importlib.metadata.version(name).partition('+')[0]}" for name in packages)


def _imported() -> Iterator[tuple[str, Path]]:
    for name, module in list(sys.modules.items()):
        # Some of torch's modules invent any attribute that they are asked for.
        spec = getattr(module, "__dict__", {}).get("__spec__")
        if spec and spec.name == name and spec.has_location and Path(spec.origin).is_file():
            yield name, Path(spec.origin).absolute()


def _is_carried(name: str, file: Path) -> bool:
    top, _, rest = name.partition(".")
    if top == "runner":
        return rest.partition(".")[0] not in _NOT_CARRIED
    return top != "sitecustomize" and not _is_installed(file)


def _is_installed(file: Path) -> bool:
    return any(map(file.is_relative_to, _libraries()))


@cache
def _libraries() -> list[str]:
    return [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]


@cache
def _packages() -> dict[str, list[str]]:
    return dict(importlib.metadata.packages_distributions())


@cache
def _imports_in(file: Path) -> set[str]:
    found = set()
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            found.add(node.module)
    return found
