"""Finding a table's row of headings, and the column that a name refers to."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from runner.common.text import did_you_mean, some_of
from runner.errors import RequestError, warn

MAX_TITLE_ROWS = 50
MAX_COLUMNS = 10_000
_UNNAMED = re.compile(r"column \d+|Unnamed: \d+|__index_level_\d+__")


def simplified(heading: str) -> str:
    return re.sub(r"[\W_]", "", folded(heading))


def folded(text: str) -> str:
    """Without the differences that people do not mean: letter case, spaces and the form of accents."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def likeness(cells: Sequence[str], names: Iterable[str]) -> tuple[int, int]:
    """The row of headings is the first that has the most of these names, and then the most cells."""
    found = len(set(map(simplified, filter(None, cells))) & set(map(simplified, names)))
    return found, len(cells)


def name_columns(source: str, cells: Sequence[str], wanted: Sequence[str] = ()) -> list[str]:
    """A name of its own for each column, also where a heading is empty or repeated."""
    if len(cells) > MAX_COLUMNS:
        raise RequestError(
            f"{source} has {len(cells):,} columns; the limit is {MAX_COLUMNS:,}. For more, use dataset=npz."
        )
    names = [" ".join(cell.split()) or f"column {number}" for number, cell in enumerate(cells, start=1)]
    asked = set(map(simplified, wanted))
    for name, count in Counter(names).items():
        if count > 1 and simplified(name) in asked and simplified(f"{name} (2)") not in asked:
            raise RequestError(f"{source} has {count} columns called '{name}'. Rename all but one.")
        if count > 1:
            warn(f"{source} has {count} columns called '{name}'. The second is read as '{name} (2)'.")
    return told_apart(names)


def told_apart(names: Iterable[str]) -> list[str]:
    """A name that comes again gets a number."""
    unique: dict[str, None] = {}
    for name in names:
        numbered = (f"{name} ({number})" if number > 1 else name for number in itertools.count(1))
        unique[next(each for each in numbered if each not in unique)] = None
    return list(unique)


def is_unnamed(name: str) -> bool:
    return bool(_UNNAMED.fullmatch(name))


def find_columns(source: str, headings: Sequence[str], names: Sequence[str], fix: str) -> list[str]:
    """The heading that each name stands for, in any letter case and with or without punctuation."""
    exact = set(headings)
    found = {name: [name] if name in exact else _alike(headings, name) for name in names}
    if lacking := [name for name, matches in found.items() if not matches]:
        raise RequestError(
            f"{source} has no column {quoted(lacking)}. Its columns are {quoted(headings, 12)}."
            f"{did_you_mean(lacking[0], exact - set(names))} {fix}"
        )
    for name, matches in found.items():
        if len(matches) > 1:
            raise RequestError(f"In {source}, '{name}' could be any of {quoted(matches)}. Spell it exactly.")
    return [found[name][0] for name in names]


def quoted(names: Iterable[str], most: int = 5) -> str:
    return some_of([f"'{name[:60]}'" for name in names], most)


def _alike(headings: Sequence[str], name: str) -> list[str]:
    for spell in (folded, simplified):
        if (spelled := spell(name)) and (matches := [each for each in headings if spell(each) == spelled]):
            return matches
    return []
