"""Small image folders, and what the product reads from them."""

import numpy as np
from PIL import Image

from runner.data.sources.cache import Cache
from runner.data.sources.read import read_own_files
from tests.support import spec_of


def noise(seed, shape=(8, 8, 3)):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def save(file, image, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, **options)
    return file


def make_folder(root, count=5, classes=("cat", "dog"), ending="png"):
    """Each class is brighter in a channel of its own, so it can be learned."""
    for label, name in enumerate(classes):
        for number in range(count):
            pixels = noise([label, number]) // 2
            pixels[..., label % 3] += 120
            save(root / name / f"{number}.{ending}", pixels)
    return root


def settings(kind, path):
    return f"dataset={kind}", f"dataset.path={path}", f"data_dir={path.parent / 'data'}"


def read(kind, path, *overrides, progress=lambda done, total: None):
    spec = spec_of(*settings(kind, path), *overrides)
    return read_own_files(spec.dataset, Cache(spec.data_dir, progress))


def contents(data):
    """For each part, every sample's class and bytes."""
    return {
        part: [(data.classes[data.labels[row]], data.samples.read([row]).tobytes()) for row in rows]
        for part, rows in data.parts.items()
    }
