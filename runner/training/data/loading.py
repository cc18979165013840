"""Loading the dataset that the settings name, and choosing how to feed it."""

from dataclasses import dataclass, replace

import psutil
import torch

from runner.datasets.files import read_files
from runner.errors import RequestError, warn
from runner.spec import Spec
from runner.text import format_bytes
from runner.training import factories
from runner.training.data.feeds import Feed, Loading, PlainFeed, ResidentFeed, StreamedFeed
from runner.training.data.images import ImageData, Split
from runner.training.data.order import Order
from runner.training.data.text import LoadedText, ResidentText, TextData
from runner.training.data.transforms import SampleTransform
from runner.training.devices import Device
from runner.training.speedups import Switches

_MOST_WORKERS = 8


@dataclass(frozen=True)
class Data:
    train: Feed
    val: Feed
    # Scored once, at the end, where the validation set was held out of the training set.
    test: Feed | None
    classes: list[str]
    input_shape: tuple[int, ...]
    # What a model's factory may ask for.
    facts: dict[str, int]
    workers: int
    # The accuracy of always naming the commonest class; None where accuracy means nothing.
    chance: float | None
    tokens_per_sample: int | None = None

    @property
    def resident_bytes(self) -> int:
        return sum(feed.resident_bytes for feed in (self.train, self.val, self.test) if feed)


def load_data(spec: Spec, device: Device, switches: Switches) -> Data:
    dataset = spec.dataset
    read = factories.build(
        dataset,
        files=read_files(dataset.download, spec.data_dir) if dataset.download else {},
        data_dir=spec.data_dir,
        path=dataset.path,
        size=dataset.resize or dataset.size,
        least_size=spec.model.least_size(32),
        limit=dataset.limit,
        val_limit=dataset.val_limit,
    )
    if isinstance(read, ImageData):
        return _feed_images(read, spec, device, switches)
    if isinstance(read, TextData):
        return _feed_text(read, spec, device, switches)
    raise RequestError(f"'{dataset.target}' returned {type(read).__name__}, not ImageData or TextData.")


def avoid_single_sample(feed: Feed) -> None:
    """Leave out an epoch's last sample if it would be a batch of its own, which BatchNorm cannot take."""
    order = feed.order
    if order.used > order.batch > 1 and order.used % order.batch == 1:
        order.used -= 1
        warn("One sample per epoch is left out: BatchNorm cannot train on a batch of 1.")


def _feed_images(images: ImageData, spec: Spec, device: Device, switches: Switches) -> Data:
    dataset = spec.dataset
    train, val, test = images.train, images.val, None
    if dataset.holdout:
        kept = len(train) - max(1, int(len(train) * dataset.holdout))
        train, val, test = train.part(0, kept), train.part(kept), val.part(0, dataset.val_limit)
    train, val = train.part(0, dataset.limit), val.part(0, dataset.val_limit)

    _, channels, *stored = train.pixels.shape
    size = dataset.size or spec.model.least_size(max(stored))
    mean, std = (_per_channel(spec, key, channels) for key in ("mean", "std"))
    transform = SampleTransform(size, mean, std, dataset.resize)
    loading = _choose_loading(spec, device, switches, sum(part.nbytes for part in (train, val, test) if part))

    def feed(split: Split, order: Order | None = None) -> Feed:
        order = order or Order(len(split), len(split), spec.batch)
        if switches["resident_data"]:
            return ResidentFeed(split, order, transform, device)
        if switches["batched_transforms"]:
            return StreamedFeed(split, order, transform, device, loading)
        return PlainFeed(split, order, transform, loading)

    return Data(
        train=feed(train, replace(_training_order(spec, len(train)), margin=transform.margin)),
        val=feed(val),
        test=feed(test) if test else None,
        classes=images.classes,
        input_shape=(channels, size, size),
        facts={"num_classes": len(images.classes), "in_channels": channels, "image_size": size},
        workers=loading.workers,
        chance=_commonest_share(val.labels) if images.real else None,
    )


def _feed_text(text: TextData, spec: Spec, device: Device, switches: Switches) -> Data:
    dataset, context = spec.dataset, spec.dataset.context or 1
    loading = _choose_loading(spec, device, switches, text.train.nbytes + text.val.nbytes)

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
        train=feed(text.train, _training_order(spec, trained)),
        val=feed(text.val, Order(scored, scored, spec.batch)),
        test=None,
        classes=text.vocabulary,
        input_shape=(context,),
        facts={"num_classes": len(text.vocabulary), "context": context},
        workers=loading.workers,
        chance=_commonest_share(text.val[1 : scored * context + 1]),
        tokens_per_sample=context,
    )


def _choose_loading(spec: Spec, device: Device, switches: Switches, data_bytes: int) -> Loading:
    if not switches["batched_transforms"]:
        switches.leave_out("resident_data", "it needs batched_transforms")
    elif switches["resident_data"] and not device.has_room_for(data_bytes):
        switches.leave_out(
            "resident_data", f"{format_bytes(data_bytes)} would crowd the device, so it streams"
        )
    if switches["resident_data"]:
        return Loading(0, False, False)
    streaming, cores = switches["batched_transforms"], psutil.cpu_count() or 1
    workers = cores if spec.workers == "all" else spec.workers
    if workers is None:
        workers = min(_MOST_WORKERS, max(1, cores // 2)) if streaming else 0
    return Loading(workers, spec.persistent_workers and workers > 0, streaming and device.pins_memory)


def _commonest_share(labels: torch.Tensor) -> float:
    return int(labels.bincount().max()) / len(labels)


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
