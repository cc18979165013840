"""Text as characters, batched as windows in which each position predicts the next character."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from runner.common.encoding import decode_text
from runner.data.loaders.loaders import HostLoader, Loader, LoaderOptions
from runner.data.loaders.sampler import INDEX, Sampler
from runner.data.sources.labelled import probes
from runner.devices import Device
from runner.devices.base import Batch
from runner.errors import warn

# Long enough that a text does not repeat such a passage by chance.
_PASSAGE_LENGTH = 200


@dataclass(frozen=True)
class TextData:
    train: Tensor  # token ids, of any integer type
    val: Tensor
    vocabulary: list[str]


def downloaded(files: dict[str, bytes], val_share: float) -> TextData:
    return _characters(b"".join(files.values()).decode(), val_share)


def from_file(path: str, val_share: float) -> TextData:
    text = decode_text(Path(path).read_bytes(), Path(path).name)
    if count := text.count("\0"):
        warn(f"{Path(path).name} has {count:,} NUL characters, which are learned too. Save it as UTF-8 text.")
    return _characters(text.replace("\r\n", "\n").replace("\r", "\n"), val_share)


def _characters(text: str, val_share: float) -> TextData:
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    vocabulary = sorted(set(text))
    ids = np.zeros(0x110000, np.uint8 if len(vocabulary) <= 256 else np.int32)
    ids[[ord(character) for character in vocabulary]] = np.arange(len(vocabulary))
    tokens = torch.from_numpy(ids[codes])
    cut = int(len(tokens) * (1 - val_share))
    _warn_of_repeats(text, cut)
    return TextData(tokens[:cut], tokens[cut:], vocabulary)


def _warn_of_repeats(text: str, cut: int) -> None:
    """Look for a few passages of the validation text, which starts at `cut`, in the training text."""
    count = (len(text) - cut) // _PASSAGE_LENGTH
    starts = [cut + number * _PASSAGE_LENGTH for number in probes(count)] if count else []
    if shared := sum(text.find(text[start : start + _PASSAGE_LENGTH], 0, cut) >= 0 for start in starts):
        warn(
            f"{shared} of {len(starts)} passages sampled from the validation text are also in the training "
            "text, so its scores may be too good. Remove what is repeated."
        )


class ResidentText(Loader):
    """Keeps the text on the device, so that a batch needs only the start of each window."""

    def __init__(self, tokens: Tensor, sampler: Sampler, device: Device) -> None:
        self.sampler = sampler
        self.resident_bytes = tokens.nbytes
        self._tokens = device.hold(tokens)
        self._offsets = torch.arange(sampler.context + 1, device=device.torch)

    def batches(self, epoch: int) -> Iterator[Batch]:
        starts = self.sampler.rows(epoch).to(self._tokens.device)
        for first in range(0, len(starts), self.sampler.batch):
            yield (starts[first : first + self.sampler.batch],)

    def prepare(self, batch: Batch, layout: torch.memory_format) -> Tensor:
        return self._tokens[batch[0] + self._offsets]


class _Windows(Dataset[Batch]):
    def __init__(self, tokens: Tensor, context: int) -> None:
        self._tokens, self._context = tokens, context

    def __getitem__(self, row: Any) -> Batch:
        return (self._tokens[row[INDEX] : row[INDEX] + self._context + 1],)


class LoadedText(HostLoader):
    """A DataLoader cuts the windows on the CPU."""

    def __init__(self, tokens: Tensor, sampler: Sampler, options: LoaderOptions) -> None:
        super().__init__(_Windows(tokens, sampler.context), sampler, False, options)

    def prepare(self, batch: Batch, layout: torch.memory_format) -> Tensor:
        windows: Tensor = batch[0]
        return windows
