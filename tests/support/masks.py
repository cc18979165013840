"""Small images of coloured rectangles, with the masks that show them."""

import numpy as np
import torch
from PIL import Image
from torch import nn

from tests.support.pictures import save

COLOURS = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 0]], np.uint8)


def scene(number, shape=(12, 12), classes=3, ignores=False):
    """Each class brightens a channel of its own. Ignored pixels are 255, and their number varies."""
    random = np.random.default_rng(number)
    mask = np.zeros(shape, np.uint8)
    for value in range(1, classes):
        top, left = random.integers(0, np.array(shape) - 5)
        mask[top : top + random.integers(3, 6), left : left + random.integers(3, 6)] = value
    image = (random.integers(0, 100, (*shape, 3)) + 150 * np.eye(3)[mask]).astype(np.uint8)
    if ignores:
        mask[: number % 5] = 255
    return image, mask


def with_palette(mask, colours=COLOURS):
    image = Image.fromarray(mask)
    image.putpalette(colours.tobytes() + bytes([224, 224, 192]) * (256 - len(colours)))
    return image


def make_masks(
    root, count=6, image="images/{}.png", mask="masks/{}.png", draw=Image.fromarray, first=0, **how
):
    for number in range(first, first + count):
        pixels, classes = scene(number, **how)
        save(root / image.format(f"{number:02}"), pixels)
        save(root / mask.format(f"{number:02}"), draw(classes))
    return root


class Scenes(torch.utils.data.Dataset):
    classes = ("ground", "red", "green")

    def __init__(self, form="floats"):
        self.form = form

    def __len__(self):
        return 20

    def __getitem__(self, number):
        image, mask = scene(number, (12, 16), ignores=True)
        floats = torch.from_numpy(image).permute(2, 0, 1) / 255
        return {
            "floats": (floats, torch.from_numpy(mask).long()),
            "pil": (Image.fromarray(image), with_palette(mask)),
            "minus_one": (floats, np.where(mask == 255, -1, mask.astype(int))[None]),
            "divided": (floats, torch.from_numpy(mask)[None] / 255),
            "smaller": (floats, mask[1:]),
        }[self.form]


class Pointwise(nn.Module):
    """It returns its logits in the form that `form` names."""

    def __init__(self, in_channels, num_classes, form="tensor"):
        super().__init__()
        self.form, outputs = form, 1 if form == "single" else num_classes
        self.main, self.aux = (nn.Conv2d(in_channels, outputs, 3, padding=1) for _ in range(2))

    def forward(self, images):
        logits = self.main(images)
        if self.form == "aux":
            return {"out": logits, "aux": self.aux(images)}
        return {"half": logits[..., ::2, ::2], "valid": logits[..., 1:-1, 1:-1]}.get(self.form, logits)
