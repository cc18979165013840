"""An .npz file with its labels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from runner.data.loaders.loaders import Loader
from runner.data.sources import arrays
from runner.data.sources.array_labels import as_table
from runner.data.sources.npz_file import StoredArray, opened_npz
from runner.data.sources.targets import Place
from runner.inference.inputs import array_rows
from runner.inference.labelled.parts import Parts, paired, scored, target_info
from runner.inference.labelled.true_values import encode_targets, named
from runner.inference.predictor import Predictor
from runner.spec.components import DatasetSpec


def from_npz(predictor: Predictor, path: Path, dataset: DatasetSpec) -> Parts:
    def load(inputs: StoredArray, labels: StoredArray) -> Loader:
        if labels.shape[0] != inputs.shape[0]:
            raise labels.error(
                f"has {labels.shape[0]:,} labels for {inputs.shape[0]:,} samples. Give one each"
            )
        targets = array_targets(predictor, as_table(labels), own_names, f"Row {{}} of '{labels.key}'".format)
        return paired(predictor, predictor.read(array_rows(path, inputs.key)), targets, len(targets))

    with opened_npz(path) as (archive, keys):
        inputs, labels = (
            arrays.find_keys(path, keys, role, dataset.arguments.get(f"{role}_key"))
            for role in ("inputs", "labels")
        )
        listed = [StoredArray.open(archive, key) for key in arrays.CLASS_NAMES if key in keys]
        own_names = listed[0].read_all().astype(str).ravel().tolist() if listed else []
        return {
            name: load(*(StoredArray.open(archive, key) for key in pair))
            for name, pair in scored({p: (inputs[p], labels[p]) for p in inputs if p in labels}).items()
        }


def array_targets(predictor: Predictor, table: np.ndarray, own_names: Sequence[str], place: Place) -> Tensor:
    """`table` has a row for each sample. `own_names` are those of the data's classes or columns, if any."""
    info = target_info(predictor)
    if info.kind == "classes" and table.shape[1] == 1:
        return encode_targets({"target": named(table[:, 0], own_names, info)}, info, place)
    names = own_names if len(own_names) == table.shape[1] else list(map(str, range(table.shape[1])))
    return encode_targets(dict(zip(names, table.T, strict=True)), info, place)
