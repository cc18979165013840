"""Choosing how to load the Datasets that a user's factory returns."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torch.utils.data import Subset

from runner.data import any_samples, custom, numeric_targets, own_masks, sample_formats, streams
from runner.data.any_samples import Collated
from runner.data.building import DataBuilder
from runner.data.dataset_hashes import as_bytes
from runner.data.factory import Reading, reading_of
from runner.data.loaded import Data
from runner.data.loaders import collation
from runner.data.loaders.collation import Collate, Labelling
from runner.data.loaders.stream_loader import Stream, StreamLoader
from runner.data.sources.labelled import probes
from runner.errors import RequestError
from runner.records.sample_format import SampleFormat
from runner.records.targets import TargetInfo
from runner.spec.components import DatasetSpec
from runner.spec.data import DataSpec
from runner.spec.task_traits import Wanted
from runner.spec.training import LoopSpec

_PLAIN_KINDS = ("classes", "numbers", "labels")


def load(made: Any, build: DataBuilder, collate: Collate | None, wanted: Wanted) -> Data:
    """One input and a plain target are converted and checked. Other samples are collated as they are.

    `collate` is the task's.
    """
    settings = build.spec.dataset
    reading = reading_of(settings)
    given = custom.by_part(made, settings)
    own = {part: own_collate(reading, collate, dataset, given["train"]) for part, dataset in given.items()}
    datasets, stream = streams.separate(given, build.spec)
    samples = [datasets["train"][row] for row in probes(len(datasets["train"]))]

    if own["train"]:
        format = sample_formats.of_batches(samples, reading, own["train"])
    else:
        format = sample_formats.of_samples(samples, reading, may_pad=wanted in (*_PLAIN_KINDS, "auto"))
    collates = {part: own.get(part) or own["train"] or collation.built_in(format) for part in datasets}
    if wanted in (*_PLAIN_KINDS, "masks") and format.target is None:
        raise RequestError(
            f"A sample of the dataset {sample_formats.describe(format)}. Say which is the target with "
            "+dataset.target=, or return pairs of an input and a target."
        )

    read = partial(_pair, format, own["train"])
    is_one_input = not stream and format.collate == "stack" and len(format.inputs) == 1
    is_pair = is_one_input and list(collation.members(samples[0])) == _keys(format) == [0, 1]
    as_pairs = datasets if is_pair else _view(datasets, read)
    if wanted == "masks" or (wanted == "auto" and is_one_input and own_masks.has_them(as_pairs, settings)):
        if not is_one_input:
            raise RequestError(
                "task=segmentation takes one image and its mask by number, without a stream or a collate "
                "function. Return such pairs, or write a task of your own."
            )
        format.target_dtype = "int64"
        return _with_format(own_masks.load(as_pairs, build), format)

    pairs = list(map(read, samples)) if wanted in (*_PLAIN_KINDS, "auto") else []
    if wanted not in _PLAIN_KINDS and not sample_formats.has_plain_targets([pair[1] for pair in pairs]):
        splits = {
            part: Collated(subset, collates.get(part, collates["train"]))
            for part, subset in any_samples.split_datasets(datasets, settings).items()
        }
        return _with_format(build.from_any_samples(_with_stream(splits, stream, build.spec)), format)

    sample_formats.note_target_type(format, pairs[0][1])
    if is_one_input and sample_formats.are_convertible([inputs for inputs, _ in pairs]):
        labelled, info = _label(as_pairs, settings, wanted, format)
        return _with_format(build.from_labelled_samples(labelled, info), format)

    views = _view(datasets, partial(_hashable_pair, read))
    labelled, info = _label(views, settings, wanted, format)
    splits = {}
    for part, split in labelled.items():
        source = next(name for name, view in views.items() if view is split.dataset)
        labelling = Labelling(collates[source], format, info, getattr(split, "numbers", {}))
        splits[part] = Collated(Subset(datasets[source], split.rows.tolist()), labelling, split.labels)
    return _with_format(build.from_any_samples(_with_stream(splits, stream, build.spec), info), format)


def own_collate(reading: Reading, of_task: Collate | None, *datasets: Any) -> Collate | None:
    """The settings win over the task, and the task over the Dataset."""
    if reading.collate:
        return None if isinstance(reading.collate, str) else reading.collate
    if of_task not in (None, collation.stack):
        return of_task
    for dataset in datasets:
        while isinstance(dataset, Subset):
            dataset = dataset.dataset
        if callable(found := getattr(dataset, "collate_fn", None)):
            return found  # type: ignore[no-any-return]
    return None


def _label(
    pairs: dict[str, Any], settings: DatasetSpec, wanted: Wanted, format: SampleFormat
) -> tuple[dict[str, Any], TargetInfo]:
    splits: dict[str, Any]
    if wanted in ("numbers", "labels") or (wanted == "auto" and numeric_targets.has_them(pairs, settings)):
        splits, info = numeric_targets.split_datasets(pairs, settings, wanted)
    else:
        splits, info = custom.split_datasets(pairs, settings, may_ask=wanted == "auto")
    if info.reason and _keys(format) != [0, 1]:
        info.reason += f"; the target is the member {format.target!r}"
    return splits, info


def _keys(format: SampleFormat) -> list[Any]:
    return [*format.inputs, format.target]


def _pair(format: SampleFormat, collate: Collate | None, sample: Any) -> tuple[Any, Any]:
    if collate is None:
        return format.split(sample)
    inputs, targets = format.split(collate([sample]))
    has_one_row = isinstance(targets, list) or getattr(targets, "shape", ())[:1] == (1,)
    return inputs, targets[0] if has_one_row else targets


def _hashable_pair(read: Callable[[Any], tuple[Any, Any]], sample: Any) -> tuple[Any, Any]:
    inputs, target = read(sample)
    return as_bytes(inputs), target


class _Pairs:
    """A Dataset's samples as pairs of an input and a target."""

    def __init__(self, dataset: Any, read: Callable[[Any], tuple[Any, Any]]) -> None:
        self._dataset, self._read = dataset, read
        for name in ("classes", "targets", "labels", "target_transform"):
            if hasattr(dataset, name):
                setattr(self, name, getattr(dataset, name))

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, row: int) -> tuple[Any, Any]:
        return self._read(self._dataset[row])


def _view(datasets: dict[str, Any], read: Callable[[Any], tuple[Any, Any]]) -> dict[str, Any]:
    """Subsets of one Dataset stay subsets of one, since that is how shared samples are found."""
    roots: dict[int, Any] = {}

    def view(dataset: Any) -> Any:
        if type(dataset) is Subset:
            return Subset(view(dataset.dataset), dataset.indices)
        return roots.setdefault(id(dataset), _Pairs(dataset, read))

    return {part: view(dataset) for part, dataset in datasets.items()}


def _with_stream(splits: dict[str, Collated], stream: Stream | None, spec: DataSpec) -> dict[str, Collated]:
    if stream is None:
        return splits
    steps = spec.steps if isinstance(spec, LoopSpec) else None
    if not (stream.length or steps):
        raise RequestError(
            f"'{spec.dataset.target}' gives an IterableDataset without a length, so it has no epochs. "
            "Say how long to train, as in steps=1000."
        )
    return splits | {"train": replace(splits["train"], labels=None, stream=stream, steps=steps or 0)}


def _with_format(data: Data, format: SampleFormat) -> Data:
    workers = data.train.workers if isinstance(data.train, StreamLoader) else data.workers
    return replace(
        data, workers=workers, input_format=data.input_format.model_copy(update={"samples": format})
    )
