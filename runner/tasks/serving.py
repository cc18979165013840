"""From samples to predict for, of a Dataset whose samples are collated, to a task's inputs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from runner.common.text import some_of
from runner.data.custom import by_part
from runner.data.factory import reading_of
from runner.data.loaders import collation
from runner.data.loaders.samples import keeping_generators
from runner.data.loading import make_dataset
from runner.data.own_datasets import own_collate
from runner.devices import Device
from runner.devices.torch_private import tree_map
from runner.errors import RequestError
from runner.records.sample_format import Key, Padded, SampleFormat
from runner.spec.data import DataSpec
from runner.tasks.base import Task
from runner.tasks.own_loss import OwnLoss


class SampleBatcher:
    """A sample is as the Dataset gives it. It may lack its target, unless the user's own code reads that."""

    def __init__(self, task: Task, spec: DataSpec, device: Device, float_type: torch.dtype) -> None:
        self._task, self._device, self._float_type = task, device, float_type
        self._format = task.sample_format or SampleFormat(inputs=[], target=None)
        self._splits_itself = type(task).split is not Task.split and not isinstance(task, OwnLoss)
        self._collate = collation.built_in(self._format)
        if self._format.collate == "own":
            self._collate = _find_collate(task, spec)

    def __call__(self, samples: list[Any]) -> Any:
        """What `run_model` takes, on the device."""
        format = self._format
        if format.collate != "own":
            samples = list(map(self._completed, samples))
        (batch,) = self._device.receive_batch((tree_map(self._narrowed, self._collate(samples)),))
        if self._splits_itself:
            return self._task.split(format.split_batch(batch) if format.is_split else batch)[0]
        inputs = format.split_batch(batch)[0]
        if isinstance(inputs, Padded):
            return inputs._replace(inputs=_given(inputs.inputs))
        return _given(inputs)

    def _completed(self, sample: Any) -> Any:
        """With None for each member that it lacks, so that the others are in their places."""
        format = self._format
        if not format.inputs:
            return self._as_float(None, sample)
        keys = [*format.inputs, *([] if format.target is None else [format.target])]
        if isinstance(keys[0], str):
            given = dict(sample) if isinstance(sample, Mapping) else {keys[0]: sample}
        else:
            values = sample if isinstance(sample, tuple) else (sample,)
            are_inputs = len(values) <= len(format.inputs)
            given = dict(zip(format.inputs, values, strict=False) if are_inputs else enumerate(values))
        lacking = [repr(key) for key in format.inputs if key not in given]
        needs_all = format.target is not None and not self._splits_itself
        if lacking and (needs_all or len(lacking) == len(format.inputs)):
            raise RequestError(f"A sample lacks the member {some_of(lacking)}, which the model takes.")
        given = {key: self._as_float(key, value) for key, value in given.items()}
        if isinstance(keys[0], str):
            return {key: given.get(key) for key in keys}
        return tuple(given.get(place) if place in keys else None for place in range(int(max(keys)) + 1))

    def _as_float(self, key: Key | None, value: Any) -> Any:
        array = (
            collation.as_array(value) if key in self._format.floats and type(value) in (list, int) else None
        )
        return value if array is None else torch.as_tensor(array, dtype=self._float_type)

    def _narrowed(self, leaf: Any) -> Any:
        return leaf.to(self._float_type) if isinstance(leaf, Tensor) and leaf.dtype == torch.float64 else leaf


def _given(inputs: Any) -> Any:
    """Without the members that were filled in, which only a loss of the user's reads."""

    def is_given(value: Any) -> bool:
        return not (isinstance(value, list) and value and value[0] is None)

    if isinstance(inputs, dict):
        return {key: value for key, value in inputs.items() if is_given(value)}
    return tuple(filter(is_given, inputs)) if type(inputs) is tuple else inputs


def _find_collate(task: Task, spec: DataSpec) -> collation.Collate:
    reading = reading_of(spec.dataset)
    if found := own_collate(reading, task.collate):
        return found
    with keeping_generators():  # It is the Dataset's collate_fn, so the data must be at hand.
        datasets = by_part(make_dataset(spec), spec.dataset)
    if found := own_collate(reading, None, *reversed(datasets.values())):
        return found
    raise RequestError("The Dataset no longer has its collate_fn. Use the code that it was trained with.")
