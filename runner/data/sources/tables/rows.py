"""The rows of a CSV file, one at a time, each with the number of its line."""

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path

from runner.errors import RequestError

DELIMITERS = ",;\t|"

# A line's number, and its cells.
Row = tuple[int, list[str]]


def read_rows(path: Path, lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    # Files that were joined have a byte order mark each.
    reader = csv.reader((line.lstrip("\ufeff") for line in lines), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            if cells := trimmed(row):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise RequestError(f"{path}, line {line}: {error}. Look for a quote that is not closed.") from None


def trimmed(row: Iterable[str]) -> list[str]:
    """Without the spaces around the cells, and without the empty cells at the end."""
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells
