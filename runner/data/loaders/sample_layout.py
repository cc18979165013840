"""Deciding, from a few of a Dataset's samples, what is done to all of them."""

from dataclasses import replace

import torch

from runner.data.custom import CustomSplit, probes
from runner.data.images import DiskSplit
from runner.data.loaders.choices import choose_transform
from runner.data.loaders.dataset_loader import SampleLayout
from runner.data.loaders.samples import Converter, is_image
from runner.errors import RequestError, warn
from runner.models.published import trained_on
from runner.spec import Spec

_USUAL_SIDE = 224


def choose_layout(split: CustomSplit | DiskSplit, classes: int, spec: Spec) -> SampleLayout:
    """Bytes are pictures, to be made square and normalised. Floats are left alone unless a setting asks."""
    dataset = spec.dataset
    given = [split[index][0] for index in probes(len(split))]
    convert = Converter.like(given)
    samples = list(map(convert, given))
    first = samples[0]
    asks = spec.augment != "none" or dataset.size or dataset.mean or dataset.std
    if first.ndim == 0:
        raise RequestError("The dataset's input is a single number. Return a tensor or array of features.")
    if not is_image(first):
        if spec.augment != "none" or dataset.mean or dataset.std:
            raise RequestError(
                f"augment, dataset.mean and dataset.std are for images, and these samples have shape "
                f"{tuple(first.shape)}. Leave them out."
            )
        return SampleLayout(convert, tuple(first.shape), first.dtype, classes, None)

    sides = {tuple(sample.shape[1:]) for sample in samples}
    own_side = max(map(min, sides)) if len(sides) == 1 else min(_USUAL_SIDE, max(map(min, sides)))
    size = dataset.size or spec.model.least_size(own_side)
    if first.dtype == torch.uint8:
        transform = choose_transform(spec, len(first), size)
    else:
        source = trained_on(spec.model)
        raw = all(sample.min() >= 0 and sample.max() <= 1 for sample in samples)
        if source and not raw:
            warn(
                f"The dataset's values leave 0 to 1, so it is taken to normalise them itself, "
                f"by {source.mean}, {source.std}."
            )
        needs_square = spec.model.target.startswith("runner.") and sides != {(size, size)}
        if not (asks or needs_square or (source and raw)):
            return SampleLayout(convert, tuple(first.shape), first.dtype, classes, None)
        transform = choose_transform(spec, len(first), size, white=1, published=raw)
    side = dataset.resize or size
    return SampleLayout(
        replace(convert, side=side), (len(first), side, side), first.dtype, classes, transform
    )
