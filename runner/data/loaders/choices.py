"""What the settings and the machine decide about any dataset: its order, its loader, its normalisation."""

from statistics import fmean

import psutil
import torch

from runner.common.text import format_bytes
from runner.data.loaders.loaders import LoaderOptions
from runner.data.loaders.sampler import Sampler
from runner.data.loaders.transforms import SampleTransform
from runner.devices import Device
from runner.devices.speedups import SpeedupFlags
from runner.errors import RequestError, warn
from runner.models.published import trained_on
from runner.spec import Spec

_MAX_WORKERS = 8
# ImageNet's, for colour and for any other number of channels.
_USUAL = {"mean": ((0.485, 0.456, 0.406), (0.449,)), "std": ((0.229, 0.224, 0.225), (0.226,))}


def choose_loader_options(spec: Spec, device: Device, flags: SpeedupFlags, data_bytes: int) -> LoaderOptions:
    if not flags["batched_transforms"]:
        flags.leave_out("resident_data", "it needs batched_transforms", cure="batched_transforms")
    if not device.has_room_for(data_bytes):
        flags.leave_out("resident_data", f"{format_bytes(data_bytes)} would crowd the device, so it streams")
    if flags["resident_data"]:
        return LoaderOptions(0, False, False)
    streaming, cores = flags["batched_transforms"], psutil.cpu_count() or 1
    workers = cores if spec.workers == "all" else spec.workers
    if workers is None:
        workers = min(_MAX_WORKERS, max(1, cores // 2)) if streaming else 0
    return LoaderOptions(workers, spec.persistent_workers and workers > 0, streaming and device.pins_memory)


def training_sampler(spec: Spec, samples: int) -> Sampler:
    group = spec.batch * spec.accumulation
    used = samples - samples % group if spec.drop_last else samples
    if used == 0:
        raise RequestError(
            f"drop_last=true leaves nothing: a step takes {group} samples and there are {samples}. "
            "Lower batch, or set drop_last=false."
        )
    if samples < group:
        warn(f"There are only {samples} training samples, so no step gets {group}.")
    return Sampler(samples, used, spec.batch, spec.accumulation, spec.seed, spec.shuffle, spec.augment)


def choose_transform(
    spec: Spec, channels: int, size: int, white: int = 255, published: bool = True
) -> SampleTransform:
    """Published weights bring their own normalisation. Floats have none unless the settings give one."""
    given = {"mean": spec.dataset.mean, "std": spec.dataset.std}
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
        values = given[key] or (_USUAL[key][channels != 3] if white == 255 else (neutral,))
        if len(values) not in (1, channels):
            raise RequestError(
                f"dataset.{key} has {len(values)} values. Give one, or one per channel: {channels}."
            )
        return torch.tensor(values).expand(channels).reshape(channels, 1, 1)

    return SampleTransform(
        size, per_channel("mean", 0.0), per_channel("std", 1.0), spec.dataset.resize, white
    )
