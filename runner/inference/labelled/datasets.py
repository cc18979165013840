"""What a dataset's factory returns: built-in images, a text, or a user's Datasets."""

from typing import Any

import numpy as np
import torch

from runner.data.custom import by_part, class_names
from runner.data.images import ImageData
from runner.data.loaders.loaders import Loader
from runner.data.loading import make_dataset
from runner.data.text import TextData
from runner.errors import RequestError
from runner.inference import generation
from runner.inference.labelled.arrays import array_targets
from runner.inference.labelled.parts import Parts, paired, scored
from runner.inference.loader import PreparedLoader
from runner.inference.predictor import Predictor
from runner.spec.components import DatasetSpec


def from_factory(predictor: Predictor, dataset: DatasetSpec) -> Parts:
    made = make_dataset(predictor.restored.spec.model_copy(update={"dataset": dataset}))
    if isinstance(made, TextData):
        return _from_text(predictor, made, is_whole=dataset.path is not None)
    if isinstance(made, ImageData):
        targets = array_targets(predictor, made.val.labels[:, None].numpy(), made.classes, "Sample {}".format)
        pixels = made.val.pixels if made.val.pixels.dtype == torch.uint8 else made.val.pixels / 255
        return {"val": paired(predictor, predictor.read(list(pixels)), targets)}
    return {name: _from_dataset(predictor, part) for name, part in scored(by_part(made, dataset)).items()}


def _from_dataset(predictor: Predictor, dataset: Any) -> Loader:
    rows = range(len(dataset))
    table = np.array([np.asarray(dataset[row][1]).reshape(-1) for row in rows])
    targets = array_targets(predictor, table, class_names(dataset), "The dataset's sample {}".format)
    return paired(predictor, predictor.read(dataset[row][0] for row in rows), targets, len(rows))


def _from_text(predictor: Predictor, text: TextData, is_whole: bool) -> Parts:
    record, batch = predictor.preprocessing, predictor.batch
    present, places = (torch.cat([text.train, text.val]) if is_whole else text.val).unique(
        return_inverse=True
    )
    characters = "".join(text.vocabulary[number] for number in present.tolist())
    tokens = torch.tensor(generation.encode(characters, record.classes, "The text"))[places]
    if len(tokens) <= (context := record.facts["context"]):
        raise RequestError(f"The text has {len(tokens):,} characters. Give more than the context, {context}.")
    windows = tokens.unfold(0, context + 1, context)
    loader = PreparedLoader(len(windows), batch, lambda: ((len(part), part) for part in windows.split(batch)))
    return {"all" if is_whole else "val": loader}
