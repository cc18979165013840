"""Loading the dataset that the settings name, and choosing how to feed it."""

from dataclasses import dataclass, replace

import psutil
import torch

from runner.datasets.files import read_files
from runner.errors import RequestError, warn
from runner.spec import Spec
from runner.text import format_bytes
from runner.training import factories
from runner.training.data.feeds import Feed, PlainFeed, ResidentFeed, StreamedFeed
from runner.training.data.images import ImageData, Split
from runner.training.data.order import Order
from runner.training.data.transforms import SampleTransform
from runner.training.devices import Device
from runner.training.speedups import Switches

_MOST_WORKERS = 8


@dataclass(frozen=True)
class Data:
    train: Feed
    val: Feed
    classes: list[str]
    channels: int
    size: int
    workers: int
    # The accuracy of always naming the commonest class; None where accuracy means nothing.
    chance: float | None


def load_data(spec: Spec, device: Device, switches: Switches) -> Data:
    images = _read(spec)
    _, channels, *stored = images.train.pixels.shape
    size = spec.dataset.size or spec.model.least_size(max(stored))
    transform = SampleTransform(size, *(_per_channel(spec, key, channels) for key in ("mean", "std")))

    needed = images.train.nbytes + images.val.nbytes
    if not switches["batched_transforms"]:
        switches.leave_out("resident_data", "it needs batched_transforms")
    elif switches["resident_data"] and not device.has_room_for(needed):
        switches.leave_out("resident_data", f"{format_bytes(needed)} would crowd the device, so it streams")
    workers = 0 if switches["resident_data"] else _workers(spec, streaming=switches["batched_transforms"])

    def feed(split: Split, order: Order) -> Feed:
        if switches["resident_data"]:
            return ResidentFeed(split, order, transform, device)
        if switches["batched_transforms"]:
            return StreamedFeed(split, order, transform, device, workers)
        return PlainFeed(split, order, transform, workers)

    train = feed(images.train, _training_order(spec, len(images.train)))
    val = feed(images.val, Order(len(images.val), len(images.val), spec.batch))
    chance = float(images.val.labels.bincount().max()) / len(images.val) if images.real else None
    return Data(train, val, images.classes, channels, size, workers, chance)


def avoid_single_sample(feed: Feed) -> None:
    """Leave out an epoch's last sample if it would be a batch of its own, which BatchNorm cannot take."""
    order = feed.order
    if order.used > order.batch > 1 and order.used % order.batch == 1:
        order.used -= 1
        warn("One sample per epoch is left out: BatchNorm cannot train on a batch of 1.")


def _read(spec: Spec) -> ImageData:
    dataset = spec.dataset
    images = factories.build(
        dataset,
        files=read_files(dataset.download, spec.data_dir) if dataset.download else {},
        data_dir=spec.data_dir,
        size=dataset.size,
        least_size=spec.model.least_size(32),
        limit=dataset.limit,
        val_limit=dataset.val_limit,
    )
    if not isinstance(images, ImageData):
        raise RequestError(f"'{dataset.target}' returned {type(images).__name__}. It must return ImageData.")
    return replace(images, train=images.train.first(dataset.limit), val=images.val.first(dataset.val_limit))


def _per_channel(spec: Spec, key: str, channels: int) -> torch.Tensor:
    values = getattr(spec.dataset, key)
    if len(values) not in (1, channels):
        raise RequestError(
            f"dataset.{key} has {len(values)} values. Give one, or one per channel: {channels}."
        )
    return torch.tensor(values).expand(channels).reshape(channels, 1, 1)


def _training_order(spec: Spec, samples: int) -> Order:
    group = spec.batch * spec.accumulation
    used = samples - samples % group if spec.drop_last else samples
    if used == 0:
        raise RequestError(
            f"drop_last=true leaves nothing: a step takes {group} samples and there are {samples}. "
            "Lower batch, or set drop_last=false."
        )
    if samples < group:
        warn(f"There are only {samples} training samples, so no step gets {group}.")
    return Order(samples, used, spec.batch, spec.accumulation, spec.seed, spec.shuffle, spec.augment)


def _workers(spec: Spec, streaming: bool) -> int:
    if spec.workers is not None:
        return spec.workers
    return min(_MOST_WORKERS, max(1, (psutil.cpu_count() or 1) // 2)) if streaming else 0
