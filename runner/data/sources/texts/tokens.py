"""Samples of tokens, end to end in one array, and their place in the cache."""

import importlib.metadata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from runner.common.hub import description_files
from runner.data.sources.cache import Cache
from runner.errors import RequestError, keeping_warnings
from runner.records.preprocessing import TokenFormat
from runner.spec.fine_tuning import HfOptions

# Raise this whenever the same text would be tokenised differently.
_FORMAT = 2
_BLOCK_TOKENS = 1 << 14
# A longer context needs much memory, so the user has to ask for it.
_DEFAULT_CONTEXT = 2048
SAMPLES_AT_ONCE = 1024

# One sample's ids, and a mark for each.
Sample = tuple[Sequence[int], Sequence[int]]
# Yields samples. It adds their "format" to the dict, and any other facts to cache with them.
Tokenize = Callable[[dict[str, Any]], Iterable[Sample]]


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray
    # For a language model, 1 where the token is trained on. For a pair of texts, which of the two it is in.
    marks: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, samples: Iterable[Sample]) -> "Tokens":
        arrays = [np.array(sample, np.int32) for sample in samples]
        ids, marks = np.concatenate([np.empty((2, 0), np.int32), *arrays], axis=1)
        return cls(ids, marks, np.array([array.shape[1] for array in arrays], np.int64))

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def starts(self) -> np.ndarray:
        starts: np.ndarray = self.lengths.cumsum() - self.lengths
        return starts

    @property
    def positions(self) -> np.ndarray:
        """Each token's place in its sample."""
        positions: np.ndarray = np.arange(len(self.ids)) - self.starts.repeat(self.lengths)
        return positions

    def sample(self, number: int) -> tuple[list[int], list[int]]:
        span = slice(self.starts[number], self.starts[number] + self.lengths[number])
        return self.ids[span].tolist(), self.marks[span].tolist()

    def take(self, samples: np.ndarray) -> "Tokens":
        lengths = self.lengths[samples]
        index = np.arange(lengths.sum()) + (self.starts[samples] - lengths.cumsum() + lengths).repeat(lengths)
        return Tokens(self.ids[index], self.marks[index], lengths)

    def hashes(self) -> np.ndarray:
        factors = np.random.RandomState(0).randint(2**64, size=self.lengths.max(), dtype=np.uint64)
        return np.add.reduceat((self.ids + 1).astype(np.uint64) * factors[self.positions], self.starts)


@dataclass(frozen=True)
class TokenCache:
    """The tokens that one model's tokenizer makes of some texts. `identity` says which, and how."""

    cache: Cache
    model: HfOptions
    identity: object
    files: Sequence[Path]

    @property
    def is_filled(self) -> bool:
        return self.cache.has(*self._key())

    def get(self, tokenize: Tokenize) -> tuple[Tokens, dict[str, Any]]:
        def decode(facts: dict[str, Any]) -> Iterator[np.ndarray]:
            with keeping_warnings() as warned:
                made = Tokens.of(tokenize(facts))
            if made.ids.max() >= facts["format"]["vocab_size"]:
                raise RequestError(
                    f"The tokenizer of {self.model.repo} makes the token {made.ids.max()} of the data, which "
                    "the model lacks. Save the model with its own tokenizer, or take that token's text out."
                )
            facts["warnings"] = warned
            facts["lengths"] = made.lengths.tolist()
            both = np.pad(np.stack([made.ids, made.marks], 1), ((0, -len(made.ids) % _BLOCK_TOKENS), (0, 0)))
            yield both.reshape(-1, _BLOCK_TOKENS, 2)

        blocks = self.cache.get(*self._key(), decode)
        lengths = np.array(blocks.facts["lengths"], np.int64)
        ids, marks = blocks.read(range(blocks.facts["count"])).reshape(-1, 2)[: lengths.sum()].T
        return Tokens(ids, marks, lengths), blocks.facts

    def _key(self) -> tuple[object, list[Path]]:
        version = importlib.metadata.version("transformers")
        source = (_FORMAT, self.identity, self.model.model_dump(), version)
        return source, [*self.files, *description_files(self.model.folder())]


def choose_format(asked: int | None, model: HfOptions, tokenizer: Any) -> TokenFormat:
    """That of plain text. `asked` is `dataset.context`."""
    config = model.load_config().get_text_config()
    positions = getattr(config, "max_position_embeddings", None) or tokenizer.model_max_length
    if asked and asked > positions:
        raise RequestError(f"{model.repo} takes at most {positions:,} tokens. Lower dataset.context.")
    context = asked or min(positions, tokenizer.model_max_length, _DEFAULT_CONTEXT)
    return TokenFormat(
        layout="text", context=context, pad_id=tokenizer.pad_token_id, vocab_size=config.vocab_size
    )
