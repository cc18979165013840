"""Reading dates and times as people write them, as seconds since 1970. A time with a zone becomes UTC."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_PARTS = r"^(?P<day>[^:]*?)(?:(?:^|[T ,]+)(?P<time>\d\d?:\d\d.*))?$"
_TIME = re.compile(
    r"(\d\d?):([0-5]\d)(?::([0-6]\d(?:[.,]\d+)?))?\s*(?:([AP])M)?\s*(?:Z|UTC|GMT)?(?:([-+])(\d\d):?(\d\d)?)?",
    re.IGNORECASE,
)
# A year of two digits needs slashes or full stops: 24-01-15 could begin with it, and 1.2.10 is a version.
_EITHER_ORDER = r"\d\d?[-/.] ?\d\d?[-/.] ?\d{4}|\d\d?/\d\d?/\d\d|\d\d\.\d\d\.\d\d"
_YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?|(19|20)\d\d[-/]\d\d"
_WITH_MONTH_NAME = [
    form.replace("%b", month)
    for form in ("%d %b %Y", "%b %d %Y", "%d %b %y", "%b %Y", "%Y %b %d", "%A %b %d %Y", "%a %d %b %Y")
    for month in ("%b", "%B")
]
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def depends_on_order(cells: pa.Array) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, f"^({_EITHER_ORDER})")).as_py())


def parse_dates(cells: pa.Array, day_first: bool | None) -> np.ndarray:
    """NaN for a cell that is null or no date. Without `day_first`, 01/02/2024 is none."""
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            cells[:100].cast(pa.timestamp("us", zone))  # A cast that fails in every cell is slow.
            return as_seconds(cells.cast(pa.timestamp("us", zone)))
    # Days and times of day are few, even where no two cells are alike.
    day, time = pc.extract_regex(cells, _PARTS).flatten()
    seconds: np.ndarray = _each_once(day, lambda text: _day(text, day_first)) + _each_once(time, _time)
    return seconds


def as_seconds(cells: pa.Array) -> np.ndarray:
    if pa.types.is_date(cells.type):
        cells = cells.cast(pa.timestamp("ms"))
    ticks = cells.cast(pa.int64()).to_numpy(zero_copy_only=False)
    seconds: np.ndarray = ticks / _TICKS_PER_SECOND[cells.type.unit]
    return seconds


def _each_once(cells: pa.Array, read: Callable[[str], float]) -> np.ndarray:
    coded = cells.dictionary_encode()
    values = np.array([*map(read, coded.dictionary.to_pylist()), math.nan])
    return values[coded.indices.fill_null(-1).to_numpy()]  # type: ignore[no-any-return]


def _day(text: str, day_first: bool | None) -> float:
    if not text:
        return 0
    if re.fullmatch(_YEAR_FIRST, text):
        forms = ["%Y %m %d", "%Y %m"]
    elif re.fullmatch(_EITHER_ORDER, text) and day_first is not None:
        forms = ["%d %m %Y", "%d %m %y"] if day_first else ["%m %d %Y", "%m %d %y"]
    else:
        forms = _WITH_MONTH_NAME if re.search(r"\d", text) and re.search("[A-Za-z]{3}", text) else []
    words = re.sub(r"(?:(?<=\d)(?:st|nd|rd|th))?[-/., ]+", " ", text)
    for form in forms:
        with suppress(ValueError):
            return datetime.strptime(words, form).replace(tzinfo=UTC).timestamp()
    return math.nan


def _time(text: str) -> float:
    if not (match := _TIME.fullmatch(text or "0:00")):
        return math.nan
    hours, minutes, seconds, half, sign, zone_hours, zone_minutes = match.groups("0")
    hour = int(hours) if half == "0" else int(hours) % 12 + 12 * (half in "Pp")
    ahead = (int(zone_hours) * 60 + int(zone_minutes)) * (-1 if sign == "-" else 1)
    return (hour * 60 + int(minutes) - ahead) * 60 + float(seconds.replace(",", "."))
