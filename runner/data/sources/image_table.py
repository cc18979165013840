"""dataset=csv: a table of image paths and their labels. Every cell is text, so `NA` and `007` stay."""

import io
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from runner.common.encoding import decode_text
from runner.common.text import format_bytes, some_of
from runner.data.sources.cache import Cache
from runner.data.sources.image_file import ENDINGS
from runner.data.sources.image_list import Decoding, Entry, decode_images, rows_by_part
from runner.data.sources.labelled import PARTS, Labelled
from runner.data.sources.tables.headings import MAX_TITLE_ROWS, simplified
from runner.data.sources.tables.rows import DELIMITERS, Row, read_rows
from runner.data.sources.targets import Columns, read_targets
from runner.errors import RequestError, warn
from runner.spec.task_traits import Wanted

MAX_BYTES = 10**9
# Each column's usual headings, as `simplified` spells them.
_HEADINGS = {
    "image": r"(image|img|photo|picture|file|imagefile)s?(path|name|id)?s?|paths?",
    "label": r"(label|class|category|target|tag)(e?s|name|id)?|y",
    "split": r"split|set|subset|partition",
}


@dataclass(frozen=True)
class _Table:
    headings: list[str]
    delimiter: str
    # The column of each role, and all columns of targets.
    columns: dict[str, int]
    labels: list[int]
    rows: Iterator[Row]


def read_csv(
    path: Path,
    cache: Cache,
    size: int | None,
    image_dir: str | None = None,
    image_column: str | None = None,
    label_column: str | Sequence[str] | None = None,
    split_column: str | None = None,
    channels: int = 3,
    fit: str = "crop",
    skip_unreadable: bool = False,
    wanted: Wanted = "auto",
) -> Labelled:
    table, entries = _open(path, image_dir, [image_column, label_column, split_column], wanted)
    how = Decoding(size, channels, fit)
    samples, entries = decode_images(path, entries, how, cache, skip_unreadable, in_table=True)

    columns = _target_columns(table, entries, wanted)
    labels, target_info = read_targets(
        columns, wanted, lambda row: f"{path}, {entries[row].shown}", prefers_classes=True
    )
    names = [entry.shown.rpartition(" (line ")[0] for entry in entries]
    return Labelled(samples, labels, target_info, rows_by_part(entries), names)


def list_labelled(path: Path, options: Mapping[str, Any], wanted: Wanted) -> tuple[list[Entry], Columns]:
    """The rows and their targets, with nothing decoded. `options` are `read_csv`'s."""
    chosen = [options.get(f"{role}_column") for role in _HEADINGS]
    table, entries = _open(path, options.get("image_dir"), chosen, wanted)
    return entries, _target_columns(table, entries, wanted)


def _open(
    path: Path, image_dir: str | None, chosen: Sequence[Any], wanted: Wanted
) -> tuple[_Table, list[Entry]]:
    image_column, label_column, split_column = chosen
    named = [label_column] if isinstance(label_column, str) else list(label_column or ())
    first = {"image": image_column, "label": next(iter(named), None), "split": split_column}
    table = _find_table(path, _read_text(path), first, named[1:])
    return table, _list_entries(
        path, table, Path(image_dir or path.parent), may_lack_label=wanted == "labels"
    )


def _target_columns(table: _Table, entries: list[Entry], wanted: Wanted) -> Columns:
    cells = np.array([entry.labels for entry in entries]).T
    if table.delimiter == ";" and wanted != "classes":  # Such files come from places with a decimal comma.
        cells = np.array([_with_decimal_points(column) for column in cells])
    return {table.headings[column]: text for column, text in zip(table.labels, cells, strict=True)}


def list_rows(path: Path, image_dir: Path, chosen: Mapping[str, str | None]) -> list[Entry]:
    return _list_entries(path, _find_table(path, _read_text(path), chosen), image_dir)


def _with_decimal_points(cells: np.ndarray) -> np.ndarray:
    are_numbers = all(re.fullmatch(r"-?\d+(,\d+)?", cell) for cell in cells)
    return np.char.replace(cells, ",", ".") if are_numbers else cells


def _list_entries(path: Path, table: _Table, image_dir: Path, may_lack_label: bool = False) -> list[Entry]:
    entries: dict[Path, Entry] = {}
    repeats = []
    for line, cells in table.rows:
        if list(map(simplified, cells)) == list(map(simplified, table.headings)):
            continue  # The headings come again where two files were joined.
        entry = _entry(f"{path}, line {line}", table, cells, image_dir, may_lack_label)
        entry = entry._replace(shown=f"{entry.shown} (line {line})")
        if (first := entries.setdefault(entry.file, entry)) is not entry:
            if (first.labels, first.part) != (entry.labels, entry.part):
                raise RequestError(
                    f"{path} lists {first.shown} again in line {line}, with another label or split. Keep one."
                )
            repeats.append(entry.shown)
    if not entries:
        raise RequestError(f"{path} has headings but no rows. Add a row for each image.")
    if repeats:
        warn(f"Listed more than once, and used once: {some_of(repeats)}.")
    return list(entries.values())


