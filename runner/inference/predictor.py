"""A trained model with the preprocessing that it was trained with."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor, nn

from runner.common.text import some_of
from runner.data.sources.image_file import NotAnImageError, UnreadableError
from runner.data.sources.mask_file import restore_mask
from runner.devices.cpu import Cpu
from runner.devices.torch_private import BatchNormBase, tree_map
from runner.errors import RequestError, warn
from runner.inference import texts
from runner.inference.generation import continue_text
from runner.inference.inputs import Chunk, InputReader, Inputs
from runner.inference.preparing import Preparer, UnfitError, upright_size
from runner.inference.restoring import Restored, in_project
from runner.records.inference import Sampling
from runner.records.preprocessing import Preprocessing
from runner.tasks.serving import SampleBatcher

# The columns of some inputs' rows, `input` first.
Answers = dict[str, Sequence[Any]]


class Batch(NamedTuple):
    names: Sequence[str | int]
    # As they came, and as the model takes them, stacked on the CPU.
    given: Sequence[Any]
    # A tensor, or a list of the samples that a collate function takes as they are.
    inputs: Any


class Predictor:
    """What `runner.load` returns."""

    def __init__(self, restored: Restored) -> None:
        self.restored = restored
        trial, result = restored.trial, restored.trial.folder.read_result()
        is_batched = result is None or result.applied.speedups.get("batched_transforms", True)
        self.prepare = Preparer(restored.record, Cpu(trial.spec, 0) if is_batched else None)
        self.batch = 1 if _mixes_samples(restored) else trial.spec.batch
        # New files are likely to name their contents as the trial's did, but to lie elsewhere.
        names = {key: trial.spec.dataset.arguments.get(key) for key in ("inputs_key", "image_column")}
        self.read = InputReader(
            restored.record.inputs, names | trial.reading, self.batch, self.prepare.is_single
        )

    @property
    def module(self) -> nn.Module:
        """The model itself, in eval mode. It takes inputs that are prepared already."""
        return self.restored.model

    @property
    def preprocessing(self) -> Preprocessing:
        return self.restored.record

    def __repr__(self) -> str:
        trial = self.restored.trial
        return f"<{trial.spec.model.name} for {self.preprocessing.task}: {trial.weights_file}>"

    def predict(self, inputs: Any, *, skip_unreadable: bool = False, **sampling: Any) -> pd.DataFrame:
        """A row for each input, with the columns that `runner predict` writes.

        A language model also takes `length`, `temperature` and `seed`.
        """
        if unknown := sampling.keys() - Sampling.model_fields.keys():
            raise TypeError(f"predict() got an unexpected keyword argument '{min(unknown)}'")
        parts = self.answers(self.read(inputs), Sampling(**sampling), skip_unreadable)
        frames = [
            pd.DataFrame({name: list(map(_plain, column)) for name, column in part.items()}) for part in parts
        ]
        return (
            pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=["input", "prediction"])
        )

    def answers(self, inputs: Inputs, sampling: Sampling, skip_unreadable: bool = False) -> Iterator[Answers]:
        """A batch at a time, in the inputs' order."""
        if self.preprocessing.inputs.kind == "text":
            for chunk in inputs.chunks:
                for name, prompt in zip(*chunk, strict=True):
                    yield {"input": [name], "prediction": [continue_text(self.restored, prompt, sampling)]}
            return
        for batch in self.batches(inputs, skip_unreadable):
            outputs = self.restored.run(self.model_inputs(batch.inputs))
            outputs = tree_map(lambda x: x.cpu() if isinstance(x, Tensor) else x, outputs)
            columns = self.restored.task.answers(outputs)
            if self.preprocessing.has_masks:
                columns["prediction"] = list(map(self._own_size, columns["prediction"], batch.given))
            yield {"input": batch.names, **columns}

    def batches(self, inputs: Inputs, skip_unreadable: bool = False) -> Iterator[Batch]:
        left_out: dict[str, list[str]] = {"are not images": [], "cannot be read": []}
        for chunk in inputs.chunks:
            if self.preprocessing.inputs.kind == "samples":
                yield Batch(chunk.names, chunk.values, chunk.values)
                continue
            if tokens := self.preprocessing.inputs.tokens:
                yield Batch(*chunk, texts.as_batch(chunk.values, self.restored.tokenizer, tokens))
                continue
            if self.preprocessing.inputs.table:
                for start in range(0, len(chunk.names), self.batch):
                    names, rows = (each[start : start + self.batch] for each in chunk)
                    yield Batch(names, rows, torch.from_numpy(rows))
                continue
            prepared = list(self._prepared(chunk, inputs.is_folder, skip_unreadable, left_out))
            for _, alike in groupby(prepared, key=lambda each: each[2].shape):
                names, given, samples = zip(*alike, strict=True)
                yield Batch(names, given, torch.stack(samples))
        for why, files in left_out.items():
            if files:
                warn(f"Left out, as they {why}: {some_of(files)}.")

    def _prepared(
        self, chunk: Chunk, is_folder: bool, skip_unreadable: bool, left_out: dict[str, list[str]]
    ) -> Iterator[tuple[str | int, Any, Tensor]]:
        for name, given in zip(*chunk, strict=True):
            try:
                own = _input_of(given, self.preprocessing)
                yield name, own, self.prepare(own)
            except UnreadableError as error:
                is_other = is_folder and isinstance(error, NotAnImageError)
                if not (is_other or skip_unreadable):
                    raise RequestError(f"Cannot read {name}: {error}. Repair or remove it.") from None
                left_out["are not images" if is_other else "cannot be read"].append(str(name))
            except UnfitError as error:
                shown = name if isinstance(name, str) else f"input {name}"
                raise RequestError(f"Cannot use {shown}: {error}.") from None

    def _own_size(self, classes: np.ndarray, image: Any) -> Image.Image:
        info, decoding = self.preprocessing.targets, self.preprocessing.inputs.decoding
        assert info
        return restore_mask(classes, info, upright_size(image), decoding.fit if decoding else "stretch")

    @cached_property
    def _batcher(self) -> SampleBatcher:
        restored = self.restored
        is_double = all(parameter.dtype == torch.float64 for parameter in self.module.parameters())
        float_type = torch.float64 if is_double else torch.float32
        with in_project(restored.trial):
            return SampleBatcher(restored.task, restored.spec, restored.device, float_type)

    def model_inputs(self, batch: Any) -> Any:
        """On the device, and through the task's `split`, which gets zeros for the unknown targets."""
        if self.preprocessing.inputs.kind == "samples":  # A list of them, or a tensor with one in each row.
            return self._batcher(list(batch))
        if self.preprocessing.inputs.tokens:
            return self.restored.device.receive_batch((batch,))[0]
        if self.restored.task.takes_bare_inputs:
            return self.restored.device.receive(batch)
        info = self.preprocessing.targets
        if info and info.kind in ("numbers", "labels"):
            targets = torch.zeros(len(batch), len(info.names))
        else:
            targets = torch.zeros(len(batch), dtype=torch.int64)
        return self.restored.task.split(self.restored.device.receive_batch((batch, targets)))[0]


def _input_of(given: Any, record: Preprocessing) -> Any:
    """A sample may come as the dict that the user's Dataset gave."""
    format = record.inputs.samples
    return format.inputs_of(given) if format and isinstance(given, Mapping) else given


def _mixes_samples(restored: Restored) -> bool:
    """Whether a sample's outputs could depend on the others in its batch, through padding or statistics."""
    format = restored.record.inputs.samples
    pads = format is not None and format.collate != "stack"
    norms = (layer for layer in restored.model.modules() if isinstance(layer, BatchNormBase))
    return pads or any(layer.running_mean is None for layer in norms)


def _plain(answer: Any) -> Any:
    return np.array(answer) if isinstance(answer, Image.Image) else answer
