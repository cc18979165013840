"""dataset=hf: a Hugging Face dataset that is a table, or that has a column of images."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from runner.data.sources.cache import Cache
from runner.data.sources.image_list import Decoding, Entry, decode_images
from runner.data.sources.labelled import Labelled
from runner.data.sources.read import Features
from runner.data.sources.tables.cached import ParsedTable, parse_once
from runner.data.sources.tables.headings import find_columns, quoted
from runner.data.sources.tables.hub_table import HubTable, open_hub_table
from runner.data.sources.tables.source import choose_splitter, given_parts, prepare
from runner.data.sources.tables.table_targets import read_table_targets
from runner.data.sources.texts.labelled_texts import LabelledTexts
from runner.errors import RequestError
from runner.spec.components import DatasetSpec
from runner.spec.table import HubOptions
from runner.spec.task_traits import Wanted

_IMAGES_AT_ONCE = 64


def read_hub(
    cache: Cache, dataset: DatasetSpec, size: int | None, wanted: Wanted = "auto", **keys: Any
) -> Labelled | Features | LabelledTexts:
    options = HubOptions(**keys)
    table = open_hub_table(options)
    image = None if options.text else find_image_column(table, options)
    if options.target is None:
        labelled = [name for name in table.known_categories if name not in (options.ignore or ())]
        labelled = labelled or [name for name in table.headings if image and name in ("label", "labels")]
        options = options.model_copy(update={"target": labelled if len(labelled) == 1 else None})
    targets = find_columns(table.source, table.headings, options.target or (), "Correct dataset.target.")
    if wanted == "auto" and len(targets) == 1 and table.class_names(targets[0]):
        wanted = "classes" if hasattr(table.features[targets[0]], "names") else "labels"
    if image:
        unused = [name for name in table.headings if name not in targets]
        options = options.model_copy(update={"ignore": tuple(unused)})
    identity = [options.repo, *map(str, table.files)]
    parsed = parse_once(identity, table.files, lambda: table, options, wanted == "labels", cache)
    if image is None:
        return prepare(parsed, options, dataset, wanted)
    how = Decoding(size, options.channels, options.fit)
    return _read_images(table, image, parsed, how, cache, options.skip_unreadable, wanted)


def find_image_column(table: HubTable, options: HubOptions) -> str | None:
    images = [name for name, feature in table.features.items() if type(feature).__name__ == "Image"]
    if options.image_column:
        return find_columns(f"Among its images, {table.source}", images, [options.image_column], "")[0]
    images = [name for name in images if name not in (options.ignore or ())]
    if len(images) > 1:
        raise RequestError(
            f"{table.source} has the images {quoted(images)}. Choose with dataset.image_column."
        )
    return next(iter(images), None)


def _read_images(
    table: HubTable,
    column: str,
    parsed: ParsedTable,
    how: Decoding,
    cache: Cache,
    skips: bool,
    wanted: Wanted,
) -> Labelled:
    rows, labels, info = read_table_targets(parsed, wanted)
    entries = [Entry(Path(column, str(row)), (), "", table.place(row)) for row in rows.tolist()]
    packed = table.files, lambda: _unpacked(table, column, set(rows.tolist()))
    samples, read = decode_images(Path(table.source), entries, how, cache, skips, True, packed)
    is_read = np.isin(rows, [int(entry.file.name) for entry in read])
    rows, names = rows[is_read], [entry.shown.rpartition(", ")[2] for entry in read]
    return Labelled(
        samples, labels[is_read], info, given_parts(parsed, rows), names, choose_splitter(parsed, rows)
    )


@contextmanager
def _unpacked(table: HubTable, column: str, rows: set[int]) -> Iterator[list[Path]]:
    """A file for the image in each of these rows. A cell holds the image's bytes, or else its path."""
    cells = (cell for chunk in table.chunks([column], _IMAGES_AT_ONCE) for cell in chunk[column].to_pylist())
    with tempfile.TemporaryDirectory() as folder:
        files = []
        for row, cell in enumerate(cells):
            if row in rows:
                content, path = (cell["bytes"], cell["path"]) if cell else (None, None)
                files.append(Path(path) if path and content is None else Path(folder, str(row)))
                if content is not None:
                    files[-1].write_bytes(content)
        yield files
