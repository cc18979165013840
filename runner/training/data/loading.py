"""Loading the dataset that the settings name, and choosing how to feed it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch

from runner.datasets.cache import Cache
from runner.datasets.files import read_files
from runner.datasets.own import read_own_files
from runner.errors import RequestError, warn
from runner.spec import Spec
from runner.spec.components import DatasetSpec
from runner.text import format_bytes
from runner.training import factories
from runner.training.data import fingerprint, own
from runner.training.data.choices import choose_loading, choose_transform, training_order
from runner.training.data.feeds import Feed, PlainFeed, ResidentFeed, StreamedFeed
from runner.training.data.forms import choose_form
from runner.training.data.images import DiskSplit, ImageData, Split
from runner.training.data.order import Order
from runner.training.data.own_feed import DatasetFeed, why_no_workers
from runner.training.data.samples import keeping_generators, seed_generators
from runner.training.data.text import LoadedText, ResidentText, TextData
from runner.training.data.transforms import SampleTransform
from runner.training.devices import Device
from runner.training.speedups import Switches

# Of the memory that is free. Decoded data beyond it stays on disk.
_MEMORY_SHARE = 0.25


@dataclass(frozen=True)
class Data:
    train: Feed
    val: Feed
    # Scored once, at the end, where the validation set was held out of the training set.
    test: Feed | None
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
        return sum(feed.resident_bytes for feed in (self.train, self.val, self.test) if feed)


def load_data(spec: Spec, device: Device, switches: Switches) -> Data:
    dataset = spec.dataset
    if dataset.is_own_files:
        return _feed_files(spec, device, switches)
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
        # Whatever the factory draws, such as a split, is the same for every `seed`.
        seed_generators(dataset.split_seed or 0)
        made = own.call_factory(dataset, factories.resolve(dataset), offered)
        if isinstance(made, ImageData):
            data = _feed_images(_cut(made, dataset), made.classes, spec, device, switches)
            return data if made.real else replace(data, chance=None)
        if isinstance(made, TextData):
            return _feed_text(made, spec, device, switches)
        if dataset.task == "text":
            raise factories.wrong_kind(dataset, made, "TextData. For a text file, use dataset=text")
        return _feed_datasets(*own.split_datasets(made, dataset), spec, device, switches)


def avoid_single_sample(feed: Feed) -> None:
    """Leave out an epoch's last sample if it would be a batch of its own, which BatchNorm cannot take."""
    order = feed.order
    if order.used > order.batch > 1 and order.used % order.batch == 1:
        order.used -= 1
        warn("One sample per epoch is left out: BatchNorm cannot train on a batch of 1.")


def _cut(images: ImageData, dataset: DatasetSpec) -> dict[str, Split]:
    train, val, test = images.train, images.val, {}
    if dataset.holdout:
        kept = len(train) - max(1, int(len(train) * dataset.holdout))
        train, val, test = train.part(0, kept), train.part(kept), {"test": val.part(0, dataset.val_limit)}
    return {"train": train.part(0, dataset.limit), "val": val.part(0, dataset.val_limit), **test}


def _feed_files(spec: Spec, device: Device, switches: Switches) -> Data:
    read = read_own_files(spec.dataset, Cache(spec.data_dir))
    on_disk = {
        part: DiskSplit(read.samples, rows, torch.from_numpy(read.labels[rows]))
        for part, rows in read.parts.items()
    }
    if read.samples.dtype != "uint8":
        return _feed_datasets(on_disk, read.classes, spec, device, switches)
    size = sum(split.nbytes for split in on_disk.values())
    if size > _MEMORY_SHARE * psutil.virtual_memory().available:
        switches.leave_out(
            "resident_data", f"{format_bytes(size)} would crowd memory, so it streams from disk"
        )
        return _feed_images(on_disk, read.classes, spec, device, switches)
    in_memory = {part: split.in_memory() for part, split in on_disk.items()}
    return _feed_images(in_memory, read.classes, spec, device, switches)


