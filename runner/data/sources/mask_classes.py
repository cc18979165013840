"""Deciding which classes the values in a dataset's masks stand for."""

import colorsys
import re
from collections.abc import Collection, Sequence

from runner.common.text import some_of
from runner.data.sources.mask_file import GREY, IGNORED, MaskSurvey, spell_value
from runner.errors import RequestError
from runner.records.targets import MaskEncoding, MaskInfo, TargetInfo

# With this many values that never fill an area, the masks are taken to have been smoothed.
_MIN_SMOOTHED_VALUES = 3
# Class numbers may have gaps, but grey levels that were spread out to be seen have far wider ones.
_MAX_GAPS = 32
_GOLDEN_RATIO = 0.618034


def find_classes(
    surveys: Sequence[MaskSurvey], names: Sequence[str] | None, ignore_value: object
) -> tuple[TargetInfo, list[str]]:
    """Also returns what the user should be told."""
    encoding = _common_encoding(surveys)
    colours: dict[int, int] = {}
    solid, notes = set(), []
    for survey in sorted(surveys, key=lambda survey: survey.encoding == "palette"):
        for own, colour in survey.colours.items():
            value = own if encoding == "palette" else colour if encoding == "colour" else colour // GREY
            colours[value] = colour
            solid |= {value} if own in survey.solid else set()

    if ignore_value != "auto":
        ignored = _parse_values(ignore_value, encoding)
    elif ignored := {IGNORED} if encoding != "colour" and marks_ignored(colours) else set():
        notes.append(
            f"The masks' value {IGNORED} is taken to mark pixels that do not count. "
            "If it is a class, add dataset.ignore_value=null."
        )
    values = sorted(colours.keys() - ignored)
    shown = [spell_value(value, encoding) for value in values]
    if len(values) >= IGNORED + 1 or (not names and len(set(values) - solid) >= _MIN_SMOOTHED_VALUES):
        raise RequestError(
            f"The masks have {len(values):,} values ({some_of(shown, 8)}), so their edges seem to have been "
            "smoothed, as resizing and JPEG do. Save them again without that or, for two classes, add "
            f"dataset.threshold=128. If each is a class (at most {IGNORED}), list them in dataset.names."
        )
    if names:
        values, shown = _named(values, list(names), ignored, encoding)
    if len(values) < 2:
        raise RequestError(
            f"The masks have {f'only the value {shown[0]}' if shown else 'no pixel that counts'}, and two "
            "classes are needed. Check the masks and dataset.ignore_value."
        )
    own_colours = [colours.get(value, 0) for value in values]
    has_colours = encoding != "grey" and len(set(own_colours)) == len(values)
    masks = MaskInfo(
        encoding=encoding,
        values=values,
        ignored=sorted(ignored),
        colours=own_colours if has_colours else distinct_colours(len(values)),
    )
    return TargetInfo(kind="masks", names=shown, masks=masks, reason="each image has a mask"), notes


def marks_ignored(values: Collection[int]) -> bool:
    """Whether 255 stands beside class numbers. Beside 0 alone, or 0 and 128, it is white: a class."""
    others = set(values) - {IGNORED}
    return IGNORED in values and 0 < max(others, default=0) < min(IGNORED, 2 * len(others) + _MAX_GAPS)


def distinct_colours(count: int) -> list[int]:
    """Black, and then hues that lie far from their neighbours."""
    hues = (colorsys.hsv_to_rgb(number * _GOLDEN_RATIO % 1, 0.8, 1) for number in range(count - 1))
    return [0, *(int.from_bytes(bytes(round(255 * share) for share in rgb)) for rgb in hues)]


def _common_encoding(surveys: Sequence[MaskSurvey]) -> MaskEncoding:
    """Tools that shrink PNG files give each its own palette, or none. Then only the colours agree."""
    encodings = {survey.encoding for survey in surveys}
    entries = {
        entry for survey in surveys if survey.encoding == "palette" for entry in survey.colours.items()
    }
    is_one_palette = len(entries) == len(dict(entries))
    is_grey = all(colour % GREY == 0 for survey in surveys for colour in survey.colours.values())
    colours = [colour for _, colour in sorted(entries)]
    # Such a tool may also list white before black.
    is_reordered = colours != sorted(colours) and len(set(colours)) == len(colours)
    if is_grey:
        return "palette" if encodings == {"palette"} and is_one_palette and not is_reordered else "grey"
    return "palette" if is_one_palette and "colour" not in encodings else "colour"


def _named(
    values: list[int], names: list[str], ignored: set[int], encoding: MaskEncoding
) -> tuple[list[int], list[str]]:
    """The names are those of the values that occur, or of all numbers from 0."""
    if twice := sorted({f"'{name}'" for name in names if names.count(name) > 1}):
        raise RequestError(f"The classes' names have {some_of(twice)} twice. Give each class its own.")
    if len(names) == len(values):
        return values, names
    if encoding != "colour" and max(values, default=0) < len(names) <= IGNORED:
        kept = [value for value in range(len(names)) if value not in ignored]
        return kept, [names[value] for value in kept]
    raise RequestError(
        f"There are {len(names)} names of classes ({some_of(names)}), but the masks have {len(values)} "
        f"values: {some_of([spell_value(value, encoding) for value in values], 30)}. Give a name for "
        "each, in that order, or set dataset.ignore_value."
    )


def _parse_values(given: object, encoding: MaskEncoding) -> set[int]:
    values = set()
    for each in given if isinstance(given, list | tuple) else [] if given is None else [given]:
        if encoding == "colour" and re.fullmatch("#[0-9a-fA-F]{6}", str(each)):
            values.add(int(str(each)[1:], 16))
        elif encoding != "colour" and str(each).isdecimal():
            values.add(int(str(each)))
        else:
            kind = (
                "a colour, as in \"dataset.ignore_value='#e0e0c0'\"" if encoding == "colour" else "a number"
            )
            raise RequestError(f"dataset.ignore_value={each} is no value of these masks. Give {kind}.")
    return values
