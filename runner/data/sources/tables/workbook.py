"""A sheet of an Excel or OpenDocument workbook."""

import zipfile
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from runner.common.text import first_line, format_bytes
from runner.data.sources.tables.headings import MAX_TITLE_ROWS, folded, likeness, quoted
from runner.data.sources.tables.rows import Row, trimmed
from runner.data.sources.tables.table import WrittenTable, as_cell
from runner.errors import RequestError, warn

MAX_BYTES = 500 * 10**6  # unpacked, since a sheet is read whole


class Sheet(WrittenTable):
    row_word = "row"

    def __init__(self, path: Path, wanted: Sequence[str], name: str | None) -> None:
        """Without a `name`, it is the first sheet that has the wanted columns."""
        sheets = _read_sheets(path, name)
        headers = {
            title: max(rows, key=lambda row: likeness(row[1], wanted))
            for title, sheet in sheets.items()
            if (rows := list(islice(_rows(sheet), MAX_TITLE_ROWS)))
        }
        if not headers:
            raise RequestError(f"{path} has no cells to read. Check the path and dataset.sheet.")
        found = {title: likeness(cells, wanted)[0] for title, (_, cells) in headers.items()}
        title, *others = [title for title in found if found[title] == max(found.values())]
        if others and found[title]:
            warn(f"Only the sheet '{title}' of {path.name} is read, not {quoted(others)}. See dataset.sheet.")
        self._sheet = sheets[title]
        super().__init__(f"{path}, sheet '{title}'", headers[title], wanted)

    def expected_rows(self) -> int:
        return self._sheet.height

    def all_rows(self) -> Iterator[Row]:
        return _rows(self._sheet)


def _read_sheets(path: Path, name: str | None) -> dict[str, CalamineSheet]:
    try:
        if _unpacked_bytes(path) > MAX_BYTES:
            raise RequestError(
                f"{path} unpacks to more than the limit of {format_bytes(MAX_BYTES)}. "
                "Save it as CSV or Parquet."
            )
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        titles = [title for title in book.sheet_names if name is None or folded(title) == folded(name)]
        if not titles:
            raise RequestError(
                f"{path} has the sheets {quoted(book.sheet_names, 12)}. Correct dataset.sheet."
            )
        return {title: book.get_sheet_by_name(title) for title in titles}
    except (CalamineError, zipfile.BadZipFile) as error:
        raise RequestError(
            f"{path} cannot be read as a workbook: {first_line(error)}. "
            "Save it again without a password, or unpack it if it is an archive."
        ) from None


def _unpacked_bytes(path: Path) -> int:
    if not zipfile.is_zipfile(path):
        return path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return sum(member.file_size for member in archive.infolist())


def _rows(sheet: CalamineSheet) -> Iterator[Row]:
    if sheet.start is None:
        return
    for number, row in enumerate(sheet.iter_rows(), start=1):
        if cells := trimmed(map(as_cell, row)):
            yield number, cells
