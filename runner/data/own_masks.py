"""A user's Datasets of images and masks, whose values are class numbers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from runner.data import input_formats
from runner.data.building import DataBuilder
from runner.data.custom import OVERLAP_ADVICE, by_part, split_pooled
from runner.data.dataset_hashes import hash_dataset, hash_input
from runner.data.loaded import Data
from runner.data.loaders.choices import choose_transform
from runner.data.loaders.dataset_loader import SampleLayout
from runner.data.loaders.samples import Converter
from runner.data.sources.image_list import DEFAULT_SIDE
from runner.data.sources.labelled import probes
from runner.data.sources.mask_classes import distinct_colours
from runner.data.sources.mask_file import IGNORED
from runner.data.sources.overlap import warn_of_overlap
from runner.errors import RequestError, warn
from runner.models.published import trained_on
from runner.records.targets import MaskInfo, TargetInfo
from runner.spec.components import DatasetSpec
from runner.spec.data import DataSpec

# Besides 255, these mark the pixels that do not count.
_ALSO_IGNORED = (-1, -100)


@dataclass(frozen=True)
class MaskSplit:
    """Some rows of a Dataset. A sample is the image with its mask as a last channel, as in dataset=masks."""

    dataset: Any
    rows: np.ndarray
    # The pixels of each class in each mask.
    labels: Tensor
    # Each class's value in the masks.
    values: list[int]
    convert: Converter
    resize: Callable[[Tensor], Tensor] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        row = int(self.rows[index])
        given, mask = _pair(self.dataset[row], row)
        image = self._image(given, mask, row)
        if self.values[-1] == IGNORED:
            mask = mask // IGNORED
        elif (highest := int(mask.where(mask != IGNORED, 0).max())) >= len(self.values):
            raise RequestError(
                f"The mask of the dataset's sample {row} has {highest}. Raise dataset.num_classes."
            )
        both = torch.cat([image, mask[None].to(image.dtype)])
        return self.resize(both[None])[0].to(both.dtype) if self.resize else both, self.labels[index]

    def _image(self, given: Any, mask: Tensor, row: int) -> Tensor:
        image = self.convert(given)
        image = image[None] if image.ndim == 2 else image
        if image.shape[1:] != mask.shape:
            raise RequestError(
                f"The dataset's sample {row} has an image of shape {tuple(image.shape)} and a mask of shape "
                f"{tuple(mask.shape)}. Give both one height and width."
            )
        return image if image.dtype == torch.uint8 else image.float()


def has_them(made: Any, spec: DatasetSpec) -> bool:
    """Whether the targets are planes of class numbers."""
    train = by_part(made, spec)["train"]
    try:
        return all(min(_pair(train[row], row)[1].shape) > 1 for row in probes(len(train)))
    except RequestError:
        return False


def load(made: Any, build: DataBuilder) -> Data:
    spec = build.spec
    if spec.dataset.resize:
        raise RequestError("dataset.resize would crop labelled pixels off the masks. Use resized_crop.")
    datasets = by_part(made, spec.dataset)
    surveys = {part: _survey(dataset) for part, dataset in datasets.items()}
    counts = np.concatenate([counts for counts, _ in surveys.values()])
    info = _describe(np.flatnonzero(counts.sum(0)).tolist(), datasets["train"], spec.dataset.num_classes)
    assert info.masks is not None
    chosen = split_pooled(datasets, counts[:, info.masks.values], [], spec.dataset)
    hashes = {part: hash_dataset(dataset, surveys[part][1]) for part, dataset in datasets.items()}
    warn_of_overlap({part: hashes[each.source][each.rows] for part, each in chosen.items()}, OVERLAP_ADVICE)

    convert = Converter.like([datasets["train"][row][0] for row in probes(len(datasets["train"]))])
    splits: dict[str, Any] = {
        part: MaskSplit(datasets[source], rows, torch.from_numpy(pixels), info.masks.values, convert)
        for part, (source, rows, pixels) in chosen.items()
    }
    layout = _choose_layout(splits["train"], spec)
    resize = layout.transform.resized if layout.transform else None
    splits = {part: replace(split, resize=resize) for part, split in splits.items()}
    of_image = replace(layout, convert=convert, shape=(layout.shape[0] - 1, *layout.shape[1:]))
    data = build.from_labelled_samples(splits, info, layout)
    return replace(data, input_format=input_formats.of_layout(of_image))


def _pair(sample: Any, row: int) -> tuple[Any, Tensor]:
    """The image as it is, and the mask as bytes."""
    given = sample[1] if isinstance(sample, tuple | list) and len(sample) == 2 else None
    if not isinstance(given, Tensor | np.ndarray | Image.Image):
        raise RequestError(
            f"The dataset's sample {row} is not a pair of an image and a mask. Return such pairs."
        )
    mask = np.asarray(given.numpy(force=True) if isinstance(given, Tensor) else given)
    if mask.ndim == 3 and 1 in (mask.shape[0], mask.shape[2]):
        mask = mask.squeeze(0 if len(mask) == 1 else 2)
    if mask.ndim != 2 or mask.dtype.kind not in "biuf":
        raise RequestError(
            f"The mask of the dataset's sample {row} has shape {mask.shape}. Return one class number for "
            "each pixel. For masks in colour, use dataset=masks."
        )
    if mask.dtype.kind == "f" and (mask % 1 != 0).any():
        raise RequestError(
            f"The mask of the dataset's sample {row} has fractions. Keep its class numbers: ToTensor divides "
            "them by 255, and only the nearest-neighbour resize does not blend them."
        )
    if mask.dtype != np.uint8:
        mask = np.where(np.isin(mask, _ALSO_IGNORED), IGNORED, mask.astype(np.int64))
        if not 0 <= mask.min() <= mask.max() <= IGNORED:
            raise RequestError(
                f"The mask of the dataset's sample {row} has values from {mask.min()} to {mask.max()}. "
                f"Number the classes from 0 to at most 254, and mark what does not count with {IGNORED}."
            )
    return sample[0], torch.from_numpy(mask.astype(np.uint8))


def _survey(dataset: Any) -> tuple[np.ndarray, list[int]]:
    """How often each value occurs in each mask, and each image's hash."""
    counts, hashes = np.empty((len(dataset), IGNORED + 1), np.int64), []
    for row in range(len(dataset)):
        image, mask = _pair(dataset[row], row)
        counts[row] = mask.flatten().bincount(minlength=IGNORED + 1)
        hashes.append(hash_input(image))
    return counts, hashes


