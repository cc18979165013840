"""A trained model with the preprocessing that it was trained with."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from runner.common.text import some_of
from runner.data.sources.image_file import NotAnImageError, UnreadableError
from runner.devices.torch_private import BatchNormBase, tree_map
from runner.errors import RequestError, warn
from runner.inference.generation import continue_text
from runner.inference.inputs import Chunk, InputReader, Inputs
from runner.inference.preparing import Preparer, UnfitError
from runner.inference.restoring import Restored
from runner.records.inference import Sampling
from runner.records.preprocessing import Preprocessing
from runner.tasks import Task

# The columns of some inputs' rows, `input` first.
Answers = dict[str, Sequence[Any]]


class Predictor:
    """What `runner.load` returns."""

    def __init__(self, restored: Restored) -> None:
        self.restored = restored
        self.prepare = Preparer(restored.record)
        self.batch = 1 if _mixes_samples(restored) else restored.spec.batch
        self.read = InputReader(
            restored.record.inputs, restored.spec.dataset, self.batch, self.prepare.is_single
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
        frames = [pd.DataFrame(part) for part in parts]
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
        for names, batch in self.batches(inputs, skip_unreadable):
            outputs = self.restored.run(self.model_inputs(batch))
            outputs = tree_map(lambda x: x.cpu() if isinstance(x, Tensor) else x, outputs)
            yield {"input": names, **self.restored.task.answers(outputs)}

    def batches(self, inputs: Inputs, skip_unreadable: bool = False) -> Iterator[Chunk]:
        """The inputs as the model takes them, stacked on the CPU."""
        left_out: dict[str, list[str]] = {"are not images": [], "cannot be read": []}
        for chunk in inputs.chunks:
            names, samples = [], []
            for name, given in zip(*chunk, strict=True):
                try:
                    samples.append(self.prepare(given))
                    names.append(name)
                except UnreadableError as error:
                    is_other = inputs.is_folder and isinstance(error, NotAnImageError)
                    if not (is_other or skip_unreadable):
                        raise RequestError(f"Cannot read {name}: {error}. Repair or remove it.") from None
                    left_out["are not images" if is_other else "cannot be read"].append(str(name))
                except UnfitError as error:
                    shown = name if isinstance(name, str) else f"input {name}"
                    raise RequestError(f"Cannot use {shown}: {error}.") from None
            if len({sample.shape for sample in samples}) == 1:
                yield Chunk(names, torch.stack(samples))
            else:
                yield from (Chunk([name], sample[None]) for name, sample in zip(names, samples, strict=True))
        for why, files in left_out.items():
            if files:
                warn(f"Left out, as they {why}: {some_of(files)}.")

    def model_inputs(self, batch: Tensor) -> Any:
        """On the device, and through the task's `split`, which gets zeros for the unknown targets."""
        info = self.preprocessing.targets
        if info and info.kind in ("numbers", "labels"):
            targets = torch.zeros(len(batch), len(info.names))
        else:
            targets = torch.zeros(len(batch), dtype=torch.int64)
        return self.restored.task.split(self.restored.device.receive_batch((batch, targets)))[0]


def _mixes_samples(restored: Restored) -> bool:
    """Whether a sample's outputs could depend on the others in its batch, through padding or statistics."""
    pads = restored.record.inputs.kind == "samples" and restored.task.collate is not Task.collate
    norms = (layer for layer in restored.model.modules() if isinstance(layer, BatchNormBase))
    return pads or any(layer.running_mean is None for layer in norms)
