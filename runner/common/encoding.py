"""Turning the bytes of a user's text file into text."""

import codecs
import math
from pathlib import Path
from typing import TYPE_CHECKING

from runner.errors import RequestError, warn

if TYPE_CHECKING:
    from charset_normalizer import CharsetMatch

# In order of preference. UTF-16 and UTF-32 match only a file that starts with their byte order mark.
_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252"]
_BLOCK_BYTES = 1 << 16


def decode_text(content: bytes, name: str = "The file") -> str:
    """Decode Unicode, or Windows-1252 with a warning. `name` is what the messages call the file."""
    return str(_best_match(content, name))


def file_encoding(path: Path) -> str:
    """As `decode_text` would choose, for a file too large to read at once. Its first accents decide."""
    with path.open("rb") as file:
        while (block := file.read(_BLOCK_BYTES)) and block.isascii() and b"\0" not in block:
            pass
        while not block[-1:].isascii() and (more := file.read(4)):  # Do not cut a character in two.
            block += more
    return _best_match(block, path.name).encoding


def _best_match(content: bytes, name: str) -> "CharsetMatch":
    import charset_normalizer  # Imported here to keep it out of `--help`.

    # The library ranks encodings by how much the result looks like prose, which misreads short files and
    # tables (tests/data/test_encoding.py). So it lists those that decode, and our order picks among them.
    matches = charset_normalizer.from_bytes(
        content, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    # Nearly any bytes decode as Windows-1252, including binary files and damaged Unicode.
    cannot_be_legacy = b"\0" in content or content.startswith(codecs.BOM_UTF8)
    if match is None or (match.encoding == "cp1252" and cannot_be_legacy):
        raise RequestError(f"{name} is not UTF-8 text. Save it as UTF-8.")
    if match.encoding == "cp1252":
        warn(f"{name} is not UTF-8, so it was read as Windows-1252.")
    return match
