"""A parsed table in the cache, so that a sweep reads its file once. Each "sample" there is a column."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from runner.common import machine
from runner.common.text import format_bytes
from runner.data.sources.cache import Cache, Samples
from runner.data.sources.labelled import Parts
from runner.data.sources.tables.features import Values
from runner.data.sources.tables.roles import Roles, assign_roles
from runner.errors import RequestError, TrialWarning, keeping_warnings, warn
from runner.records.table_encoding import ColumnFormat
from runner.spec.table import TableOptions

if TYPE_CHECKING:
    from runner.data.sources.tables.table import Table

# Raise this whenever the same file would be parsed differently.
_FORMAT = 2


class ParsedTable:
    def __init__(self, samples: Samples, open_table: Callable[[], "Table"]) -> None:
        self._samples, self._open_table, facts = samples, open_table, samples.facts
        self._columns = {column["name"]: number for number, column in enumerate(facts["formats"])}
        self.formats = {column["name"]: ColumnFormat(**column) for column in facts["formats"]}
        self.source: str = facts["source"]
        self.rows: int = facts["rows"]
        self.roles = Roles(**facts["roles"])
        # Where each required column is first missing.
        self.first_gaps: dict[str, str] = facts["first_gaps"]
        self.parts: Parts = {part: np.arange(*span) for part, span in facts["parts"].items()}

    def values(self, name: str) -> Values:
        number = self._columns[name]
        return Values(self._samples.read([number])[0, : self.rows], self._samples.facts["names"][number])

    def texts(self) -> dict[str, list[str]]:
        """The columns of `dataset.text`, cell for cell as they are written."""
        with warnings.catch_warnings(action="ignore", category=TrialWarning):
            columns = self._open_table().texts(self.roles.texts)
        return {name: cells[: self.rows] for name, cells in columns.items()}

    def place(self, row: int) -> str:
        with warnings.catch_warnings(action="ignore", category=TrialWarning):
            return self._open_table().place(row)


def parse_once(
    identity: object,
    files: Sequence[Path],
    open_table: Callable[[], "Table"],
    options: TableOptions,
    lists_labels: bool,
    cache: Cache,
) -> ParsedTable:
    """With `lists_labels`, a single target is text, so that "1,2" is two labels and not a number."""

    def decode(facts: dict[str, Any]) -> Iterator[np.ndarray]:
        with keeping_warnings() as warned:
            yield from _parse(open_table(), options, lists_labels, cache, facts)
        facts["warnings"] = warned

    source = (_FORMAT, identity, options.model_dump(exclude={"max_categories"}), lists_labels)
    return ParsedTable(cache.get(source, files, decode), open_table)


def require_memory(source: str, rows: int, inputs: int) -> None:
    """The encoded table is held whole, as float32."""
    if (needed := 4 * rows * inputs) > (available := machine.likely_available_memory()):
        raise RequestError(
            f"{source} needs about {format_bytes(needed)} of memory for {rows:,} rows of {inputs:,} inputs, "
            f"and {format_bytes(available)} is available. Use fewer rows, list columns in dataset.ignore, "
            "or lower dataset.max_categories."
        )


def _parse(
    table: "Table", options: TableOptions, lists_labels: bool, cache: Cache, facts: dict[str, Any]
) -> Iterator[np.ndarray]:
    # A trial finds the table in the cache, and is spared these imports of pyarrow.
    from runner.data.sources.tables.parsing import Parser
    from runner.data.sources.tables.transposing import transpose

    roles = assign_roles(table.source, table.headings, options)
    if lists_labels and len(roles.targets) == 1:
        roles = replace(roles, categories=[*roles.categories, *roles.targets])
    roles = replace(roles, categories=[*roles.categories, *table.known_categories])
    names = list(dict.fromkeys([*roles.required, *roles.inputs]))
    require_memory(table.source, table.expected_rows(), len(roles.inputs))
    cache.require_room(8 * table.expected_rows() * len(names))

    facts.update(formats=[], names=[], first_gaps={}, source=table.source, parts=table.parts)
    are_totals = []
    with transpose(table.chunks(names)) as transposed:
        if transposed.rows < 2:
            raise RequestError(f"{table.source} has too few rows below its headings to train and validate.")
        for column, values in Parser(table, roles, options).parse(transposed, names):
            facts["formats"].append(column.model_dump())
            facts["names"].append(values.names)
            if column.name in roles.required and (gaps := np.isnan(values.numbers)).any():
                facts["first_gaps"][column.name] = table.place(int(gaps.argmax()))
            if column.kind == "numbers":
                are_totals.append(_ends_in_total(values.numbers))
            yield values.numbers[None]
            cache.progress(len(facts["formats"]), len(names))
    facts["rows"] = transposed.rows
    if not table.parts and sum(are_totals) >= min(2, max(1, len(are_totals))):
        facts["rows"] -= 1
        warn(f"{table.place(facts['rows'])} is left out: it holds the totals of the rows above.")
    parsed = {column["name"] for column in facts["formats"]}
    facts["roles"] = asdict(replace(roles, inputs=[name for name in roles.inputs if name in parsed]))


def _ends_in_total(numbers: np.ndarray) -> bool:
    above, last = numbers[:-1], numbers[-1]
    # In a column of small or signed numbers, the last may be the others' sum by chance.
    return bool(last > 3 * np.nanmax(np.abs(above), initial=0) and np.isclose(np.nansum(above), last, 1e-4))
