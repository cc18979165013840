"""Deciding, from a few of a dataset's samples, how all of them are converted and transformed."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from runner.data.images import DiskSplit
from runner.data.loaders.choices import choose_transform
from runner.data.loaders.dataset_loader import LabelledSplit, SampleLayout
from runner.data.loaders.model_inputs import choose_cast
from runner.data.loaders.samples import Converter, is_image
from runner.data.sources.arrays import could_be_image
from runner.data.sources.bit_depth import warn_of_low_contrast
from runner.data.sources.image_list import DEFAULT_SIDE
from runner.data.sources.labelled import probes
from runner.errors import RequestError, warn
from runner.models.published import trained_on
from runner.models.traits import traits_of
from runner.spec.data import DataSpec


def choose_layout(split: LabelledSplit, classes: int, spec: DataSpec) -> SampleLayout:
    """Pixels are made square and normalised. Other numbers are left alone unless a setting or model asks."""
    if isinstance(split, DiskSplit) and not split.samples.are_images:
        refuse_image_settings(spec, split.shape, "Leave them out, or set dataset.images=true.")
        cast = choose_cast(split.samples, classes, spec)
        return SampleLayout(cast, cast.shape, cast.dtype, classes, None)

    given = [split[index][0] for index in probes(len(split))]
    convert = Converter.like(given)
    samples = list(map(convert, given))
    first = samples[0]
    if first.ndim == 0:
        raise RequestError("The dataset's input is a single number. Return a tensor or array of features.")
    unchanged = SampleLayout(convert, tuple(first.shape), first.dtype, classes, None)
    if not is_image(first):
        refuse_image_settings(spec, unchanged.shape, "Leave them out.")
        return unchanged
    if isinstance(given[0], np.ndarray) and given[0].dtype.kind != "u" and given[0].shape != first.shape:
        warn(
            f"The dataset's arrays of shape {given[0].shape} are read as images of shape {unchanged.shape}. "
            "Return tensors to keep their shape."
        )

    dataset = spec.dataset
    sides = {tuple(sample.shape[1:]) for sample in samples}
    own_side = max(map(min, sides)) if len(sides) == 1 else min(DEFAULT_SIDE, max(map(min, sides)))
    size = dataset.size or spec.model.least_size(own_side)
    if first.dtype == torch.uint8 or convert.depth:
        transform = choose_transform(spec, len(first), size)
    else:
        is_raw = _is_raw(samples, spec)
        settings_ask = spec.image_augmentations or dataset.size or dataset.mean or dataset.std
        images = traits_of(spec.model.target).images
        takes_any_shape = images == "any" or (images == "one_shape" and len(sides) == 1)
        fits_model = takes_any_shape or sides == {(size, size)}
        if fits_model and not settings_ask and not (is_raw and trained_on(spec.model)):
            return unchanged
        transform = choose_transform(spec, len(first), size, white=1, published=is_raw)

    if convert.depth:
        for sentence in convert.depth.describe():
            warn(sentence)
        if not dataset.std:
            warn_of_low_contrast(torch.cat([sample.flatten() for sample in samples]).numpy())
    height, width = min(sides, key=lambda sides: min(sides) / max(sides))
    if height != width:
        warn(
            f"The images are cropped to their middle square, so one of {height}x{width} loses "
            f"{1 - min(height, width) / max(height, width):.0%}. Pad or resize them to keep all of it."
        )
    side = dataset.resize or size
    return SampleLayout(
        replace(convert, side=side), (len(first), side, side), first.dtype, classes, transform
    )


def wants_images(spec: DataSpec, shape: tuple[int, ...]) -> bool:
    """Whether matrices that could be sequences are meant as images, such as spectrograms for a ResNet."""
    dataset = spec.dataset
    settings_ask = spec.image_augmentations or dataset.mean or dataset.std
    is_asked = settings_ask or traits_of(spec.model.target).images == "square"
    return bool(is_asked) and could_be_image(shape) and dataset.arguments.get("images") is None


def _is_raw(samples: list[Tensor], spec: DataSpec) -> bool:
    """Whether these floats lie between 0 and 1, and so have not been normalised."""
    is_raw = all(sample.min() >= 0 and sample.max() <= 1 for sample in samples)
    if not is_raw and (source := trained_on(spec.model)):
        warn(
            f"The dataset's values leave 0 to 1, so it is taken to normalise them itself, "
            f"by {source.mean}, {source.std}."
        )
    return is_raw


def refuse_image_settings(spec: DataSpec, shape: tuple[int, ...], advice: str) -> None:
    if spec.image_augmentations or spec.dataset.mean or spec.dataset.std:
        raise RequestError(
            f"{', '.join(spec.image_augmentations or ['augment'])}, dataset.mean and dataset.std are for "
            f"images, and these samples have shape {shape}. {advice}"
        )
