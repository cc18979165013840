"""Batches of tokens for a Hugging Face model. A row holds one sample, or several that are packed."""

from abc import abstractmethod
from bisect import bisect_left, insort
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from runner.data.loaders.length_groups import length_groups
from runner.data.loaders.loaders import Count, Loader
from runner.data.loaders.sampler import INDEX, Sampler
from runner.data.sources.texts.tokens import Tokens
from runner.devices.base import Batch
from runner.records.preprocessing import TokenFormat

# The target of a position that is not trained on, as in torch and transformers.
IGNORED = -100


def pack(lengths: np.ndarray, width: int) -> list[list[int]]:
    """Rows of samples' numbers. The longest go first, each into the fullest row that has room for it."""
    rows: list[list[int]] = []
    rooms: list[int] = []
    rows_with: dict[int, list[list[int]]] = {}
    # Samples of one length are shuffled, or those of a sorted file would share their rows.
    shuffled = np.random.RandomState(0).permutation(len(lengths))
    for sample in shuffled[np.argsort(-lengths[shuffled], kind="stable")].tolist():
        length = int(lengths[sample])
        if (place := bisect_left(rooms, length)) == len(rooms):
            rows.append([])
            room, row = width, rows[-1]
        else:
            room = rooms[place]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rooms[place]
        row.append(sample)
        if not rows_with.setdefault(room - length, []):
            insort(rooms, room - length)
        rows_with[room - length].append(row)
    return sorted(rows, key=min)


class TokenLoader(Loader):
    """A batch is as wide as its longest row, rounded up to `multiple` so that few shapes occur."""

    def __init__(
        self, tokens: Tokens, row_samples: np.ndarray, sampler: Sampler, format: TokenFormat, multiple: int
    ) -> None:
        """The samples lie in the order of their rows, and `row_samples` says how many each row has."""
        self.sampler, self._tokens, self._format, self._multiple = sampler, tokens, format, multiple
        firsts = row_samples.cumsum() - row_samples
        self._starts = tokens.starts[firsts]
        self._lengths = np.add.reduceat(tokens.lengths, firsts)
        self._sizes = np.stack([row_samples, self._lengths], axis=1)
        self._counts: list[list[int]] = []
        self.has_fixed_shapes = self._width(self._lengths.min()) == self._width(self._lengths.max())

    @property
    def samples(self) -> int:
        return len(self._tokens)

    def batches(self, epoch: int) -> Iterator[Batch]:
        sampler, order = self.sampler, self.sampler.all_rows(epoch)
        steps = np.arange(0, len(order), sampler.batch * sampler.accumulation)
        self._counts = np.add.reduceat(self._sizes[order[:, INDEX].numpy()], steps).tolist()
        own = sampler.own_rows(order)[:, INDEX].numpy()
        for start in range(0, len(own), sampler.batch):
            rows = own[start : start + sampler.batch]
            columns = np.arange(self._width(self._lengths[rows].max()))
            is_real = columns < self._lengths[rows, None]
            index = np.where(is_real, self._starts[rows, None] + columns, 0)
            yield tuple(map(torch.from_numpy, self._gather(rows, index, is_real)))

    def count(self, step: int) -> Count:
        return Count(*self._counts[step])

    @abstractmethod
    def _gather(self, rows: np.ndarray, index: np.ndarray, is_real: np.ndarray) -> tuple[np.ndarray, ...]:
        """`index` holds each position's place among the tokens, and `is_real` is false in the padding."""

    def _ids(self, index: np.ndarray, is_real: np.ndarray) -> np.ndarray:
        return np.where(is_real, self._tokens.ids[index], self._format.pad_id).astype(np.int64)

    def _width(self, longest: int) -> int:
        return int(min(longest + -longest % self._multiple, self._format.context))


class LabelledTextLoader(TokenLoader):
    def __init__(
        self, tokens: Tokens, labels: np.ndarray, sampler: Sampler, format: TokenFormat, multiple: int
    ) -> None:
        super().__init__(tokens, np.ones(len(tokens), np.int64), sampler, format, multiple)
        self._labels = labels

    def prepare(self, batch: Batch, layout: torch.memory_format) -> tuple[dict[str, Tensor], Tensor]:
        labels, *inputs = batch
        return dict(zip(("input_ids", "attention_mask", "token_type_ids"), inputs, strict=False)), labels

    def split_by_length(self, batch: Batch) -> list[Batch]:
        """Smaller batches that hold the same samples, the widest first."""
        labels, *inputs = batch
        widths = np.array([self._width(length) for length in inputs[1].sum(1).tolist()])
        return [
            (labels[rows], *(tensor[rows, : widths[rows].max()] for tensor in inputs))
            for rows in length_groups(widths)
        ]

    def _gather(self, rows: np.ndarray, index: np.ndarray, is_real: np.ndarray) -> tuple[np.ndarray, ...]:
        mask = is_real.astype(np.int64)
        segments = [self._tokens.marks[index] * mask] if self._format.has_segments else []
        return self._labels[rows], self._ids(index, is_real), mask, *segments


class NextTokenLoader(TokenLoader):
    """No attention mask is needed. Padding comes last, and restarting positions keep packed samples apart."""

    def __init__(
        self, tokens: Tokens, row_samples: np.ndarray, sampler: Sampler, format: TokenFormat, multiple: int
    ) -> None:
        super().__init__(tokens, row_samples, sampler, format, multiple)
        positions = tokens.positions.astype(np.int32)
        self.is_packed = len(row_samples) < len(tokens)
        self._positions = positions
        self._targets = np.roll(np.where((tokens.marks == 1) & (positions > 0), tokens.ids, IGNORED), -1)

    def prepare(self, batch: Batch, layout: torch.memory_format) -> tuple[dict[str, Tensor], Tensor]:
        targets, *inputs = batch
        return dict(zip(("input_ids", "position_ids"), inputs, strict=False)), targets

    def _gather(self, rows: np.ndarray, index: np.ndarray, is_real: np.ndarray) -> tuple[np.ndarray, ...]:
        targets = np.where(is_real, self._targets[index], IGNORED).astype(np.int64)
        if not self.is_packed:
            return targets, self._ids(index, is_real)
        in_padding = np.arange(index.shape[1]) - self._lengths[rows, None]
        return targets, self._ids(index, is_real), np.where(is_real, self._positions[index], in_padding)
