"""The user's own modules: each is copied when it is imported, and can later be imported from that copy.

A module `a.b` is kept as `a/b.py`. Two environment variables name the folders, so that they reach every
process of a trial: its ranks, its loader's workers and Keras's worker.
"""

import hashlib
import os
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

COPY_TO, IMPORT_FROM = "RUNNER_COPY_CODE_TO", "RUNNER_STORED_CODE"
MAX_BYTES = 5_000_000
# A file past the limit leaves only its checksum, under its own name with this added.
LEFT_OUT = ".sha256"
# These count as installed even in a checkout.
_NEVER_OWN = ("runner", "torch", "torchvision")


def install() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def stored_path(name: str) -> Path | None:
    """The stored file of this module, or its folder if it is a package without one."""
    if not (folder := os.environ.get(IMPORT_FROM)) or name.partition(".")[0] in _NEVER_OWN:
        return None
    stem = Path(folder, *name.split("."))
    return next(filter(os.path.exists, (stem / "__init__.py", Path(f"{stem}.py"), stem)), None)


def checksums(folder: Path) -> dict[str, str]:
    """By each file's path in a folder of copies."""
    found = {}
    for file in sorted(folder.rglob("*.py*")):
        name = file.relative_to(folder).as_posix()
        if file.suffix == ".py":
            found[name] = hashlib.sha256(file.read_bytes()).hexdigest()
        elif file.suffix == LEFT_OUT:
            found[name.removesuffix(LEFT_OUT)] = file.read_text()
    return found


def module_name(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        stored = stored_path(name)
        if not (stored or COPY_TO in os.environ) or name.partition(".")[0] in _NEVER_OWN:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        found = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if stored:
            return _stored_spec(name, stored, found)
        if found and type(found.loader) is SourceFileLoader and _is_own(name, Path(found.loader.path)):
            found.loader = _CopyingLoader(name, found.loader.path)
        return found


def _stored_spec(name: str, stored: Path, today: ModuleSpec | None) -> ModuleSpec | None:
    """`__file__` stays in the project, where the module may look for its data."""
    in_project = Path.cwd() / stored.relative_to(os.environ[IMPORT_FROM])
    if stored.is_dir():
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = list(
            (today and today.submodule_search_locations) or [str(in_project)]
        )
        return spec
    is_in_place = today and today.origin and Path(today.origin).name == stored.name
    location = today.origin if today and is_in_place else in_project
    return spec_from_file_location(name, location, loader=_StoredLoader(name, str(stored)))


class _CopyingLoader(SourceFileLoader):
    # The bytes that this process has copied so far.
    copied = 0

    def get_code(self, fullname: str) -> CodeType | None:
        source = self.get_data(self.path)
        if not self._copy(source):
            return super().get_code(fullname)
        # Cached bytecode would be taken for a file that changed within a second, and kept its length.
        return self.source_to_code(source, self.path)

    def _copy(self, source: bytes) -> bool:
        if not (folder := os.environ.get(COPY_TO)):
            return False
        stem = Path(folder, *self.name.split("."))
        file = stem / "__init__.py" if self.is_package(self.name) else Path(f"{stem}.py")
        if fits := _CopyingLoader.copied + len(source) <= MAX_BYTES:
            _CopyingLoader.copied += len(source)
        else:
            file, source = Path(f"{file}{LEFT_OUT}"), hashlib.sha256(source).hexdigest().encode()
        with suppress(OSError):  # A full disk must not look like a fault in the user's module.
            if not (file.exists() and file.read_bytes() == source):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(source)
        return fits


class _StoredLoader(_CopyingLoader):
    def get_code(self, fullname: str) -> CodeType:
        """It writes no bytecode, so the stored folder stays as it is."""
        source = self.get_data(self.path)
        self._copy(source)
        return self.source_to_code(source, self.path)


def _is_own(name: str, file: Path) -> bool:
    depth = name.count(".") + (file.name == "__init__.py")
    return not _holds_libraries(file.parents[min(depth, len(file.parents) - 1)])


@cache
def _holds_libraries(root: Path) -> bool:
    is_standard = root.is_relative_to(sysconfig.get_path("stdlib"))
    is_site = not {"site-packages", "dist-packages"}.isdisjoint(root.parts)
    # `pip install --target` fills a folder of any name.
    return is_standard or is_site or (root != Path.cwd() and any(root.glob("*.dist-info")))


_FINDER = _Finder()
