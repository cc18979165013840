"""Picking the validation samples that the report shows."""

import base64
import io
from collections.abc import Callable

from PIL import Image
from torch import Tensor

from runner.data.loaded import Examples
from runner.records.diagnostics import Mistake

SHOWN = 12
# The most classes, labels or targets that get a curve or a plot of their own.
MAX_CURVES = 20
THUMBNAIL_SIDE = 128


def worst_mistakes(
    badness: Tensor, examples: Examples, describe: Callable[[int], tuple[str, str, str]]
) -> list[Mistake]:
    """A badness of 0 is no mistake. `describe` gives a row's truth, its prediction and how bad that is."""
    mistakes = []
    for row in badness.argsort(descending=True, stable=True)[:SHOWN].tolist():
        if badness[row] > 0:
            true, predicted, detail = describe(row)
            image = examples.pixels and as_png(thumbnail(examples.pixels(row)))
            mistakes.append(
                Mistake(input=examples.name(row), true=true, predicted=predicted, detail=detail, image=image)
            )
    return mistakes


def thumbnail(pixels: Tensor) -> Image.Image:
    shown = pixels[:3].permute(1, 2, 0) if len(pixels) >= 3 else pixels[0]
    image = Image.fromarray(shown.clamp(0, 255).byte().numpy())
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    return image


def as_png(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "png")
    return base64.b64encode(file.getvalue()).decode()
