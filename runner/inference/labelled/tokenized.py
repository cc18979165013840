"""Other texts for a Hugging Face model, read by the trial's own tokenizer."""

import numpy as np

from runner.data.loaders.loaders import Loader
from runner.data.loaders.sampler import WHOLE
from runner.data.sources.cache import Cache
from runner.data.sources.texts.jsonl import read_jsonl
from runner.data.sources.texts.tokens import Tokens
from runner.data.tokenized import TokenDataBuilder
from runner.devices.speedups import SpeedupFlags
from runner.inference.labelled.parts import Parts, scored
from runner.inference.predictor import Predictor
from runner.spec.components import DatasetSpec


def from_jsonl(predictor: Predictor, dataset: DatasetSpec) -> Parts:
    """Unpacked, which every model can take, and which gives the same scores."""
    restored = predictor.restored
    dataset = dataset.model_copy(update={"context": restored.spec.dataset.context, "pack": False})
    model = restored.trial.stored_model.hf
    assert model
    corpus, build = read_jsonl(dataset, model, Cache(restored.spec.data_dir)), _builder(predictor, dataset)
    return {
        name: build.next_token_loader(name, corpus.tokens.take(rows), corpus.format, corpus.format.context)
        for name, rows in scored(corpus.parts).items()
    }


def labelled_loader(predictor: Predictor, tokens: Tokens, targets: np.ndarray) -> Loader:
    format = predictor.preprocessing.inputs.tokens
    assert format
    return _builder(predictor, predictor.restored.spec.dataset).labelled_loader(
        "val", tokens, targets, format
    )


def _builder(predictor: Predictor, dataset: DatasetSpec) -> TokenDataBuilder:
    spec, device = predictor.restored.spec.model_copy(update={"dataset": dataset}), predictor.restored.device
    return TokenDataBuilder(spec, device, SpeedupFlags(spec, device), WHOLE)
