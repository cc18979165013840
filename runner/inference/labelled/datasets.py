"""What a dataset's factory returns: built-in images, a text, or a user's Datasets."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.data import streams
from runner.data.custom import by_part, class_names
from runner.data.factory import reading_of
from runner.data.images import ImageData
from runner.data.loaders import collation
from runner.data.loaders.collating_loader import CollatingLoader
from runner.data.loaders.loaders import Loader, LoaderOptions
from runner.data.loaders.sampler import Sampler
from runner.data.loading import make_dataset
from runner.data.own_datasets import own_collate
from runner.data.sources.mask_file import IGNORED
from runner.data.text import TextData
from runner.errors import RequestError
from runner.inference import generation
from runner.inference.labelled.arrays import array_targets
from runner.inference.labelled.parts import Parts, paired, scored, target_info
from runner.inference.labelled.true_values import resized_mask
from runner.inference.loader import PreparedLoader
from runner.inference.predictor import Predictor
from runner.records.sample_format import SampleFormat
from runner.records.targets import MaskInfo
from runner.spec.components import DatasetSpec

_PAIRS = SampleFormat(inputs=[0], target=1)


def from_factory(predictor: Predictor, dataset: DatasetSpec) -> Parts:
    spec = predictor.restored.spec.model_copy(update={"dataset": dataset})
    made = make_dataset(spec)
    if isinstance(made, TextData):
        return _from_text(predictor, made, is_whole=dataset.path is not None)
    if isinstance(made, ImageData):
        targets = array_targets(predictor, made.val.labels[:, None].numpy(), made.classes, "Sample {}".format)
        pixels = made.val.pixels if made.val.pixels.dtype == torch.uint8 else made.val.pixels / 255
        return {"val": paired(predictor, predictor.read(list(pixels)), targets)}
    parts = {}
    for name, part in scored(by_part(made, dataset)).items():
        listed = streams.separate({"train": [], "val": part}, spec)[0]["val"]  # A stream is read whole.
        is_collated = predictor.preprocessing.inputs.kind == "samples"
        parts[name] = _collated(predictor, listed, dataset) if is_collated else _converted(predictor, listed)
    return parts


def _collated(predictor: Predictor, samples: Any, dataset: DatasetSpec) -> Loader:
    info, sample_format = predictor.preprocessing.targets, predictor.preprocessing.inputs.samples or _PAIRS
    collate = collation.built_in(sample_format)
    if sample_format.collate == "own":
        collate = own_collate(reading_of(dataset), predictor.restored.task.collate, samples) or collate
    if info and sample_format.is_split:
        known: dict[int | str, int] = {name: number for number, name in enumerate(info.classes)}
        numbered = enumerate(class_names(samples) or info.classes)
        numbers = known | {label: known.get(name, -1) for label, name in numbered}
        collate = collation.Labelling(collate, sample_format, info, numbers)
    sampler = Sampler(len(samples), len(samples), predictor.restored.spec.batch)
    return CollatingLoader(samples, sampler, collate, LoaderOptions(0, False, False))


def _converted(predictor: Predictor, samples: Any) -> Loader:
    record, rows = predictor.preprocessing, range(len(samples))
    split = (record.inputs.samples or _PAIRS).split
    given = (np.asarray(split(samples[row])[1]) for row in rows)
    targets: Iterable[Tensor]
    if masks := target_info(predictor).masks:
        targets = (
            resized_mask(_classes(mask, masks, row), record.input_shape) for row, mask in enumerate(given)
        )
    else:
        table = np.array([target.reshape(-1) for target in given])
        targets = array_targets(predictor, table, class_names(samples), "The dataset's sample {}".format)
    return paired(predictor, predictor.read(split(samples[row])[0] for row in rows), targets, len(rows))


def _classes(mask: np.ndarray, masks: MaskInfo, row: int) -> np.ndarray:
    """A Dataset's masks hold class numbers, unless they are black and white."""
    mask = mask.squeeze() // (IGNORED if masks.values == [0, IGNORED] else 1)
    counts = (mask >= 0) & (mask != IGNORED)
    if mask.ndim != 2 or (mask[counts] >= len(masks.values)).any():
        raise RequestError(f"The dataset's sample {row} is no mask of the trial's classes. Correct it.")
    return np.where(counts, mask, IGNORED)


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
