"""Giving the worker the very samples that PyTorch would train on, resized and normalised."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from runner.backends.keras.link import Link
from runner.backends.keras.translation import is_images
from runner.common import machine
from runner.common.text import format_bytes
from runner.data.loaded import Data
from runner.data.loaders.choices import training_sampler
from runner.data.loaders.loaders import Loader
from runner.data.loaders.sampler import CROP_PADDING, Sampler
from runner.devices.base import Batch
from runner.devices.cpu import Cpu
from runner.devices.speedups import SpeedupFlags
from runner.errors import UnsupportedError
from runner.spec import Spec
from runner.tasks.building import TaskChoice, load_task_data

# Samples are sent in small chunks, so that sending them does not raise the worker's peak memory.
_CHUNK = 32
_MEMORY_SHARE = 0.5


class RowLoader(Loader):
    """The samples are with the worker, and a batch is only the rows that pick from them."""

    def __init__(self, part: str, sampler: Sampler, resident_bytes: int) -> None:
        self.part, self.sampler, self.resident_bytes = part, sampler, resident_bytes

    def batches(self, epoch: int) -> Iterator[Batch]:
        yield from ((rows,) for rows in self.sampler.rows(epoch).split(self.sampler.batch))

    def prepare(self, batch: Batch, layout: torch.memory_format) -> tuple[Tensor, Tensor]:
        raise NotImplementedError("The worker prepares its own batches.")


def transfer_data(spec: Spec, link: Link, heartbeat: Callable[[], None]) -> tuple[TaskChoice, Data]:
    (choice, data), resize = _in_order(spec), spec.dataset.resize
    sampler = training_sampler(spec, data.train.sampler.samples)
    source, border, side = data.train, 0, None
    if spec.augment != "none":
        side = data.input_shape[-1]
        if resize:
            enlarged = spec.dataset.model_copy(update={"size": resize, "resize": None})
            source, sampler.margin = (
                _in_order(spec.model_copy(update={"dataset": enlarged}))[1].train,
                resize - side,
            )
        else:
            border = CROP_PADDING
    _refuse_random(data.train, spec)

    def send(
        part: str, loader: Loader, part_sampler: Sampler, border: int = 0, side: int | None = None
    ) -> RowLoader:
        size = 0
        for inputs, labels in _chunks(loader, data, border):
            if not size:
                count, shape = part_sampler.samples, tuple(inputs.shape[1:])
                size = count * (math.prod(shape) * inputs.element_size() + 4)
                _refuse_too_large(size)
                link.ask(
                    "open_part",
                    part=part,
                    count=count,
                    shape=shape,
                    dtype=inputs.numpy().dtype.str,
                    side=side,
                )
            link.ask("add_samples", part=part, inputs=inputs.numpy(), labels=labels.numpy())
            heartbeat()
        return RowLoader(part, part_sampler, size)

    return choice, replace(
        data,
        train=send("train", source, sampler, border, side),
        val=send("val", data.val, replace(data.val.sampler, batch=spec.batch)),
        test=data.test and send("test", data.test, replace(data.test.sampler, batch=spec.batch)),
    )


def _in_order(spec: Spec) -> tuple[TaskChoice, Data]:
    """Every sample once, as it is before augmentation."""
    plain = {"shuffle": False, "drop_last": False, "batch": _CHUNK, "accumulation": 1}
    spec = spec.model_copy(update=plain | {"workers": 0, "engine": "fast"})
    device = Cpu(spec, 0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There are only")  # It would describe chunks, not steps.
        choice, data = load_task_data(spec, device, SpeedupFlags(spec, device))
    # Turned off only after loading, because `augment` affects how the samples are checked and shaped.
    data.train.sampler.augment = "none"
    return choice, data


def _chunks(loader: Loader, data: Data, border: int) -> Iterator[tuple[Tensor, Tensor]]:
    for batch in loader.batches(0):
        inputs, labels = loader.prepare(batch, torch.contiguous_format)
        if is_images(data):
            inputs = inputs.permute(0, 2, 3, 1)
        if border:
            black = -torch.tensor(data.mean or [0.0]) / torch.tensor(data.std or [1.0])
            inside = functional.pad(torch.ones(*inputs.shape[1:3], dtype=torch.bool), [border] * 4)
            inputs = torch.where(inside[..., None], functional.pad(inputs, [0, 0, *[border] * 4]), black)
        yield inputs, labels


def _refuse_random(loader: Loader, spec: Spec) -> None:
    first, again = (
        loader.prepare(next(loader.batches(epoch)), torch.contiguous_format)[0] for epoch in (0, 1)
    )
    if not torch.equal(first.nan_to_num(), again.nan_to_num()):
        raise UnsupportedError(
            f"{spec.dataset.name} gives other samples in each epoch, and Keras gets them only once. "
            "Take out its random transforms, and use augment=crop_flip."
        )


def _refuse_too_large(size: int) -> None:
    if size > _MEMORY_SHARE * machine.likely_available_memory():
        raise UnsupportedError(
            f"Keras trains from arrays, and {format_bytes(size)} of them would crowd memory. "
            "Lower dataset.limit or dataset.size."
        )
