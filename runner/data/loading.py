"""Loading the dataset that the settings name, and choosing how to feed it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from runner.common import machine
from runner.common.text import format_bytes
from runner.data import any_samples, custom, fingerprint
from runner.data.factory import call_factory
from runner.data.images import DiskSplit, ImageData, Split
from runner.data.loaders.choices import choose_loader_options, choose_transform, training_sampler
from runner.data.loaders.collating_loader import Collate, CollatingLoader
from runner.data.loaders.dataset_loader import DatasetLoader, why_no_workers
from runner.data.loaders.loaders import Loader, LoaderOptions, PlainLoader, ResidentLoader, StreamingLoader
from runner.data.loaders.model_inputs import model_facts
from runner.data.loaders.sample_layout import choose_layout
from runner.data.loaders.sampler import CROP_PADDING, WHOLE, Sampler, Shard
from runner.data.loaders.samples import keeping_generators
from runner.data.loaders.transforms import SampleTransform
from runner.data.sources.cache import Cache
from runner.data.sources.files import read_files
from runner.data.sources.overlap import warn_of_overlap
from runner.data.sources.read import read_own_files
from runner.data.text import LoadedText, ResidentText, TextData
from runner.devices import Device
from runner.devices.speedups import SpeedupFlags
from runner.errors import RequestError, warn
from runner.spec import factories
from runner.spec.components import DatasetSpec
from runner.spec.data import DataSpec

# Decoded data stays on disk if it would take more than this share of the free memory.
_MEMORY_SHARE = 0.25


@dataclass(frozen=True)
class Data:
    train: Loader
    val: Loader
    # Scored once, at the end.
    test: Loader | None
    # Empty where the data has no classes, or its samples have no one shape.
    classes: list[str]
    input_shape: tuple[int, ...]
    # What the factory of a model or a task may ask for.
    facts: dict[str, Any]
    workers: int
    # How often each class or token occurs in the validation set. None if it has none, or random ones.
    label_counts: Tensor | None
    fingerprint: int
    # What images are normalised by, if they are.
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    @property
    def resident_bytes(self) -> int:
        return sum(loader.resident_bytes for loader in (self.train, self.val, self.test) if loader)


def load_data(
    spec: DataSpec, device: Device, flags: SpeedupFlags, collate: Collate | None = None, shard: Shard = WHOLE
) -> Data:
    """With `collate`, a user's Dataset may give any samples. Without it, they are pairs with a class."""
    dataset, build = spec.dataset, _Builder(spec, device, flags, shard)
    if dataset.is_own_files:
        return build.from_files()
    offered = {
        "files": read_files(dataset.published, spec.data_dir) if dataset.published else None,
        "data_dir": spec.data_dir,
        "path": dataset.path,
        "size": dataset.resize or dataset.size,
        "least_size": spec.model.least_size(32),
        "download": None if dataset.published else dataset.download,
        **dataset.model_dump(include={"limit", "val_limit", "val_share", "num_classes", "context"}),
    }
    with keeping_generators():
        made = call_factory(dataset, factories.resolve(dataset), offered)
        if isinstance(made, ImageData):
            splits = _cut(made, dataset)
            warn_of_overlap({part: split.hashes() for part, split in splits.items()})
            data = build.from_images(splits, made.classes)
            return data if made.real else replace(data, label_counts=None)
        if isinstance(made, TextData):
            return build.from_text(made)
        if dataset.task == "text":
            raise factories.wrong_kind(dataset, made, "TextData. For a text file, use dataset=text")
        if collate:
            return build.from_any_samples(any_samples.split_datasets(made, dataset), collate)
        return build.from_labelled_samples(*custom.split_datasets(made, dataset))


def avoid_single_sample(loader: Loader) -> None:
    """Leave out an epoch's last sample if it would be a batch of its own, which BatchNorm cannot take."""
    sampler = loader.sampler
    if sampler.used > sampler.batch > 1 and sampler.used % sampler.batch == 1:
        sampler.used -= 1
        warn("One sample per epoch is left out: BatchNorm cannot train on a batch of 1.")


def _cut(images: ImageData, dataset: DatasetSpec) -> dict[str, Split]:
    train, val, test = images.train, images.val, {}
    if dataset.holdout:
        kept = len(train) - max(1, int(len(train) * dataset.holdout))
        train, val, test = train.part(0, kept), train.part(kept), {"test": val.part(0, dataset.val_limit)}
    return {"train": train.part(0, dataset.limit), "val": val.part(0, dataset.val_limit), **test}


