"""Factories for the built-in datasets. `files` holds the checked contents of a dataset's files."""

import importlib.util
import pickle
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from runner.data.images import ImageData, Split
from runner.data.sources.files import idx_shape
from runner.errors import RequestError

_DIGITS_HELD_OUT = 359  # a fifth of the 1,797


def digits() -> ImageData:
    table = torch.from_numpy(_digits_table())
    # The split is the same for every seed and, thanks to RandomState, in every version of NumPy.
    table = table[torch.from_numpy(np.random.RandomState(0).permutation(len(table)))]
    small = table[:, :64].reshape(-1, 1, 8, 8) * (255 / 16)
    pixels = functional.interpolate(small.float(), size=32, mode="bilinear").round().byte().repeat(1, 3, 1, 1)
    labels = table[:, 64].long()
    cut = len(labels) - _DIGITS_HELD_OUT
    return ImageData(Split(pixels[:cut], labels[:cut]), Split(pixels[cut:], labels[cut:]), _numbered(10))


def _digits_table() -> np.ndarray:
    # The file is read directly, because importing scikit-learn would cost each trial seconds.
    package = importlib.util.find_spec("sklearn")
    if package is None or package.origin is None:
        raise RequestError("dataset=digits comes with scikit-learn. Install it: pip install scikit-learn")
    file = Path(package.origin).parent / "datasets" / "data" / "digits.csv.gz"
    return np.loadtxt(file, delimiter=",", dtype=np.uint8)


def synthetic(
    size: int | None, least_size: int, limit: int | None, val_limit: int | None, channels: int, classes: int
) -> ImageData:
    """Noise with a fixed pattern added for each class, so that it can be learned."""
    side = size or least_size
    patterns = np.random.default_rng(0).integers(0, 64, (classes, channels, side, side), dtype=np.uint8)

    def split(count: int, stream: int) -> Split:
        pixels = np.random.default_rng(stream).integers(0, 256, (count, *patterns.shape[1:]), dtype=np.uint8)
        pixels >>= 1
        for label in range(min(classes, count)):
            pixels[label::classes] += patterns[label] + 32
        return Split(torch.from_numpy(pixels), torch.arange(count) % classes)

    return ImageData(split(limit or 4096, 1), split(val_limit or 512, 2), _numbered(classes), real=False)


def idx(files: dict[str, bytes], names: Sequence[str] | None = None) -> ImageData:
    """MNIST, and every dataset in its format."""

    def array(name: str) -> torch.Tensor:
        shape = idx_shape(files[name]) or (0,)
        content = np.frombuffer(files[name], np.uint8, offset=4 + 4 * len(shape))
        return torch.from_numpy(content.reshape(shape).copy())

    def split(prefix: str) -> Split:
        pixels, labels = array(f"{prefix}-images-idx3-ubyte"), array(f"{prefix}-labels-idx1-ubyte")
        if pixels.ndim != 3 or labels.shape != pixels.shape[:1] or not len(labels):
            raise RequestError(f"The {prefix} images and labels do not belong together. Replace both files.")
        return Split(pixels.unsqueeze(1), labels.long())

    train, val = split("train"), split("t10k")
    count = int(max(train.labels.max(), val.labels.max())) + 1
    return ImageData(train, val, [str(name) for name in names] if names else _numbered(count))


def cifar10(files: dict[str, bytes]) -> ImageData:
    batches = [f"data_batch_{number}" for number in range(1, 6)]
    return _cifar(files, batches, "test_batch", "batches.meta", "label")


def cifar100(files: dict[str, bytes]) -> ImageData:
    return _cifar(files, ["train"], "test", "meta", "fine_label")


def _cifar(files: dict[str, bytes], train: list[str], test: str, meta: str, label: str) -> ImageData:
    def split(names: list[str]) -> Split:
        parts = [pickle.loads(files[name], encoding="latin1") for name in names]
        pixels = np.concatenate([part["data"] for part in parts]).reshape(-1, 3, 32, 32)
        return Split(torch.from_numpy(pixels), torch.tensor([y for part in parts for y in part[f"{label}s"]]))

    classes = pickle.loads(files[meta], encoding="latin1")[f"{label}_names"]
    return ImageData(split(train), split([test]), list(classes))


def _numbered(count: int) -> list[str]:
    return [str(number) for number in range(count)]
