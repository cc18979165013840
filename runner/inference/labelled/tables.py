"""A table's rows with their targets, from a file or from a Hugging Face dataset."""

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from runner.data.loaders.loaders import Loader
from runner.data.sources.image_file import formats
from runner.data.sources.tables.encoding import read_rows
from runner.data.sources.tables.files import open_table
from runner.data.sources.tables.headings import find_columns
from runner.data.sources.tables.hub import find_image_column
from runner.data.sources.tables.hub_table import HubTable, open_hub_table
from runner.data.sources.tables.table import Table
from runner.data.sources.targets import Columns
from runner.errors import RequestError, warn
from runner.inference import texts
from runner.inference.inputs import Chunk, Inputs
from runner.inference.labelled import tokenized
from runner.inference.labelled.parts import Parts, paired, scored, target_info
from runner.inference.labelled.true_values import encode_targets
from runner.inference.predictor import Predictor
from runner.records.table_encoding import TableEncoding
from runner.spec.components import DatasetSpec
from runner.spec.table import HubOptions, TableOptions


def from_file(predictor: Predictor, path: Path, dataset: DatasetSpec) -> Parts:
    options = TableOptions(**dataset.arguments)
    encoding = _encoding(predictor, options)
    table = open_table(path, [column.name for column in encoding.columns or encoding.targets], options.sheet)
    return {"all": _from_table(predictor, table, encoding, options)}


def from_hub(predictor: Predictor, dataset: DatasetSpec) -> Parts:
    options = HubOptions(**dataset.arguments)
    whole = open_hub_table(options)
    tables = scored({part: HubTable(whole.source, {part: split}) for part, split in whole.splits.items()})
    if not predictor.preprocessing.inputs.table and (image := find_image_column(whole, options)):
        return {name: _from_images(predictor, table, image, options) for name, table in tables.items()}
    encoding = _encoding(predictor, options)
    return {name: _from_table(predictor, table, encoding, options) for name, table in tables.items()}


def _encoding(predictor: Predictor, options: TableOptions) -> TableEncoding:
    """The trial's own. The targets' columns may have other names here."""
    if (encoding := predictor.preprocessing.inputs.table) is None:
        raise RequestError("The trial was not trained on a table. Give data like its own.")
    if options.target in (
        None,
        TableOptions(target=predictor.restored.spec.dataset.arguments.get("target")).target,
    ):
        return encoding
    if len(options.target) != len(encoding.targets):
        raise RequestError(f"The trial learned {len(encoding.targets)} columns. Correct dataset.target.")
    renamed = [
        old.model_copy(update={"name": new})
        for old, new in zip(encoding.targets, options.target, strict=True)
    ]
    return encoding.model_copy(update={"targets": renamed})


def _from_table(predictor: Predictor, table: Table, encoding: TableEncoding, options: TableOptions) -> Loader:
    chunks = [(rows.inputs, rows.targets) for rows in read_rows(table, encoding, with_targets=True)]
    if not chunks:
        raise RequestError(f"{table.source} has headings but no rows. Check the file.")
    columns = {name: np.concatenate([targets[name] for _, targets in chunks]) for name in chunks[0][1]}
    rows, targets = _labelled_rows(predictor, table, columns)
    if format := predictor.preprocessing.inputs.tokens:
        cells = list(
            texts.read_texts(table, format.model_copy(update={"columns": options.text or format.columns}))
        )
        tokens = texts.tokenize([cells[row] for row in rows], predictor.restored.tokenizer, format)
        return tokenized.labelled_loader(predictor, tokens, targets.numpy())
    inputs = np.concatenate([inputs for inputs, _ in chunks])[rows]
    return paired(predictor, Inputs(iter([Chunk(rows.tolist(), inputs)]), len(rows)), targets)


def _from_images(predictor: Predictor, table: HubTable, image: str, options: HubOptions) -> Loader:
    learned = [name for name in target_info(predictor).columns if name in table.headings]
    wanted = options.target or learned or table.known_categories[:1] or ["label"]
    headings = find_columns(table.source, table.headings, wanted, "Set dataset.target.")
    columns: dict[str, np.ndarray] = {}
    for name in headings:
        cells = [cell for chunk in table.chunks([name]) for cell in chunk[name].to_pylist()]
        listed = [";".join(map(str, cell)) if isinstance(cell, list) else cell for cell in cells]
        columns[name] = np.array(["" if cell is None else str(cell) for cell in listed])
    rows, targets = _labelled_rows(predictor, table, columns)

    def images() -> Iterator[Image.Image | Path]:
        cells = (
            cell for chunk in table.chunks([image], predictor.batch) for cell in chunk[image].to_pylist()
        )
        kept = set(rows.tolist())
        for cell in (cell for row, cell in enumerate(cells) if row in kept):
            yield (
                Image.open(io.BytesIO(cell["bytes"]), formats=formats())
                if cell["bytes"]
                else Path(cell["path"])
            )

    return paired(predictor, predictor.read(images()), targets, len(rows))


def _labelled_rows(predictor: Predictor, table: Table, columns: Columns) -> tuple[np.ndarray, torch.Tensor]:
    """As in training, a row without its target is left out, unless that is an empty list of labels."""
    info = target_info(predictor)
    is_filled = np.all([~np.isnan(c) if c.dtype.kind == "f" else c != "" for c in columns.values()], axis=0)
    rows = np.flatnonzero(is_filled | (info.kind == "labels" and len(columns) == 1))
    if not rows.size:
        raise RequestError(f"No row of {table.source} has its target. To get answers for them, use predict.")
    if lacking := len(is_filled) - len(rows):
        warn(f"{lacking:,} of the {len(is_filled):,} rows are left out, as their target is missing.")
    kept = {name: column[rows] for name, column in columns.items()}
    return rows, encode_targets(kept, info, lambda row: table.place(int(rows[row])))
