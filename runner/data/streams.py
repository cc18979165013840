"""Turning a user's IterableDatasets into a training stream, and lists to validate and test on."""

from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from runner.common.text import format_bytes
from runner.data.dataset_hashes import as_bytes
from runner.data.loaders.dataset_loader import why_no_workers
from runner.data.loaders.stream import Pass, fresh_copy, kept
from runner.data.loaders.stream_loader import Stream
from runner.data.sources.overlap import PART_NAMES
from runner.devices.torch_private import tree_leaves
from runner.errors import RequestError, warn
from runner.spec.data import DataSpec

# How much is read of a training stream to find its classes, and set aside if it brings no validation set.
_HEAD_SAMPLES, _HEAD_BYTES = 1000, 128 * 10**6
# A validation stream is kept in memory. Beyond this, it is taken to be endless.
_MAX_SAMPLES, _MAX_BYTES = 200_000, 2 * 10**9
_DEFAULT_VAL_SHARE = 0.2
_COMPARED = 16


def separate(datasets: dict[str, Any], spec: DataSpec) -> tuple[dict[str, Any], Stream | None]:
    """Datasets that can all be indexed, and the training stream, whose head stands in for it among them."""
    listed = {
        part: _read_whole(dataset, part, spec)
        for part, dataset in datasets.items()
        if part != "train" and isinstance(dataset, IterableDataset)
    }
    if not isinstance(datasets["train"], IterableDataset):
        return datasets | listed, None
    if spec.dataset.holdout or spec.dataset.fold is not None:
        raise RequestError(
            "A stream cannot be cut into folds or a holdout. Leave that out, or return list(dataset)."
        )
    stream, aside = _open(datasets["train"], spec, needs_validation=len(datasets) == 1)
    return datasets | listed | {"train": stream.head} | ({"val": aside} if aside else {}), stream


def _open(dataset: Any, spec: DataSpec, needs_validation: bool) -> tuple[Stream, list[Any]]:
    settings, read_once = spec.dataset, fresh_copy(dataset)
    seed = (settings.split_seed or 0, 0, 0)
    first = _start(Pass(read_once, seed).samples())
    if not first:
        raise RequestError(f"The training stream of '{settings.target}' is empty. Check its arguments.")
    is_repeatable = first == _start(Pass(fresh_copy(dataset), seed).samples())
    if not is_repeatable:
        if needs_validation:
            raise RequestError(
                "The stream gives other samples each time it is started, so none can be kept out of "
                "training to validate on. Return a validation set too, or seed the stream."
            )
        warn(
            "The training stream gives other samples each time it is started, so the trial can be neither "
            "repeated nor resumed. Have its __iter__ begin afresh, from a seed."
        )

    samples = Pass(fresh_copy(dataset), seed).samples()
    aside = _set_aside(samples, spec) if needs_validation else {}
    again = enumerate(Pass(fresh_copy(dataset), seed).samples())
    head = _take((each for place, each in again if place not in aside), _HEAD_SAMPLES, _HEAD_BYTES)
    if not head or (needs_validation and not aside):
        raise RequestError("The stream is too short to set samples aside. Return a validation set too.")
    length = None
    with suppress(TypeError):  # A stream that wraps another may have a __len__ that fails.
        length = len(dataset) - len(aside) if isinstance(dataset, Sized) else None

    wants_workers = spec.workers not in (None, 0, 1) and is_repeatable and not aside
    stream = Stream(
        dataset,
        head,
        seed=seed[0] if aside else spec.seed,
        limit=settings.limit,
        length=length and min(length, settings.limit or length),
        held_out=frozenset(aside),
        keeps_state=first != _start(Pass(read_once, seed).samples()),
        shards_itself=wants_workers and _shards_itself(dataset),
    )
    return stream, list(aside.values())


def _set_aside(samples: Iterator[Any], spec: DataSpec) -> dict[int, Any]:
    """`val_share` of the first samples, drawn at random, by their positions."""
    settings = spec.dataset
    random = np.random.default_rng(settings.split_seed or 0)
    share = _DEFAULT_VAL_SHARE if settings.val_share is None else settings.val_share
    drawn = (each for each in enumerate(samples) if random.random() < share)
    size = _MAX_BYTES if settings.val_limit else _HEAD_BYTES
    return dict(_take(drawn, settings.val_limit or _HEAD_SAMPLES, size)) if share else {}


def _read_whole(dataset: Any, part: str, spec: DataSpec) -> list[Any]:
    settings = spec.dataset
    seed = (settings.split_seed or 0, list(PART_NAMES).index(part), 0)
    samples = islice(Pass(dataset, seed).samples(), settings.val_limit)
    whole = _take(samples, settings.val_limit or _MAX_SAMPLES, _MAX_BYTES)
    if any(True for _ in samples):
        raise RequestError(
            f"The {PART_NAMES[part]} stream has not ended after {len(whole):,} samples. It is kept in "
            f"memory, up to {format_bytes(_MAX_BYTES)}: say how many to use, as in dataset.val_limit=1000."
        )
    if not whole:
        raise RequestError(f"The {PART_NAMES[part]} stream of '{settings.target}' is empty.")
    return whole


def _take(samples: Iterable[Any], most: int, most_bytes: int) -> list[Any]:
    taken, size = [], 0
    for sample in islice(samples, most):
        taken.append(kept(sample))
        size += sum(getattr(leaf, "nbytes", 0) for leaf in tree_leaves(sample))
        if size > most_bytes:
            break
    return taken


def _start(samples: Iterator[Any]) -> list[bytes]:
    return [as_bytes(sample).tobytes() for sample in islice(samples, _COMPARED)]


def _shards_itself(dataset: Any) -> bool:
    """Two workers take turns, so a stream that ignores them gives each sample twice in a row."""
    if why_no_workers([dataset]):
        return False
    start = _start(Pass(fresh_copy(dataset), (0,)).samples(workers=2))
    return start[::2] != start[1::2]
