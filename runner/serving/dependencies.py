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
from importlib.machinery import SourceFileLoader
from pathlib import Path

import runner
from runner.config.locations import BUILT_IN

_PACKAGE = Path(runner.__file__).resolve().parent
# These log the model, and play no part in using it.
_NOT_USED = ("serving", "tracking")


def copy_code(destination: Path) -> list[Path]:
    """Copy runner and the user's modules, and return the files of those that are in use.

    The package called `runner` on PyPI is not this one, so it cannot be a requirement.
    """
    modules = {name: file for name, file in _imported() if _is_model_code(name, file)}
    for source, copy in {_PACKAGE: "runner", BUILT_IN / "conf": "runner/conf"}.items():
        shutil.copytree(
            source, destination / copy, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True
        )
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


def forget_users_modules() -> None:
    """So that the next model does not carry the code of this one."""
    for name, file in list(_imported()):
        if name.partition(".")[0] != "runner" and _is_model_code(name, file):
            del sys.modules[name]


def _imported() -> Iterator[tuple[str, Path]]:
    for name, module in list(sys.modules.items()):
        # Some of torch's modules invent any attribute that they are asked for.
        spec = getattr(module, "__dict__", {}).get("__spec__")
        if spec and spec.name == name and spec.has_location:
            # A stored module is read from another file than the one that it names as its origin.
            file = Path(spec.loader.path if isinstance(spec.loader, SourceFileLoader) else spec.origin)
            if file.is_file():
                yield name, file.absolute()


def _is_model_code(name: str, file: Path) -> bool:
    top, _, rest = name.partition(".")
    if top == "runner":
        return rest.partition(".")[0] not in _NOT_USED
    return top not in ("__main__", "sitecustomize") and not _is_installed(file)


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