def _feed_images(
    splits: Mapping[str, Split | DiskSplit],
    classes: list[str],
    spec: Spec,
    device: Device,
    switches: Switches,
) -> Data:
    channels, *stored = splits["train"].shape
    transform = choose_transform(spec, channels, spec.dataset.size or spec.model.least_size(max(stored)))
    loading = choose_loading(spec, device, switches, sum(split.nbytes for split in splits.values()))

    def feed(split: Split | DiskSplit, order: Order) -> Feed:
        if switches["resident_data"] and isinstance(split, Split):
            return ResidentFeed(split, order, transform, device)
        if switches["batched_transforms"]:
            return StreamedFeed(split, order, transform, device, loading)
        return PlainFeed(split, order, transform, loading)

    return _assemble(splits, classes, spec, feed, transform, loading.workers)


def _feed_datasets(
    splits: Mapping[str, own.OwnSplit | DiskSplit],
    classes: list[str],
    spec: Spec,
    device: Device,
    switches: Switches,
) -> Data:
    form = choose_form(splits["train"], len(classes), spec)
    switches.leave_out("resident_data", "the dataset is read sample by sample")
    # Only if asked for: workers share the files that a Dataset holds open, which not all can bear.
    workers = spec.workers or 0
    if workers and (obstacle := why_no_workers(list(splits.values()))):
        warn(f"Loaded without workers: the dataset cannot be sent to them ({obstacle}).")
        workers = 0
    loading = choose_loading(spec.model_copy(update={"workers": workers}), device, switches, 0)

    def feed(split: own.OwnSplit | DiskSplit, order: Order) -> Feed:
        return DatasetFeed(split, order, form, device, loading, switches["batched_transforms"])

    data = _assemble(splits, classes, spec, feed, form.transform or form.shape, loading.workers)
    return data if form.transform else replace(data, input_dtype=form.dtype)


def _assemble(
    splits: Mapping[str, Any],
    classes: list[str],
    spec: Spec,
    feed: Callable[[Any, Order], Feed],
    inputs: SampleTransform | tuple[int, ...],
    workers: int,
) -> Data:
    """`inputs` is the transform that makes them, or the shape in which they come."""
    orders = {part: Order(len(split), len(split), spec.batch) for part, split in splits.items()}
    orders["train"] = training_order(spec, len(splits["train"]))
    mean = std = None
    if isinstance(inputs, SampleTransform):
        orders["train"].margin = inputs.margin
        mean, std = (
            tuple(round(x, 6) for x in values.flatten().tolist()) for values in (inputs.mean, inputs.std)
        )
        shape: tuple[int, ...] = (len(mean), inputs.size, inputs.size)
    else:
        shape = inputs
    facts = {
        "num_classes": len(classes),
        "in_channels": shape[0],
        "in_features": math.prod(shape),
        "input_shape": shape,
    }
    if len(shape) == 3 and shape[1] == shape[2]:
        facts["image_size"] = shape[1]
    feeds = {part: feed(split, orders[part]) for part, split in splits.items()}
    chance = _commonest_share(splits["val"].labels)
    return Data(
        feeds["train"],
        feeds["val"],
        feeds.get("test"),
        classes,
        shape,
        facts,
        workers,
        chance,
        mean=mean,
        std=std,
        fingerprint=fingerprint.of_splits(splits, classes, spec.dataset.is_own_files),
    )


def _feed_text(text: TextData, spec: Spec, device: Device, switches: Switches) -> Data:
    dataset, context = spec.dataset, spec.dataset.context or 1
    loading = choose_loading(spec, device, switches, text.train.nbytes + text.val.nbytes)

    def windows(tokens: torch.Tensor, limit: int | None, part: str) -> int:
        if len(tokens) <= context:
            raise RequestError(
                f"The {part} text has {len(tokens):,} characters, too few for dataset.context={context}. "
                "Use a longer text or a shorter context."
            )
        return min((len(tokens) - 1) // context, limit or len(tokens))

    def feed(tokens: torch.Tensor, order: Order) -> Feed:
        order = replace(order, context=context)
        if switches["resident_data"]:
            return ResidentText(tokens, order, device)
        return LoadedText(tokens, order, loading)

    trained, scored = (
        windows(text.train, dataset.limit, "training"),
        windows(text.val, dataset.val_limit, "validation"),
    )
    return Data(
        train=feed(text.train, training_order(spec, trained)),
        val=feed(text.val, Order(scored, scored, spec.batch)),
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
