"""Reading numbers as people write them: 1,234.5 or 1.234,5, with a currency, a per cent sign or a unit."""

import re
from collections import Counter
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Spaces of several widths, and Swiss apostrophes.
_GAPS = " \u00a0\u2009\u202f"
_GROUPING = _GAPS + "'\u2019"
_MINUS = "\\-\u2212\u2013"
_CURRENCY = r"[A-Z]{0,2}[$¢-¥₠-₿]"
_UNIT = re.compile(
    rf"[(+{_MINUS}]?(?:({_CURRENCY}|[A-Z]{{3}}(?=\s))\s*)?[+{_MINUS}]?[.,]?\d(?:[\d.,{_GROUPING}]*\d)?"
    rf"(?:\s*({_CURRENCY}|[%‰]|°[CF]?)|\s+([^\W\d][\w/²³]{{0,9}}\.?))?[)-]?"
)


def find_unit(cells: list[str]) -> str:
    """The most common of the signs or words that stand beside these numbers."""
    matches = filter(None, map(_UNIT.fullmatch, cells))
    units = Counter(unit for match in matches for unit in match.groups() if unit)
    return max(units, key=units.__getitem__, default="")


def is_currency(unit: str) -> bool:
    return bool(re.fullmatch(_CURRENCY, unit))


def parse_numbers(cells: pa.Array, decimal_comma: bool, unit: str = "") -> np.ndarray:
    """NaN for a cell that is null, or is no such number."""
    if not unit and not (decimal_comma and contains(cells, ".")):
        plain = pc.replace_substring(cells, ",", ".") if decimal_comma else cells
        with suppress(pa.ArrowInvalid):
            _floats(plain[:100])  # A cast that fails in every cell is slow.
            return _floats(plain)

    decimal, thousands = ",." if decimal_comma else ".,"
    groups = f"[{thousands}{_GROUPING}]"
    # In India, the groups before the last have two digits.
    whole = rf"(\d+|[1-9]\d{{0,2}}({groups}\d{{3}})+|[1-9]\d?(,\d\d)+{groups}\d{{3}})"
    digits = rf"({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?"
    beside = f"([{_GAPS}]*{re.escape(unit)}[{_GAPS}]*)?" if unit else ""
    amount, sign = f"{beside}{digits}{beside}", f"[+{_MINUS}]"
    # Accountants write a negative amount in brackets, or with the minus sign last.
    number = rf"^({sign}?{amount}|{beside}{sign}{digits}|{beside}\({amount}\){beside}|{amount}-)$"
    bare = pc.if_else(pc.match_substring_regex(cells, number), cells, None)
    if unit:
        bare = pc.replace_substring(bare, unit, "")
    bare = pc.replace_substring_regex(bare, groups, "")
    is_negative = pc.match_substring_regex(bare, f"^[({_MINUS}]|-$").fill_null(False)
    values = _floats(pc.replace_substring(pc.utf8_trim(bare, "()+-\u2212\u2013"), ",", "."))
    return np.where(is_negative.to_numpy(zero_copy_only=False), -values, values)


def contains(cells: pa.Array, mark: str) -> bool:
    # The first cells usually decide it.
    return any(pc.any(pc.match_substring(some, mark)).as_py() for some in (cells[:100], cells))


def _floats(cells: pa.Array) -> np.ndarray:
    values: np.ndarray = cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return values
