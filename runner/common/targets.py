"""Finds and checks the module of a `_target_`. The parent process does so without importing it."""

import importlib.util
import inspect
import os
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from runner.common import own_code
from runner.common.text import did_you_mean
from runner.errors import RequestError

# Set in the environment of a trial's process.
IN_TRIAL = "RUNNER_IN_TRIAL"


def search_own_folder(further: Iterable[str] = ()) -> None:
    """Put the working directory on `sys.path`: before installed packages, but after the standard library."""
    packages = {*site.getsitepackages(), site.getusersitepackages()}
    place = next((number for number, entry in enumerate(sys.path) if entry in packages), len(sys.path))
    sys.path.insert(place, str(Path.cwd()))
    sys.path += [entry for entry in further if entry and entry not in sys.path]
    importlib.invalidate_caches()
    own_code.install()


def finding_runner() -> dict[str, str]:
    """The variables with which a child can import this package from a checkout that is not installed."""
    root = Path(__file__).resolve().parents[2]
    if root == Path(sysconfig.get_path("purelib")).resolve():
        return {}
    return {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(root)]))}


def check_module(target: str) -> None:
    """Refuse a target whose module no trial could import."""
    module, dot, _ = target.partition(".")
    if module == "__main__":
        raise RequestError(
            f"'{target}' is defined in your script or notebook, which a trial's process cannot see. "
            "Move it to a file (in a notebook: %%writefile mine.py), and name that: mine."
            f"{target.rpartition('.')[2]}"
        )
    if not module or not dot or "/" in target or ":" in target or target.split(".")[1] == "py":
        raise RequestError(f"'{target}' is not a _target_. Write file.name, as mine.Net for Net in mine.py.")
    if own_code.stored_path(module):
        return
    own = _users_file(target)
    if own and module in sys.stdlib_module_names:
        raise _shadowed_error(own, f"Python's own module '{module}'")
    if not (own or Path(module).is_dir() or module in sys.modules or importlib.util.find_spec(module)):
        hint = did_you_mean(module, (file.stem for file in Path.cwd().glob("*.py")))
        raise RequestError(
            f"Cannot load '{target}': there is no {module}.py in {Path.cwd()}, and no such package.{hint} "
            "Run from the folder that holds the file, or install the package."
        )


def check_not_hidden(target: str) -> None:
    """Refuse a target in one of the user's files if another module of the same name would be imported."""
    own, module = _users_file(target), target.partition(".")[0]
    found = importlib.util.find_spec(module) if own and not own_code.stored_path(module) else None
    if own is None or found is None or found.origin is None:
        return
    if Path(found.origin).resolve() not in (own.resolve(), (Path(module) / "__init__.py").resolve()):
        raise _shadowed_error(own, found.origin)


def check_arguments(target: str, factory: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
    known = parameters(factory)
    if known and not any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
        for key in arguments.keys() - known.keys():
            hint = did_you_mean(key, known) or " Remove it, or check its spelling."
            raise RequestError(f"'{target}' got an unexpected keyword argument '{key}'.{hint}")


def parameters(factory: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(factory).parameters
    except ValueError:  # A function written in C may have no signature.
        return {}


def _users_file(target: str) -> Path | None:
    parts = target.split(".")[:-1]
    paths = (Path(*parts[:count]) for count in range(1, len(parts) + 1))
    files = (file for path in paths for file in (path / "__init__.py", Path(f"{path}.py")))
    return next(filter(os.path.isfile, files), None)


def _shadowed_error(own: Path, by: str) -> RequestError:
    bare_folder = len(own.parts) > 1 and not Path(own.parts[0], "__init__.py").exists()
    other_fix = f", or add an empty {own.parts[0]}/__init__.py" if bare_folder else ""
    return RequestError(f"Your {own} is hidden by {by}. Rename {own.parts[0]}{other_fix}.")
