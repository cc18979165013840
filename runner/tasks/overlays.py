"""Masks over images, for the report."""

import numpy as np
from PIL import Image
from torch import Tensor

from runner.data.loaded import Examples
from runner.data.sources.mask_file import as_rgb
from runner.records.diagnostics import Diagnostics, Mistake
from runner.tasks.mistakes import SHOWN, as_png, thumbnail

_TYPICAL = 4


def overlays(
    ious: Tensor, true: Tensor, predicted: Tensor, names: list[str], colours: list[int], examples: Examples
) -> Diagnostics:
    """The worst samples, and those around the median. A black class is background, and is not drawn."""
    palette = np.zeros((256, 4), np.uint8)
    palette[: len(names), :3] = as_rgb(np.array(colours))
    palette[:, 3] = 255 * palette.any(1)

    def present(mask: Tensor) -> str:
        return ", ".join(names[number] for number in mask.unique().tolist() if number < len(names))

    def show(row: int) -> Mistake:
        image = examples.pixels and thumbnail(examples.pixels(row))
        masks = [Image.fromarray(palette[each[row].numpy()]) for each in (true, predicted)]
        files = [
            as_png(mask.resize(image.size, Image.Resampling.NEAREST) if image else mask) for mask in masks
        ]
        return Mistake(
            input=examples.name(row),
            true=present(true[row]),
            predicted=present(predicted[row]),
            detail=f"IoU {ious[row]:.2f}",
            image=as_png(image) if image else None,
            true_mask=files[0],
            predicted_mask=files[1],
        )

    order = ious.argsort(stable=True)[: int(ious.isfinite().sum())].tolist()  # NaN sorts last.
    middle = max(0, (len(order) - _TYPICAL) // 2)
    return Diagnostics(
        mistakes=[show(row) for row in order[:SHOWN] if ious[row] < 1],
        typical=[show(row) for row in order[middle : middle + _TYPICAL]],
        colours={name: f"#{colour:06x}" for name, colour in zip(names, colours, strict=True) if colour},
    )
