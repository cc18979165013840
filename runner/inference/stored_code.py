"""Imports a trial's stored modules in a process that may have other versions of them, as a notebook does."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import psutil

from runner.common import own_code

# The modules that were imported from each version of the stored code, by its checksums.
_imported: dict[tuple[tuple[str, str], ...], dict[str, ModuleType]] = {}
_swapping = threading.RLock()


@contextmanager
def importing_from(folder: Path) -> Iterator[None]:
    """Inside the block, the stored modules take the place of any others of their names."""
    if not folder.is_dir() or os.environ.get(own_code.IMPORT_FROM) == str(folder):
        yield
        return
    with _swapping:
        checksums = own_code.checksums(folder)
        files = [name for name in checksums if (folder / name).exists()]
        if all(_is_current(name, folder) for name in files):
            yield  # The model is then an instance of the very class that the caller imports.
            return
        packages = {own_code.module_name(name).partition(".")[0] for name in files}
        key, outer = tuple(checksums.items()), os.environ.get(own_code.IMPORT_FROM, "")
        todays = _swap(packages, _imported.get(key, {}))
        os.environ[own_code.IMPORT_FROM] = str(folder)
        own_code.install()
        try:
            yield
        finally:
            os.environ[own_code.IMPORT_FROM] = outer
            _imported[key] = _swap(packages, todays)


def _is_current(name: str, folder: Path) -> bool:
    """Whether a plain import gives the stored code."""
    module, file = sys.modules.get(own_code.module_name(name)), Path(name).absolute()
    if not (file.is_file() and file.read_bytes() == (folder / name).read_bytes()):
        return False
    if module is None:
        return True
    # A file that was saved after this process began may have been imported before that.
    is_older = file.stat().st_mtime < psutil.Process().create_time()
    return is_older and Path(getattr(module, "__file__", None) or "").resolve() == file.resolve()


def _swap(packages: set[str], modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
    """Put these modules in the place of all that belong to the packages, and return those."""
    removed = {
        name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages
    }
    sys.modules.update(modules)
    return removed
