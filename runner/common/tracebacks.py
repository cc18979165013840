"""The part of a traceback that lies in the user's own files."""

import os
import site
import sys
import sysconfig
from functools import cache
from pathlib import Path
from traceback import StackSummary, TracebackException

from runner.common.text import first_line


class OwnCodeError(Exception):
    """Carries what `own_traceback` said in a loader's worker."""


def own_traceback(error: BaseException) -> str | None:
    """A sentence, then the user's frames on the lines below. None if the error passed through none."""
    if isinstance(error, OwnCodeError):
        return str(error)
    summary = TracebackException.from_exception(error)
    _keep_own_frames(summary)
    if isinstance(error, SyntaxError) and error.filename and _is_own(error.filename):
        file, line, what = error.filename, error.lineno, error.msg
    elif summary.stack:
        file, line, what = summary.stack[-1].filename, summary.stack[-1].lineno, first_line(error)
    else:
        return None
    shown = os.path.relpath(file) if Path(file).is_relative_to(Path.cwd()) else file
    what = "" if what == type(error).__name__ else f": {what.rstrip('.')}"
    return f"{type(error).__name__}{what} ({shown}, line {line}).\n{''.join(summary.format()).rstrip()}"


def _keep_own_frames(summary: TracebackException) -> bool:
    """Whether any are left. An earlier error that is all the libraries' is left out."""
    summary.stack = StackSummary.from_list([frame for frame in summary.stack if _is_own(frame.filename)])
    for link in ("__cause__", "__context__"):
        if (earlier := getattr(summary, link)) and not _keep_own_frames(earlier):
            setattr(summary, link, None)
    return bool(summary.stack)


@cache
def _is_own(file: str) -> bool:
    path = Path(file).resolve()
    libraries = [sysconfig.get_path("stdlib"), site.getusersitepackages(), str(Path(__file__).parents[1])]
    # As `pip install --target` leaves them.
    libraries += [folder for folder in sys.path if _holds_packages(Path(folder).resolve())]
    return (
        path.is_file()
        and not {"site-packages", "dist-packages"} & set(path.parts)
        and not any(path.is_relative_to(Path(folder).resolve()) for folder in libraries)
        and not any(part.startswith("torchinductor_") for part in path.parts)  # what the compiler wrote
    )


def _holds_packages(folder: Path) -> bool:
    return not Path.cwd().is_relative_to(folder) and any(folder.glob("*.dist-info"))
