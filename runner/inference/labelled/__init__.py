"""Labelled data that a trial did not train on. Nothing is fitted to it, and it is not split."""

import os
from collections.abc import Callable
from pathlib import Path

from runner.errors import RequestError
from runner.inference.labelled import arrays, datasets, images, tables, tokenized
from runner.inference.labelled.parts import Parts
from runner.inference.predictor import Predictor
from runner.spec.components import DatasetSpec
from runner.spec.dataset_traits import JSONL

# By the name of the source's function.
_READERS: dict[str, Callable[[Predictor, Path, DatasetSpec], Parts]] = {
    "read_folder": images.from_folder,
    "read_csv": images.from_image_table,
    "read_masks": images.from_masks,
    "read_npz": arrays.from_npz,
    "read_table": tables.from_file,
}


def other_data(predictor: Predictor, dataset: DatasetSpec) -> Parts:
    if dataset.path and not os.access(dataset.path, os.R_OK):
        raise RequestError(f"Cannot read {dataset.path}. Make it readable, or correct dataset.path.")
    if (dataset.task == "text") != (predictor.preprocessing.inputs.kind == "text"):
        raise RequestError(f"The trial's model cannot take the {dataset.task} of dataset={dataset.name}.")
    source = dataset.target.rpartition(".")[2]
    tokens = predictor.preprocessing.inputs.tokens
    if dataset.target == JSONL and tokens:
        return tokenized.from_jsonl(predictor, dataset)
    if (tokens or dataset.needs_tokenizer) and not (tokens and source in ("read_table", "read_hub")):
        raise RequestError(f"The trial's model cannot take dataset={dataset.name}. Give data like its own.")
    if not dataset.is_own_files:
        return datasets.from_factory(predictor, dataset)
    if source == "read_hub":
        return tables.from_hub(predictor, dataset)
    if dataset.path is None:
        raise RequestError(f"dataset={dataset.name} needs your data. Add dataset.path=...")
    return _READERS[source](predictor, dataset.path, dataset)
