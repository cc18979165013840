"""A file with a JSON object in each line, as a table."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from runner.data.sources.tables.headings import name_columns
from runner.data.sources.tables.table import Table, as_cell
from runner.errors import RequestError


class JsonLines(Table):
    def __init__(self, path: Path, wanted: Sequence[str]) -> None:
        self.path, self.source, self._rows = path, str(path), 0
        keys: dict[str, object] = {}
        for _, row in objects(self.path):
            keys |= row
            self._rows += 1
        if not keys:
            raise RequestError(f"{path} has no rows. Check the path.")
        self.headings = name_columns(self.source, list(keys), wanted)
        self._keys = dict(zip(self.headings, keys, strict=True))

    def expected_rows(self) -> int:
        return self._rows

    def chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        rows = objects(self.path)
        while block := list(islice(rows, self.chunk_rows)):
            cells = [[as_cell(row.get(self._keys[name])) for _, row in block] for name in columns]
            yield pa.table(cells, names=list(columns))

    def place(self, row: int) -> str:
        return f"{self.source}, line {next(islice(objects(self.path), row, None))[0]}"


def objects(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each with the number of its line."""
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            try:
                row = json.loads(line) if line.strip() else {}
            except (ValueError, RecursionError):
                row = None
            if not isinstance(row, dict):
                raise RequestError(
                    f'{path}, line {number} is not a JSON object in UTF-8, such as {{"age": 41}}. '
                    "Write one object in each line, with no list around them."
                )
            if row:
                yield number, row
