"""Between the data of a live trial and the record that stands in for it afterwards."""

import torch

from runner.data.loaded import Data
from runner.data.loaders.loaders import Loader
from runner.records.preprocessing import Preprocessing
from runner.tasks.building import TaskChoice


def describe(choice: TaskChoice, data: Data) -> Preprocessing:
    inputs = data.input_format
    if data.table_encoding:
        inputs = inputs.model_copy(update={"kind": "table", "table": data.table_encoding})
    return Preprocessing(
        task=choice.name,
        task_target=f"{choice.kind.__module__}.{choice.kind.__qualname__}",
        inputs=inputs,
        input_shape=data.input_shape,
        classes=data.classes,
        targets=data.target_info,
        facts=data.facts,
        label_counts=None if data.label_counts is None else data.label_counts.tolist(),
        train_shares=None if data.train_shares is None else data.train_shares.tolist(),
        fingerprint=data.fingerprint,
    )


def as_data(record: Preprocessing, loader: Loader) -> Data:
    """All that a task is built from, with `loader` in the place of training's samples."""
    return Data(
        train=loader,
        val=loader,
        test=None,
        classes=record.classes,
        input_shape=record.input_shape,
        facts=record.facts,
        workers=0,
        label_counts=None if record.label_counts is None else torch.tensor(record.label_counts),
        fingerprint=record.fingerprint,
        target_info=record.targets,
        train_shares=None if record.train_shares is None else torch.tensor(record.train_shares),
        input_format=record.inputs,
    )