def _entry(place: str, table: _Table, cells: list[str], image_dir: Path, may_lack_label: bool) -> Entry:
    if len(cells) > len(table.headings):
        raise RequestError(
            f"{place} has {len(cells)} cells for {len(table.headings)} headings. "
            "Put quotes around a cell that holds the separator."
        )
    cells = cells + [""] * (len(table.headings) - len(cells))
    values = {role: cells[column] for role, column in table.columns.items()}
    for role, value in values.items():
        if not value and not (role == "label" and may_lack_label):
            raise RequestError(f"{place} ('{cells[0][:60]}') has no {role}. Fill it in, or remove the row.")
        if "\n" in value or "\r" in value:
            raise RequestError(f"{place}: the {role} runs over several lines. Close its quotes.")
    part = PARTS.get(values.get("split", "train").lower())
    if part is None:
        raise RequestError(f"{place}: the split is '{values['split']}'. Write train, val or test.")
    labels = tuple(cells[column] for column in table.labels)
    return Entry(locate(image_dir, values["image"]), labels, part, values["image"])


def locate(image_dir: Path, written: str) -> Path:
    """Try the path as written, then with forward slashes, either form of accents, or an added ending."""
    slashed = written.replace("\\", "/")
    names = [written, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD"))]
    for name in [*names, *(slashed + ending for ending in (".jpg", ".png", ".jpeg"))]:
        if os.path.isfile(file := image_dir / name):  # noqa: PTH113 (pathlib raises on a name too long)
            return file
    return image_dir / slashed


def _read_text(path: Path) -> str:
    if not path.is_file():
        raise RequestError(f"{path} is not a file. Give the CSV file, or use dataset=folder.")
    if path.stat().st_size > MAX_BYTES:
        raise RequestError(
            f"{path} is larger than the limit of {format_bytes(MAX_BYTES)}. Check dataset.path."
        )
    content = path.read_bytes()
    # An Excel workbook is a zip archive.
    if content.startswith(b"PK\x03\x04") or "\0" in (text := decode_text(content, path.name)):
        raise RequestError(f"{path} is not text in UTF-8. From a spreadsheet, save it as 'CSV UTF-8'.")
    return text


def _find_headings(
    path: Path, text: str, chosen: Mapping[str, str | None]
) -> tuple[str, list[str], Iterator[Row]]:
    """The separator, the first row that names an image and a label column, and the rows after it.

    csv.Sniffer cannot find the separator below a title, or where cells hold other separators: see
    test_the_sniffer_cannot_find_these_separators.
    """
    widest: list[str] = []
    for delimiter in DELIMITERS:
        rows = read_rows(path, io.StringIO(text, newline=""), delimiter)
        with suppress(RequestError):  # Under the wrong separator, quotes may look unclosed.
            for _, cells in islice(rows, MAX_TITLE_ROWS):
                if all(matching_columns(cells, role, chosen[role]) for role in ("image", "label")):
                    return delimiter, cells, rows
                widest = max(widest, cells, key=len)
    raise _no_headings(path, widest, chosen)


def _find_table(
    path: Path, text: str, chosen: Mapping[str, str | None], further_labels: Sequence[str | None] = ()
) -> _Table:
    delimiter, cells, rows = _find_headings(path, text, chosen)
    found = {role: matching_columns(cells, role, name) for role, name in chosen.items()}
    for role, columns in found.items():
        if len(columns) > 1:
            names = " or ".join(f"'{cells[column]}'" for column in columns)
            raise RequestError(
                f"In {path}, the {role} could be {names}. Choose with dataset.{role}_column=NAME."
            )
        if chosen[role] and not columns:
            raise _no_headings(path, cells, chosen)
    labels = found["label"]
    for name in further_labels:
        if not (columns := matching_columns(cells, "label", name)):
            raise _no_headings(path, cells, {"label": name})
        labels = [*labels, columns[0]]
    return _Table(
        cells, delimiter, {role: columns[0] for role, columns in found.items() if columns}, labels, rows
    )


def matching_columns(cells: list[str], role: str, name: str | None) -> list[int]:
    if name in cells:
        return [column for column, cell in enumerate(cells) if cell == name]
    pattern = _HEADINGS[role] if name is None else re.escape(simplified(name))
    return [column for column, cell in enumerate(cells) if cell and re.fullmatch(pattern, simplified(cell))]


def _no_headings(path: Path, cells: list[str], chosen: Mapping[str, str | None]) -> RequestError:
    if len(cells) == 1:
        return RequestError(
            f"{path} has a single column. It needs one of images and one of labels, separated by commas, "
            "semicolons, tabs or bars."
        )
    if not cells or any(Path(cell).suffix.lower() in ENDINGS for cell in cells):
        return RequestError(f"{path} has no row of headings. Begin it with one, such as: path,label")
    lacking = [
        role
        for role, name in chosen.items()
        if (name or role != "split") and not matching_columns(cells, role, name)
    ]
    return RequestError(
        f"{path} has the columns {some_of([f'{cell!r}' for cell in cells], 12)}. "
        f"Say which to use: {' '.join(f'dataset.{role}_column=NAME' for role in lacking)}"
    )
