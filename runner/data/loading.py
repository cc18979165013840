"""Loading the dataset that the settings name, and choosing how to feed it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from runner.common import machine
from runner.common.text import format_bytes
from runner.data import custom, fingerprint
from runner.data.factory import call_factory
from runner.data.images import DiskSplit, ImageData, Split
from runner.data.loaders.choices import choose_loader_options, choose_transform, training_sampler
from runner.data.loaders.dataset_loader import DatasetLoader, why_no_workers
from runner.data.loaders.loaders import Loader, PlainLoader, ResidentLoader, StreamingLoader
from runner.data.loaders.model_inputs import model_facts
from runner.data.loaders.sample_layout import choose_layout
from runner.data.loaders.sampler import Sampler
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
from runner.spec import Spec, factories
from runner.spec.components import DatasetSpec

# Of the memory that is free. Decoded data beyond it stays on disk.
_MEMORY_SHARE = 0.25


@dataclass(frozen=True)
class Data:
    train: Loader
    val: Loader
    # Scored once, at the end, where the validation set was held out of the training set.
    test: Loader | None
    classes: list[str]
    input_shape: tuple[int, ...]
    # What a model's factory may ask for.
    facts: dict[str, Any]
    workers: int
    # The accuracy of always naming the commonest class; None where accuracy means nothing.
    chance: float | None
    tokens_per_sample: int | None = None
    input_dtype: torch.dtype = torch.float32
    # What images are normalised by, if they are.
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    fingerprint: int | None = None

    @property
    def resident_bytes(self) -> int:
        return sum(loader.resident_bytes for loader in (self.train, self.val, self.test) if loader)


def load_data(spec: Spec, device: Device, flags: SpeedupFlags) -> Data:
    dataset = spec.dataset
    if dataset.is_own_files:
        return _load_files(spec, device, flags)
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
            data = _load_images(splits, made.classes, spec, device, flags)
            return data if made.real else replace(data, chance=None)
        if isinstance(made, TextData):
            return _load_text(made, spec, device, flags)
        if dataset.task == "text":
            raise factories.wrong_kind(dataset, made, "TextData. For a text file, use dataset=text")
        return _load_datasets(*custom.split_datasets(made, dataset), spec, device, flags)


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


def _load_files(spec: Spec, device: Device, flags: SpeedupFlags) -> Data:
    read = read_own_files(spec.dataset, Cache(spec.data_dir))
    on_disk = {
        part: DiskSplit(read.samples, rows, torch.from_numpy(read.labels[rows]))
        for part, rows in read.parts.items()
    }
    if not read.samples.are_pixels:
        return _load_datasets(on_disk, read.classes, spec, device, flags)
    size = sum(split.nbytes for split in on_disk.values())
    free = machine.available_memory()
    if free is not None and size > _MEMORY_SHARE * free:
        flags.leave_out("resident_data", f"{format_bytes(size)} would crowd memory, so it streams from disk")
        return _load_images(on_disk, read.classes, spec, device, flags)
    in_memory = {part: split.in_memory() for part, split in on_disk.items()}
    return _load_images(in_memory, read.classes, spec, device, flags)


def _load_images(
    splits: Mapping[str, Split | DiskSplit],
    classes: list[str],
    spec: Spec,
    device: Device,
    flags: SpeedupFlags,
) -> Data:
    channels, *stored = splits["train"].shape
    transform = choose_transform(spec, channels, spec.dataset.size or spec.model.least_size(max(stored)))
    loading = choose_loader_options(spec, device, flags, sum(split.nbytes for split in splits.values()))

    def loader(split: Split | DiskSplit, sampler: Sampler) -> Loader:
        if flags["resident_data"] and isinstance(split, Split):
            return ResidentLoader(split, sampler, transform, device)
        if flags["batched_transforms"]:
            return StreamingLoader(split, sampler, transform, device, loading)
        return PlainLoader(split, sampler, transform, loading)

    return _assemble(splits, classes, spec, loader, transform, loading.workers)


def _load_datasets(
    splits: Mapping[str, custom.CustomSplit | DiskSplit],
    classes: list[str],
    spec: Spec,
    device: Device,
    flags: SpeedupFlags,
) -> Data:
    form = choose_layout(splits["train"], len(classes), spec)
    flags.leave_out("resident_data", "the dataset is read sample by sample")
    # Only if asked for: workers share the files that a Dataset holds open, which not all can bear.
    workers = spec.workers or 0
    if workers and (obstacle := why_no_workers(list(splits.values()))):
        warn(f"Loaded without workers: the dataset cannot be sent to them ({obstacle}).")
        workers = 0
    loading = choose_loader_options(spec.model_copy(update={"workers": workers}), device, flags, 0)

    def loader(split: custom.CustomSplit | DiskSplit, sampler: Sampler) -> Loader:
        return DatasetLoader(split, sampler, form, device, loading, flags["batched_transforms"])

    data = _assemble(splits, classes, spec, loader, form.transform or form.shape, loading.workers)
    return data if form.transform else replace(data, input_dtype=form.dtype)


def _assemble(
    splits: Mapping[str, Any],
    classes: list[str],
    spec: Spec,
    loader: Callable[[Any, Sampler], Loader],
    inputs: SampleTransform | tuple[int, ...],
    workers: int,
) -> Data:
    """`inputs` is the transform that makes them, or the shape in which they come."""
    samplers = {part: Sampler(len(split), len(split), spec.batch) for part, split in splits.items()}
    samplers["train"] = training_sampler(spec, len(splits["train"]))
    mean = std = None
    if isinstance(inputs, SampleTransform):
        samplers["train"].margin = inputs.margin
        mean, std = (
            tuple(round(x, 6) for x in values.flatten().tolist()) for values in (inputs.mean, inputs.std)
        )
        shape: tuple[int, ...] = (len(mean), inputs.size, inputs.size)
    else:
        shape = inputs
    facts = model_facts(shape, len(classes))
    loaders = {part: loader(split, samplers[part]) for part, split in splits.items()}
    chance = _commonest_share(splits["val"].labels)
    return Data(
        loaders["train"],
        loaders["val"],
        loaders.get("test"),
        classes,
        shape,
        facts,
        workers,
        chance,
        mean=mean,
        std=std,
        fingerprint=fingerprint.of_splits(splits, classes, spec.dataset.is_own_files),
    )


def _load_text(text: TextData, spec: Spec, device: Device, flags: SpeedupFlags) -> Data:
    dataset, context = spec.dataset, spec.dataset.context or 1
    loading = choose_loader_options(spec, device, flags, text.train.nbytes + text.val.nbytes)

    def windows(tokens: torch.Tensor, limit: int | None, part: str) -> int:
        if len(tokens) <= context:
            raise RequestError(
                f"The {part} text has {len(tokens):,} characters, too few for dataset.context={context}. "
                "Use a longer text or a shorter context."
            )
        return min((len(tokens) - 1) // context, limit or len(tokens))

    def loader(tokens: torch.Tensor, sampler: Sampler) -> Loader:
        sampler = replace(sampler, context=context)
        if flags["resident_data"]:
            return ResidentText(tokens, sampler, device)
        return LoadedText(tokens, sampler, loading)

    trained, scored = (
        windows(text.train, dataset.limit, "training"),
        windows(text.val, dataset.val_limit, "validation"),
    )
    return Data(
        train=loader(text.train, training_sampler(spec, trained)),
        val=loader(text.val, Sampler(scored, scored, spec.batch)),
        test=None,
        classes=text.vocabulary,
        input_shape=(context,),
        facts={"num_classes": len(text.vocabulary), "context": context},
        workers=loading.workers,
        chance=_commonest_share(text.val[1 : scored * context + 1]),
        tokens_per_sample=context,
        input_dtype=torch.int64,
        fingerprint=fingerprint.of_tensors([text.train, text.val], text.vocabulary),
    )


def _commonest_share(labels: torch.Tensor) -> float:
    return int(labels.bincount().max()) / len(labels)