def _describe(found: list[int], dataset: Any, count: int | None) -> TargetInfo:
    highest = max((value for value in found if value != IGNORED), default=0)
    own = [str(name) for name in getattr(dataset, "classes", ())]
    if count is not None and not highest < count <= IGNORED:
        raise RequestError(
            f"The masks have the class {highest}. Set dataset.num_classes from {highest + 1} to 255."
        )
    count = count or (len(own) if highest < len(own) <= IGNORED else highest + 1)
    is_black_and_white = found == [0, IGNORED] and count <= 2
    values = [0, IGNORED] if is_black_and_white else list(range(count))
    if len(values) < 2:
        raise RequestError("The masks have fewer than two classes. Check them, or set dataset.num_classes.")
    return TargetInfo(
        kind="masks",
        names=own if len(set(own)) == len(own) == len(values) else list(map(str, values)),
        masks=MaskInfo(
            encoding="grey", values=values, ignored=[IGNORED], colours=distinct_colours(len(values))
        ),
        reason="each image has a mask",
    )


def _choose_layout(split: MaskSplit, spec: DataSpec) -> SampleLayout:
    """Pixels are made square and normalised. Floats of one shape are left alone unless a setting asks."""
    dataset, classes = spec.dataset, len(split.values)
    samples = [split[index][0] for index in probes(len(split))]
    first, sizes = samples[0], {tuple(sample.shape[1:]) for sample in samples}
    are_pixels = bool(first.dtype == torch.uint8 or split.convert.depth)
    is_raw = are_pixels or all(sample[:-1].min() >= 0 and sample[:-1].max() <= 1 for sample in samples)
    settings_ask = spec.image_augmentations or dataset.size or dataset.mean or dataset.std
    if len(sizes) == 1 and not (are_pixels or settings_ask or (is_raw and trained_on(spec.model))):
        return SampleLayout(torch.as_tensor, tuple(first.shape), first.dtype, classes, None)

    longest = max(map(max, sizes))
    size = dataset.size or spec.model.least_size(longest if len(sizes) == 1 else min(DEFAULT_SIDE, longest))
    if sizes != {(size, size)}:
        warn(f"The images and masks are stretched to {size}x{size} pixels, and scored at that size.")
    white = 255 if are_pixels else 1
    transform = choose_transform(spec, len(first) - 1, size, white, is_raw, has_masks=True)
    return SampleLayout(torch.as_tensor, (len(first), size, size), first.dtype, classes, transform)
