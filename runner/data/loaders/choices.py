"""Chooses a dataset's sampler, loader options and normalisation from the settings and the machine."""

from dataclasses import replace
from statistics import fmean

import numpy as np
import torch

from runner.common import machine
from runner.common.text import format_bytes
from runner.data.loaders.loaders import LoaderOptions
from runner.data.loaders.own_transform import OwnTransform
from runner.data.loaders.randaugment import RandAugment
from runner.data.loaders.sampler import WHOLE, Sampler, Shard
from runner.data.loaders.transforms import SampleTransform
from runner.devices import Device
from runner.devices.speedups import SpeedupFlags
from runner.errors import RequestError, warn
from runner.models.published import trained_on
from runner.spec.data import DataSpec

_MAX_DEFAULT_WORKERS = 8
# Open files for a worker's pipes, locks and batches in flight, in each of the train, val and test loaders.
_FILES_PER_WORKER = 3 * 12
_OTHER_FILES = 64
# ImageNet's statistics: for three channels, and for any other number.
_IMAGENET = {"mean": ((0.485, 0.456, 0.406), (0.449,)), "std": ((0.229, 0.224, 0.225), (0.226,))}


def choose_loader_options(
    spec: DataSpec, device: Device, flags: SpeedupFlags, data_bytes: int
) -> LoaderOptions:
    # A user's transform keeps the workers that streaming would have had.
    streaming, cores = flags["batched_transforms"], machine.usable_cores()
    if spec.transform:
        flags.leave_out("batched_transforms", "your transform takes one image at a time, on the CPU")
    if not flags["batched_transforms"]:
        flags.leave_out("resident_data", "it needs batched_transforms", cure="batched_transforms")
    if not device.has_room_for(data_bytes):
        reason = f"{format_bytes(data_bytes)} is too much to keep on the device, so it streams"
        flags.leave_out("resident_data", reason)
    if flags["resident_data"]:
        return LoaderOptions(0, False, False)
    workers = cores if spec.workers == "all" else spec.workers
    if workers is None:
        workers = min(_MAX_DEFAULT_WORKERS, max(1, cores // 2)) if streaming else 0
    # macOS starts a process with a limit of 256, which a dozen workers use up.
    files = machine.raise_open_file_limit(_OTHER_FILES + workers * _FILES_PER_WORKER)
    if (allowed := max(0, (files - _OTHER_FILES) // _FILES_PER_WORKER)) < workers:
        warn(
            f"Loaded with {allowed} workers instead of {workers}, since a process may open only {files} "
            "files here. `ulimit -Hn` shows that limit."
        )
        workers = allowed
    return LoaderOptions(workers, spec.persistent_workers and workers > 0, streaming and device.pins_memory)


def training_sampler(spec: DataSpec, samples: int, shard: Shard = WHOLE, what: str = "samples") -> Sampler:
    """Several processes run the very micro-batches that one would with as many times the accumulation."""
    accumulation = spec.accumulation * shard.count
    group = spec.batch * accumulation
    used = samples - samples % group if spec.drop_last else samples
    if used == 0:
        raise RequestError(
            f"drop_last=true leaves nothing: a step takes {group} {what} and there are {samples}. "
            "Lower batch, or set drop_last=false."
        )
    if samples < group:
        warn(f"There are only {samples} training {what}, so no step gets {group}.")
    return Sampler(
        samples,
        used,
        spec.batch,
        accumulation,
        spec.seed,
        spec.shuffle,
        spec.augment,
        rank=shard.rank,
        processes=shard.count,
        pads=True,
    )


def choose_transform(
    spec: DataSpec,
    channels: int,
    size: int,
    white: int = 255,
    published: bool = True,
    has_masks: bool = False,
) -> SampleTransform:
    """Pretrained weights bring their own normalisation. Floats get none unless the settings give one."""
    given, own_channels = {"mean": spec.dataset.mean, "std": spec.dataset.std}, channels
    if published and (source := trained_on(spec.model)):
        channels = len(source.mean) if channels == 1 else channels
        given = {"mean": source.mean, "std": source.std}
        if channels != len(source.mean):
            given = {key: (fmean(values or ()),) for key, values in given.items()}
        if 2 * size < source.size:
            warn(
                f"The weights were trained on {source.size}-pixel images, and these have {size}. "
                f"dataset.size={source.size} is slower, but usually more accurate."
            )

    def per_channel(key: str, neutral: float) -> torch.Tensor:
        values = given[key] or (_IMAGENET[key][channels != 3] if white == 255 else (neutral,))
        if len(values) not in (1, channels):
            raise RequestError(
                f"dataset.{key} has {len(values)} values. Give one, or one per channel: {channels}."
            )
        return torch.tensor(values).expand(channels).reshape(channels, 1, 1)

    mean, std = per_channel("mean", 0.0), per_channel("std", 1.0)
    transform = SampleTransform(size, mean, std, spec.dataset.resize, white, has_masks)
    return _with_augmentations(transform, spec, own_channels, are_pixels=published)


def _with_augmentations(
    transform: SampleTransform, spec: DataSpec, channels: int, are_pixels: bool
) -> SampleTransform:
    size, side = transform.size, transform.resize or transform.size
    if spec.randaugment is not None:
        if channels not in (1, 3) or not are_pixels:
            raise RequestError(
                "randaugment needs grey or RGB images that are not normalised yet. Have the dataset return "
                "such images, or leave it out."
            )
        randaugment = RandAugment.for_images(size, spec.randaugment)
        transform = replace(transform, randaugment=randaugment, rounds=spec.randaugment_ops)
    if spec.transform:
        is_cropped_later = "crop" in spec.augment or spec.resized_crop
        own = OwnTransform(spec.transform, (side,) if is_cropped_later else (side, size), transform.white)
        own.check(channels, transform.has_masks)
        transform = replace(transform, own=own)
    return replace(transform, least_area=spec.resized_crop)


def balancing_chances(labels: torch.Tensor) -> np.ndarray:
    """Draw every class equally often. A sample with several labels, or a mask, counts as its rarest."""
    if labels.ndim == 1:
        weights = 1 / labels.bincount()[labels].double()
    else:
        has = labels > 0
        marks = torch.cat([has, ~has.any(1, keepdim=True)], dim=1).double()  # No label is a group too.
        weights = (marks / marks.sum(0).clamp_min(1)).amax(1)
    return (weights / weights.sum()).numpy()
