"""Image files with their labels or masks."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from torch import Tensor

from runner.common.text import some_of
from runner.data.loaders.loaders import Loader
from runner.data.sources import folder, image_table
from runner.data.sources.image_file import ENDINGS, NotAnImageError, UnreadableError, inspect_upright
from runner.data.sources.image_list import Entry
from runner.data.sources.mask_file import fit_mask, read_classes
from runner.data.sources.mask_pairs import Pair, find_pairs
from runner.data.sources.targets import Columns
from runner.errors import RequestError, warn
from runner.inference.inputs import explaining_folder
from runner.inference.labelled.parts import Parts, paired, scored, target_info
from runner.inference.labelled.true_values import encode_targets, resized_mask
from runner.inference.predictor import Predictor
from runner.spec.components import DatasetSpec


def from_folder(predictor: Predictor, path: Path, dataset: DatasetSpec) -> Parts:
    with explaining_folder():
        entries = folder.list_images(path, may_have_one_class=True)
    columns = {"folder": np.array([entry.labels[0] for entry in entries])}
    return _from_entries(predictor, dataset, entries, columns, is_folder=True)


def from_image_table(predictor: Predictor, path: Path, dataset: DatasetSpec) -> Parts:
    entries, columns = image_table.list_labelled(path, dataset.arguments, target_info(predictor).kind)
    return _from_entries(predictor, dataset, entries, columns, is_folder=False)


def _from_entries(
    predictor: Predictor, dataset: DatasetSpec, entries: list[Entry], columns: Columns, is_folder: bool
) -> Parts:
    skips, left_out = dataset.arguments.get("skip_unreadable"), []

    def is_kept(entry: Entry) -> bool:
        try:
            if skips or entry.file.suffix.lower() not in ENDINGS:
                predictor.prepare(entry.file)
        except UnreadableError as error:
            if skips or (is_folder and isinstance(error, NotAnImageError)):
                left_out.append(f"{entry.shown}: {error}")
                return False
        return True

    def load(part: str) -> Loader:
        if not (rows := [row for row, entry in enumerate(entries) if entry.part == part and is_kept(entry)]):
            raise RequestError(f"{dataset.path} has no images that can be read. Check dataset.path.")
        kept = {name: column[rows] for name, column in columns.items()}
        targets = encode_targets(kept, target_info(predictor), lambda n: entries[rows[n]].shown)
        return paired(predictor, predictor.read([entries[row].file for row in rows]), targets)

    parts = {name: load(part) for name, part in scored({e.part: e.part for e in entries}).items()}
    if left_out:
        warn(f"Left out: {some_of(left_out, between='; ')}.")
    return parts


def from_masks(predictor: Predictor, path: Path, dataset: DatasetSpec) -> Parts:
    record, options = predictor.preprocessing, dataset.arguments
    masks, decoding = target_info(predictor).masks, record.inputs.decoding
    if masks is None or decoding is None:
        raise RequestError("The trial did not learn to segment image files. Give data like its own.")
    with explaining_folder():
        pairs = find_pairs(path, options["image_folder"], options["mask_folder"], options["skip_unpaired"])

    def targets(listed: list[Pair]) -> Iterator[Tensor]:
        for pair in listed:
            try:
                classes = read_classes(pair.mask, masks, options["threshold"])
            except UnreadableError as error:
                raise RequestError(f"Cannot use {pair.mask}: {error}.") from None
            if classes.shape[::-1] != inspect_upright(pair.image)[0]:
                raise RequestError(f"{pair.mask} differs in size from {pair.image}. Give both one size.")
            fitted = fit_mask(classes, decoding.side, decoding.fit) if decoding.side else classes
            yield resized_mask(fitted, record.input_shape)

    grouped = {part: [pair for pair in pairs if pair.part == part] for part in {pair.part for pair in pairs}}
    return {
        name: paired(predictor, predictor.read([pair.image for pair in listed]), targets(listed))
        for name, listed in scored(grouped).items()
    }
