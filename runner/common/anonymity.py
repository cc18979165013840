"""Takes paths, and the names of the user and the machine, out of text that is sent to someone else."""

import getpass
import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path

# A folder's name may hold spaces. The last part of a path cannot be told from the words after it if it does.
_FOLDERS = r"(?:/[^/\n'\"]*[^/\s'\"(](?=/))*"
_LAST_PART = r"/[^\s'\"]*[^\s'\".,:;)]"
_PATH_START = r"(?<![\w/])(?:~\w*|\.{1,2})?"


def anonymous(text: str) -> str:
    known = sorted({str(Path.cwd()), os.path.expanduser("~"), sys.prefix} - {"/"}, key=len, reverse=True)  # noqa: PTH111
    for folder in known:
        text = text.replace(folder, "/folder")
    text = re.sub(_PATH_START + _FOLDERS + _LAST_PART, "<path>", text)
    for name in sorted(_names(), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<name>", text, flags=re.IGNORECASE)
    return text


def _names() -> set[str]:
    host = platform.node()
    names = {host, host.partition(".")[0], os.path.basename(os.path.expanduser("~"))}  # noqa: PTH111, PTH119
    with suppress(KeyError, OSError):  # A container's user may have no name.
        names.add(getpass.getuser())
    return names - {"", "~"}
