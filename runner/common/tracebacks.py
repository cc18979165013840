"""Reduces a traceback to the frames in the user's own files."""

import os
import site
import sys
import sysconfig
from functools import cache
from pathlib import Path
from traceback import StackSummary, TracebackException

from runner.common.text import first_line


class OwnCodeError(Exception):
    """Carries the text of `own_traceback` from a DataLoader worker to the trial's process."""


def own_traceback(error: BaseException) -> str | None:
    """A one-line summary followed by the user's frames, or None if the error involves none of their code."""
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
    """Drop library frames, and chained errors that have no others. Return whether any frame is left."""
    summary.stack = StackSummary.from_list([frame for frame in summary.stack if _is_own(frame.filename)])
    for link in ("__cause__", "__context__"):
        if (earlier := getattr(summary, link)) and not _keep_own_frames(earlier):
            setattr(summary, link, None)
    return bool(summary.stack)


@cache
def _is_own(file: str) -> bool:
    path = Path(file).resolve()
    libraries = [sysconfig.get_path("stdlib"), site.getusersitepackages(), str(Path(__file__).parents[1])]
    # `pip install --target` puts libraries in folders with arbitrary names.
    libraries += [folder for folder in sys.path if _holds_packages(Path(folder).resolve())]
    return (
        path.is_file()
        and not {"site-packages", "dist-packages"} & set(path.parts)
        and not any(path.is_relative_to(Path(folder).resolve()) for folder in libraries)
        # torch.compile writes its generated code to such a folder.
        and not any(part.startswith("torchinductor_") for part in path.parts)
    )


def _holds_packages(folder: Path) -> bool:
    return not Path.cwd().is_relative_to(folder) and any(folder.glob("*.dist-info"))
