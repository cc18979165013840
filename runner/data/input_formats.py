"""Writing down how a dataset's inputs are prepared, and building those steps again from what was written."""

import torch

from runner.data.loaders.dataset_loader import SampleLayout
from runner.data.loaders.samples import Converter
from runner.data.loaders.transforms import SampleTransform
from runner.data.sources.bit_depth import BitDepth
from runner.data.sources.labelled import Labelled
from runner.records.preprocessing import Conversion, Decoding, InputFormat, Transform
from runner.spec.components import DatasetSpec


def of_pixels(sample: torch.Tensor, transform: SampleTransform) -> InputFormat:
    return InputFormat(
        kind="images",
        given_shape=tuple(sample.shape),
        decoding=Decoding(channels=len(sample), dtype=dtype_name(sample.dtype)),
        transform=_describe(transform),
    )


def of_arrays(shape: tuple[int, ...], dtype: torch.dtype) -> InputFormat:
    return InputFormat(kind="arrays", given_shape=shape, dtype=dtype_name(dtype))


def of_layout(layout: SampleLayout) -> InputFormat:
    convert, transform = layout.convert, layout.transform
    described = of_arrays(layout.shape, torch.float32 if transform else layout.dtype)
    if isinstance(convert, Converter):
        described.conversion = Conversion(channels=convert.channels, side=convert.side)
        described.transform = _describe(transform) if transform else None
        if transform and transform.white == 255:
            depth = convert.depth or BitDepth()
            described.kind = "images"
            described.decoding = Decoding(
                channels=layout.shape[0], side=convert.side, fit="crop", white=depth.white, dtype=depth.dtype
            )
    return described


def with_source(described: InputFormat, read: Labelled, dataset: DatasetSpec) -> InputFormat:
    """Add what the source did before its samples went into the cache."""
    samples, described = read.samples, described.model_copy(deep=True)
    described.given_shape = samples.shape
    if samples.are_images:
        described.kind = "images"
    if decoding := described.decoding:
        described.given_shape = (decoding.channels, *samples.shape[1:])  # A mask is a further channel.
        white = samples.facts["white"]
        if read.names:  # They are files.
            decoding.side, decoding.fit = samples.shape[-1], dataset.arguments.get("fit", "crop")
            decoding.white = white
        else:
            described.array_white, decoding.white = white, white if white > 255 else decoding.white
    return described


def build_transform(stored: Transform) -> SampleTransform:
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (stored.mean, stored.std))
    return SampleTransform(stored.size, mean, std, stored.resize, stored.white)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _describe(transform: SampleTransform) -> Transform:
    mean, std = (values.flatten().tolist() for values in (transform.mean, transform.std))
    return Transform(size=transform.size, resize=transform.resize, white=transform.white, mean=mean, std=std)
