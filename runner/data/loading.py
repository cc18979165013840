"""Loading the dataset that the settings name."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from runner.common import kept
from runner.data import fingerprint, own_datasets
from runner.data.building import DataBuilder
from runner.data.factory import call_factory, resolve_factory
from runner.data.images import ImageData, Split
from runner.data.loaded import Data
from runner.data.loaders.collating_loader import Collate
from runner.data.loaders.loaders import Loader
from runner.data.loaders.sampler import WHOLE, Shard
from runner.data.loaders.samples import keeping_generators
from runner.data.sources.cache import Cache
from runner.data.sources.files import read_files
from runner.data.sources.labelled import split_fold
from runner.data.sources.overlap import warn_of_overlap
from runner.data.sources.read import Features, read_own_files
from runner.data.sources.texts.labelled_texts import LabelledTexts
from runner.data.text import TextData
from runner.data.tokenized import TokenDataBuilder
from runner.devices import Device
from runner.devices.speedups import SpeedupFlags
from runner.errors import warn
from runner.records.targets import TargetInfo
from runner.spec import factories
from runner.spec.components import DatasetSpec
from runner.spec.data import DataSpec
from runner.spec.dataset_traits import JSONL
from runner.spec.task_traits import Wanted


def load_data(
    spec: DataSpec,
    device: Device,
    flags: SpeedupFlags,
    collate: Collate | None = None,
    shard: Shard = WHOLE,
    wanted: Wanted = "classes",
) -> Data:
    """`wanted` says how to read the targets. `collate` batches the samples that only the task can read."""
    if spec.dataset.needs_tokenizer:
        return _load_texts(TokenDataBuilder(spec, device, flags, shard), wanted)
    spec = spec.with_model_size()
    dataset, build = spec.dataset, DataBuilder(spec, device, flags, shard)
    if dataset.is_own_files:
        read = read_own_files(dataset, Cache(spec.data_dir), wanted)
        assert not isinstance(read, LabelledTexts)
        return build.from_features(read) if isinstance(read, Features) else build.from_cache(read)
    with keeping_generators():
        made = kept.last_or_new(partial(_source_of, spec), partial(make_dataset, spec))
        if isinstance(made, ImageData):
            splits = _cut(made, dataset)
            warn_of_overlap({part: split.hashes() for part, split in splits.items()})
            reason = f"{dataset.name} has {len(made.classes):,} classes"
            data = build.from_images(splits, TargetInfo(kind="classes", names=made.classes, reason=reason))
            return data if made.real else replace(data, label_counts=None)
        if isinstance(made, TextData):
            return build.from_text(made)
        if dataset.task == "text":
            raise factories.wrong_kind(dataset, made, "TextData. For a text file, use dataset=text")
        return own_datasets.load(made, build, collate, wanted)


def _load_texts(build: TokenDataBuilder, wanted: Wanted) -> Data:
    spec, dataset = build.spec, build.spec.dataset
    if dataset.target == JSONL:
        return build.from_jsonl()
    if dataset.is_own_files:
        texts = read_own_files(dataset, Cache(spec.data_dir), wanted)
        assert isinstance(texts, LabelledTexts)
        return build.from_labelled_texts(texts)
    return build.from_labelled_texts(make_dataset(spec).limited(dataset.limit, dataset.val_limit))


def make_dataset(spec: DataSpec) -> Any:
    """What the dataset's factory returns. This seeds the global generators."""
    dataset = spec.dataset
    offered = {
        "files": read_files(dataset.published, spec.data_dir) if dataset.published else None,
        "data_dir": spec.data_dir,
        "path": dataset.path,
        "size": dataset.resize or dataset.size,
        "least_size": spec.model.least_size(32),
        "download": None if dataset.published else dataset.download,
        **dataset.model_dump(include={"limit", "val_limit", "val_share", "num_classes", "context"}),
    }
    return call_factory(dataset, resolve_factory(dataset), offered)


def _source_of(spec: DataSpec) -> Hashable:
    """All that a built-in factory's result depends on."""
    settings = spec.dataset.model_dump_json(exclude={"fold"})
    return settings, spec.data_dir, spec.model.least_size(32), fingerprint.of_file(spec.dataset.path)


def avoid_single_sample(loader: Loader) -> None:
    """Leave out an epoch's last sample if it would be a batch of its own, which BatchNorm cannot take."""
    sampler = loader.sampler
    if sampler.used > sampler.batch > 1 and sampler.used % sampler.batch == 1:
        sampler.used -= 1
        warn("One sample per epoch is left out: BatchNorm cannot train on a batch of 1.")


def _cut(images: ImageData, dataset: DatasetSpec) -> dict[str, Split]:
    train, val, test = images.train, images.val, {}
    if dataset.fold is not None or dataset.holdout:
        test = {"test": val.part(0, dataset.val_limit)}
    if dataset.fold is not None:
        train, val = (_pick(train, rows) for rows in split_fold(train.labels.numpy(), dataset))
    elif dataset.holdout:
        kept = len(train) - max(1, int(len(train) * dataset.holdout))
        train, val = train.part(0, kept), train.part(kept)
    return {"train": train.part(0, dataset.limit), "val": val.part(0, dataset.val_limit), **test}


def _pick(split: Split, rows: np.ndarray) -> Split:
    index = torch.from_numpy(rows)
    return Split(split.take(index), split.labels[index])