@dataclass(frozen=True)
class _Builder:
    """Gives each kind of data its loaders."""

    spec: DataSpec
    device: Device
    flags: SpeedupFlags
    shard: Shard

    def from_files(self) -> Data:
        read = read_own_files(self.spec.dataset, Cache(self.spec.data_dir))
        on_disk = {
            part: DiskSplit(read.samples, rows, torch.from_numpy(read.labels[rows]))
            for part, rows in read.parts.items()
        }
        if not read.samples.are_pixels:
            return self.from_labelled_samples(on_disk, read.classes)
        size, free = sum(split.nbytes for split in on_disk.values()), machine.likely_available_memory()
        if size > _MEMORY_SHARE * free:
            reason = f"{format_bytes(size)} would crowd memory, so it streams from disk"
            self.flags.leave_out("resident_data", reason)
            return self.from_images(on_disk, read.classes)
        return self.from_images({part: split.in_memory() for part, split in on_disk.items()}, read.classes)

    def from_images(self, splits: Mapping[str, Split | DiskSplit], classes: list[str]) -> Data:
        spec, device, flags = self.spec, self.device, self.flags
        channels, *stored = splits["train"].shape
        transform = choose_transform(spec, channels, spec.dataset.size or spec.model.least_size(max(stored)))
        options = choose_loader_options(spec, device, flags, sum(split.nbytes for split in splits.values()))

        def loader(split: Split | DiskSplit, sampler: Sampler) -> Loader:
            if flags["resident_data"] and isinstance(split, Split):
                return ResidentLoader(split, sampler, transform, device)
            if flags["batched_transforms"]:
                return StreamingLoader(split, sampler, transform, device, options)
            return PlainLoader(split, sampler, transform, options)

        return self._labelled(splits, classes, loader, transform, options.workers)

    def from_labelled_samples(
        self, splits: Mapping[str, custom.CustomSplit | DiskSplit], classes: list[str]
    ) -> Data:
        layout = choose_layout(splits["train"], len(classes), self.spec)
        options = self._options_for_samples([s for s in splits.values() if isinstance(s, custom.CustomSplit)])

        def loader(split: custom.CustomSplit | DiskSplit, sampler: Sampler) -> Loader:
            return DatasetLoader(
                split, sampler, layout, self.device, options, self.flags["batched_transforms"]
            )

        return self._labelled(splits, classes, loader, layout.transform or layout.shape, options.workers)

    def from_any_samples(self, splits: Mapping[str, Any], collate: Collate) -> Data:
        dataset = self.spec.dataset
        if self.spec.augment != "none" or dataset.mean or dataset.std:
            raise RequestError(
                "With a task of your own, your Dataset's samples are used as they are. "
                "Leave out augment, dataset.mean and dataset.std, and transform them in the Dataset."
            )
        options = self._options_for_samples([*splits.values(), collate])
        loaders = {
            part: CollatingLoader(split, self._sampler(part, len(split)), collate, options)
            for part, split in splits.items()
        }
        shape = any_samples.input_shape(splits["train"])
        facts = model_facts(shape, 0) if shape else {}
        facts["num_classes"] = dataset.num_classes
        return Data(
            train=loaders["train"],
            val=loaders["val"],
            test=loaders.get("test"),
            classes=[str(number) for number in range(dataset.num_classes or 0)],
            input_shape=shape,
            facts={name: value for name, value in facts.items() if value is not None},
            workers=options.workers,
            label_counts=None,
            fingerprint=any_samples.fingerprint(splits.values()),
        )

    def from_text(self, text: TextData) -> Data:
        dataset, context = self.spec.dataset, self.spec.dataset.context or 1
        options = choose_loader_options(
            self.spec, self.device, self.flags, text.train.nbytes + text.val.nbytes
        )

        def loader(part: str, name: str, tokens: Tensor, limit: int | None) -> Loader:
            if len(tokens) <= context:
                raise RequestError(
                    f"The {name} text has {len(tokens):,} characters, too few for dataset.context={context}. "
                    "Use a longer text or a shorter context."
                )
            windows = min((len(tokens) - 1) // context, limit or len(tokens))
            sampler = replace(self._sampler(part, windows), context=context)
            if self.flags["resident_data"]:
                return ResidentText(tokens, sampler, self.device)
            return LoadedText(tokens, sampler, options)

        train = loader("train", "training", text.train, dataset.limit)
        val = loader("val", "validation", text.val, dataset.val_limit)
        return Data(
            train=train,
            val=val,
            test=None,
            classes=text.vocabulary,
            input_shape=(context,),
            facts={"num_classes": len(text.vocabulary), "context": context},
            workers=options.workers,
            label_counts=text.val[1 : val.sampler.samples * context + 1].bincount(),
            fingerprint=fingerprint.of_tensors([text.train, text.val], text.vocabulary),
        )

    def _labelled(
        self,
        splits: Mapping[str, Any],
        classes: list[str],
        loader: Callable[[Any, Sampler], Loader],
        inputs: SampleTransform | tuple[int, ...],
        workers: int,
    ) -> Data:
        """`inputs` is the transform that makes them, or the shape in which they come."""
        mean = std = None
        if isinstance(inputs, SampleTransform):
            mean, std = (
                tuple(round(x, 6) for x in each.flatten().tolist()) for each in (inputs.mean, inputs.std)
            )
            shape, margin = (len(mean), inputs.size, inputs.size), inputs.margin
        else:
            shape, margin = inputs, 2 * CROP_PADDING  # type: ignore[assignment]
        loaders = {
            part: loader(split, replace(self._sampler(part, len(split)), margin=margin))
            for part, split in splits.items()
        }
        return Data(
            train=loaders["train"],
            val=loaders["val"],
            test=loaders.get("test"),
            classes=classes,
            input_shape=shape,
            facts=model_facts(shape, len(classes)),
            workers=workers,
            label_counts=splits["val"].labels.bincount(),
            fingerprint=fingerprint.of_splits(splits, classes, self.spec.dataset.is_own_files),
            mean=mean,
            std=std,
        )

    def _sampler(self, part: str, samples: int) -> Sampler:
        if part == "train":
            return training_sampler(self.spec, samples, self.shard)
        return Sampler(samples, samples, self.spec.batch, rank=self.shard.rank, processes=self.shard.count)

    def _options_for_samples(self, sent_to_workers: list[Any]) -> LoaderOptions:
        self.flags.leave_out("resident_data", "the dataset is read sample by sample")
        # Workers only if asked for: they share the files that a Dataset holds open, which not all can bear.
        workers = self.spec.workers or 0
        if workers and (obstacle := why_no_workers(sent_to_workers)):
            warn(f"Loaded without workers: the dataset cannot be sent to them ({obstacle}).")
            workers = 0
        return choose_loader_options(
            self.spec.model_copy(update={"workers": workers}), self.device, self.flags, 0
        )
