"""dataset=table: a table's rows as a model's inputs, with all that is fitted taken from the training rows."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from runner.data.sources.cache import Cache
from runner.data.sources.labelled import PARTS, Parts, Splitter, split_rows
from runner.data.sources.read import Features
from runner.data.sources.tables.cached import ParsedTable, parse_once, require_memory
from runner.data.sources.tables.checks import Checks, are_row_numbers
from runner.data.sources.tables.features import write_features
from runner.data.sources.tables.fitting import fit_column
from runner.data.sources.tables.headings import folded, is_unnamed, quoted
from runner.data.sources.tables.splitting import ByGroup, ByTime
from runner.data.sources.tables.table_targets import describe_targets, read_table_targets
from runner.data.sources.targets import standardise
from runner.data.sources.texts.labelled_texts import LabelledTexts
from runner.errors import RequestError, warn
from runner.records.table_encoding import ColumnEncoding, TableEncoding
from runner.spec.components import DatasetSpec
from runner.spec.table import TableOptions
from runner.spec.task_traits import Wanted

if TYPE_CHECKING:
    from runner.data.sources.tables.table import Table


def read_table(
    path: Path, cache: Cache, dataset: DatasetSpec, wanted: Wanted = "auto", **keys: Any
) -> Features | LabelledTexts:
    options = TableOptions(**keys)

    def open_file() -> "Table":
        from runner.data.sources.tables.files import open_table  # A cached table needs no pyarrow.

        return open_table(path, options.target or (), options.sheet)

    table = parse_once(str(path), [path], open_file, options, wanted == "labels", cache)
    return prepare(table, options, dataset, wanted)


def prepare(
    table: ParsedTable, options: TableOptions, dataset: DatasetSpec, wanted: Wanted
) -> Features | LabelledTexts:
    labelled, labels, info = read_table_targets(table, wanted)
    parts = split_rows(
        given_parts(table, labelled), labels, info.classes, dataset, choose_splitter(table, labelled)
    )
    labels, info = standardise(labels, info, parts["train"])
    rows = {part: labelled[each] for part, each in parts.items()}

    by_part = {part: labels[each] for part, each in parts.items()}
    encoding = TableEncoding(columns=[], targets=describe_targets(table, info), missing=options.missing)
    if options.text:
        return LabelledTexts(_texts(table), by_part, rows, info, encoding)

    checks = Checks(parts["train"], labels, info)
    encoding.columns = _fit(table, labelled, rows["train"], options.max_categories, checks)
    inputs = _encode(table, encoding, rows)
    checks.compare_parts(inputs)
    return Features(inputs, by_part, rows, info, encoding)


def _texts(table: ParsedTable) -> dict[str, list[str]]:
    columns = table.texts()
    for name, cells in columns.items():
        if empty := [row for row, cell in enumerate(cells) if not cell.strip()]:
            if len(empty) == len(cells):
                raise RequestError(f"'{name}' is empty in every row of {table.source}. Correct dataset.text.")
            warn(
                f"'{name}' is empty in {len(empty):,} of the {len(cells):,} rows, which are still used. "
                f"The first is {table.place(empty[0])}."
            )
    return columns


def given_parts(table: ParsedTable, labelled: np.ndarray) -> Parts:
    """Positions among the `labelled` rows."""
    parts = table.parts or {"train": labelled}
    if name := table.roles.split:
        numbers, words = _complete(table, name, labelled), table.values(name).names
        if odd := [word for word in words if folded(word) not in PARTS]:
            raise RequestError(f"In {table.source}, '{name}' has {quoted(odd)}. Write train, val or test.")
        marks = np.array([PARTS[folded(word)] for word in words])[numbers.astype(np.int64)]
        parts = {part: labelled[marks == part] for part in PARTS.values()}
    found = {part: np.flatnonzero(np.isin(labelled, rows)) for part, rows in parts.items()}
    return {part: positions for part, positions in found.items() if positions.size}


def choose_splitter(table: ParsedTable, labelled: np.ndarray) -> Splitter | None:
    group, time = table.roles.group, table.roles.time
    groups = None if group is None else _complete(table, group, labelled)
    if time is None:
        return None if groups is None else ByGroup(groups)
    if table.formats[time].kind == "categories":
        raise RequestError(
            f"'{time}' holds names such as {quoted(table.values(time).names[:1])}, which have no order. "
            "dataset.time takes a column of numbers, or of dates such as 2024-12-31."
        )
    return ByTime(_complete(table, time, labelled), groups)


def _complete(table: ParsedTable, name: str, rows: np.ndarray) -> np.ndarray:
    numbers: np.ndarray = table.values(name).numbers[rows]
    if (gaps := rows[np.isnan(numbers)]).size:
        raise RequestError(
            f"{table.place(int(gaps[0]))}: '{name}' is missing, and it decides the split. "
            "Fill it in, or remove the row."
        )
    return numbers


def _fit(
    table: ParsedTable, labelled: np.ndarray, train_rows: np.ndarray, max_categories: int, checks: Checks
) -> list[ColumnEncoding]:
    columns, constant = [], []
    for name in table.roles.inputs:
        column, values = table.formats[name], table.values(name)
        trained = values.take(train_rows)
        if is_unnamed(name) and column.kind == "numbers" and are_row_numbers(values.numbers):
            warn(f"'{name}' is left out: it has no heading, and only numbers the rows.")
        elif fitted := fit_column(column, trained, max_categories):
            columns.append(fitted)
            checks.look_at(column, values.numbers[labelled], is_time=name == table.roles.time)
        elif column.kind == "categories" and not _is_constant(trained.numbers):
            warn(f"'{name}' looks like an ID, and is left out: no two training rows have the same value.")
        elif not is_unnamed(name):
            constant.append(name)
    if constant:
        warn(f"Left out, as they are the same in every training row: {quoted(constant)}.")
    if not columns:
        raise RequestError(
            f"{table.source} has nothing to learn from: no other column is left that varies. "
            "Check the file and dataset.ignore."
        )
    return columns


def _is_constant(categories: np.ndarray) -> bool:
    return bool(np.isnan(categories).all() or (categories[0] >= 0 and not np.ptp(categories)))


def _encode(table: ParsedTable, encoding: TableEncoding, rows: Parts) -> Parts:
    require_memory(table.source, sum(map(len, rows.values())), encoding.width)
    inputs = {part: np.zeros((len(each), encoding.width), np.float32) for part, each in rows.items()}
    start = 0
    for column in encoding.columns:
        values = table.values(column.name)
        for part, each in rows.items():
            write_features(column, values.take(each), inputs[part][:, start : start + column.width])
        start += column.width
    return inputs
