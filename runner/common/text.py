"""Formats numbers, commands and hints for messages."""

import difflib
import shlex
import shutil
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

_AS_MODULE = "python -m runner"


def format_bytes(count: float) -> str:
    """Use decimal units, as settings such as `memory_limit=8GB` do."""
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size * 0.9995:
            return f"{format_number(count / size)} {unit}"
    return f"{count:.0f} B"


def format_number(value: float) -> str:
    """Three significant digits for small numbers, thousands separators for large ones."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def format_command(arguments: Iterable[str]) -> str:
    """A command that can be pasted into a shell."""
    return " ".join([_program(), *map(shlex.quote, arguments)])


def as_started(text: str) -> str:
    """Spell the commands in a message the way that this one was started."""
    return text.replace(_AS_MODULE, _program())


def _program() -> str:
    """Where the console script was used, `python` may be another environment's."""
    script = sys.argv[0] if sys.argv else ""
    if Path(script).name != "runner":
        return _AS_MODULE
    return "runner" if shutil.which("runner") == script else shlex.quote(script)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def did_you_mean(word: str, options: Iterable[str]) -> str:
    """A question naming the nearest option, with a space before it; empty if none is near."""
    nearest = difflib.get_close_matches(word.lower(), list(options), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def some_of(things: Sequence[object], most: int = 5, between: str = ", ") -> str:
    """List the first few things, and count the rest."""
    more = f" and {len(things) - most:,} more" if len(things) > most else ""
    return between.join(map(str, things[:most])) + more
