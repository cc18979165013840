"""Text as characters, and batches of windows into it: each position predicts the next."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from runner.data.loaders.loaders import Batch, HostLoader, Loader, LoaderOptions
from runner.data.loaders.sampler import INDEX, Sampler
from runner.devices import Device
from runner.errors import RequestError


@dataclass(frozen=True)
class TextData:
    train: Tensor  # token ids, of any integer type
    val: Tensor
    vocabulary: list[str]


def downloaded(files: dict[str, bytes], val_share: float) -> TextData:
    return _characters(b"".join(files.values()).decode(), val_share)


def from_file(path: str, val_share: float) -> TextData:
    content = Path(path).read_bytes()
    # Windows' Notepad marks UTF-16 and UTF-8 alike with a first character that is not part of the text.
    encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise RequestError(f"{path}, line {line}, is not UTF-8 text. Save the file as UTF-8.") from None
    return _characters(text.replace("\r\n", "\n").replace("\r", "\n"), val_share)


def _characters(text: str, val_share: float) -> TextData:
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    vocabulary = sorted(set(text))
    ids = np.zeros(0x110000, np.uint8 if len(vocabulary) <= 256 else np.int32)
    ids[[ord(character) for character in vocabulary]] = np.arange(len(vocabulary))
    tokens = torch.from_numpy(ids[codes])
    cut = int(len(tokens) * (1 - val_share))
    return TextData(tokens[:cut], tokens[cut:], vocabulary)


def _shifted(windows: Tensor) -> tuple[Tensor, Tensor]:
    return windows[:, :-1].long(), windows[:, 1:].long()


class ResidentText(Loader):
    """The text lies on the device, and a batch is only where its windows start."""

    def __init__(self, tokens: Tensor, sampler: Sampler, device: Device) -> None:
        self.sampler = sampler
        self.resident_bytes = tokens.nbytes
        self._tokens = tokens.to(device.torch)
        self._offsets = torch.arange(sampler.context + 1, device=device.torch)

    def batches(self, epoch: int) -> Iterator[Batch]:
        starts = self.sampler.rows(epoch).to(self._tokens.device)
        for first in range(0, len(starts), self.sampler.batch):
            yield (starts[first : first + self.sampler.batch],)

    def prepare(self, batch: Batch, layout: torch.memory_format) -> tuple[Tensor, Tensor]:
        return _shifted(self._tokens[batch[0] + self._offsets])


class _Windows(Dataset[Batch]):
    def __init__(self, tokens: Tensor, context: int) -> None:
        self._tokens, self._context = tokens, context

    def __getitem__(self, row: Any) -> Batch:
        return (self._tokens[row[INDEX] : row[INDEX] + self._context + 1],)


class LoadedText(HostLoader):
    """A DataLoader cuts the windows on the CPU."""

    def __init__(self, tokens: Tensor, sampler: Sampler, loading: LoaderOptions) -> None:
        super().__init__(_Windows(tokens, sampler.context), sampler, False, loading)

    def prepare(self, batch: Batch, layout: torch.memory_format) -> tuple[Tensor, Tensor]:
        return _shifted(batch[0])
