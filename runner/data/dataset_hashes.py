"""Hashing the samples of a user's Dataset, to find those that are in more than one part.

Random transforms make one sample look different on each read. So a sample is known by where it comes from
(its file, or its row in a shared dataset) as well as by its content, and by stored content where possible.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from runner.data.sources.overlap import UNKNOWN, hash_rows
from runner.devices.torch_private import tree_leaves

# Every trial repeats this check, so it reads only this much of each part.
_MAX_SAMPLES = 5_000
_MAX_BYTES = 64 * 10**6


def hash_dataset(
    dataset: Any, content: list[int] | None, read: Callable[[Any], object] = itemgetter(0)
) -> np.ndarray:
    """Each sample's two hashes. `content` is the `hash_input` of each, if all have been read already.

    `read` gives the part of a sample that identifies it.
    """
    root, rows = dataset, np.arange(len(dataset))
    while isinstance(root, Subset):
        rows = np.asarray(root.indices)[rows]
        root = root.dataset
    files = _files(root)
    origins = [files[row] if files else (id(root), row) for row in rows.tolist()]

    hashes = np.full((len(rows), 2), UNKNOWN, np.uint64)
    hashes[:, 0] = np.array(list(map(hash, origins)), np.int64).view(np.uint64)
    if (stored := _stored_inputs(root)) is not None:
        hashes[:, 1] = hash_rows(stored)[rows]
    elif content and not files:
        hashes[:, 1] = content
    else:
        inputs = (
            (_read(files[row]) for row in rows) if files else (read(dataset[n]) for n in range(len(rows)))
        )
        found = list(_hash_some(inputs))
        hashes[: len(found), 1] = found
    return hashes


def as_bytes(sample: Any) -> np.ndarray:
    """All the numbers and text in a nest. It is empty if anything else is in it."""
    leaves = [
        np.frombuffer(x.encode() + b"\0", np.uint8) if isinstance(x, str) else _as_array(x)
        for x in tree_leaves(sample)
    ]
    arrays = [leaf.tobytes() for leaf in leaves if leaf is not None]
    return np.frombuffer(b"".join(arrays) if len(arrays) == len(leaves) else b"", np.uint8)


def hash_input(inputs: object) -> int:
    content = _as_array(inputs)
    return UNKNOWN if content is None else int(hash_rows(content[None])[0])


def _hash_some(inputs: Iterator[object]) -> Iterator[int]:
    size = 0
    with suppress(Exception):  # A sample that cannot be read is reported when training reaches it.
        for count, content in enumerate(map(_as_array, inputs), start=1):
            yield hash_input(content)
            size += 0 if content is None else content.nbytes
            if count >= _MAX_SAMPLES or size >= _MAX_BYTES:
                return


def _as_array(inputs: object) -> np.ndarray | None:
    """None for what is not an array of numbers."""
    with suppress(TypeError, ValueError, RuntimeError):
        if isinstance(inputs, Tensor):
            inputs = (inputs.float() if inputs.dtype == torch.bfloat16 else inputs).numpy(force=True)
        if (array := np.asarray(inputs)).dtype.kind in "biufc" and array.size:
            return array
    return None


def _stored_inputs(dataset: Any) -> np.ndarray | None:
    """All inputs as one array, as TensorDataset and torchvision's MNIST and CIFAR hold them."""
    if type(dataset) is TensorDataset:
        return _as_array(dataset.tensors[0])
    data = getattr(dataset, "data", None) if _is_torchvision(dataset) else None
    return _as_array(data) if isinstance(data, Tensor | np.ndarray) and len(data) == len(dataset) else None


def _files(dataset: Any) -> list[str]:
    """The file of each sample, as torchvision's ImageFolder lists them."""
    samples = getattr(dataset, "samples", ()) if _is_torchvision(dataset) else ()
    files = [str(sample[0]) for sample in samples if isinstance(sample[0], str | Path)]
    return files if len(files) == len(dataset) else []


def _is_torchvision(dataset: Any) -> bool:
    """A subclass does not count, since its own __getitem__ may give the attributes another meaning."""
    return type(dataset).__module__.startswith("torchvision.")


def _read(file: str) -> np.ndarray:
    return np.fromfile(file, np.uint8)
