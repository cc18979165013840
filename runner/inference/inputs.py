"""Reading the inputs of `predict` a chunk at a time, from files or from Python's objects."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from runner.common.text import some_of
from runner.data.sources.arrays import find_keys
from runner.data.sources.folder import files_under
from runner.data.sources.npz_file import StoredArray, opened_npz
from runner.data.sources.tables.encoding import encode, read_rows
from runner.data.sources.texts import formats
from runner.errors import RequestError
from runner.inference import frames, texts
from runner.records.preprocessing import InputFormat

# Whether an array is one input, and not several.
IsSingle = Callable[[Any], bool]


class Chunk(NamedTuple):
    # A path, or a row's number from 0.
    names: Sequence[str | int]
    # One item for each name. A table's rows are encoded already.
    values: Any


@dataclass(frozen=True)
class Inputs:
    chunks: Iterator[Chunk]
    # None if it shows only at the end.
    count: int | None = None
    # A folder may hold other files beside its images.
    is_folder: bool = False


@dataclass(frozen=True)
class InputReader:
    format: InputFormat
    # Keys of `dataset`, such as `inputs_key`.
    options: Mapping[str, Any]
    batch: int
    is_single: IsSingle

    def __call__(self, given: Any) -> Inputs:
        if isinstance(given, os.PathLike) or (isinstance(given, str) and not self._is_prompt(given)):
            return self._from_path(Path(given).expanduser())
        if self.format.tokens and isinstance(given, pd.DataFrame) and self._takes_rows(given.columns):
            given = given.to_dict("records")
        if self.format.kind == "table":
            assert self.format.table
            encoded = encode(given, self.format.table)
            return Inputs(iter([Chunk(range(len(encoded)), encoded)]), len(encoded))
        if isinstance(given, pd.DataFrame):
            return Inputs(self._from_items(frames.as_items(given, self.format, self.options)), len(given))
        if self._is_one(given):
            given = [given]
        count = len(given) if isinstance(given, Sized) else None
        if isinstance(given, Dataset) and not isinstance(given, IterableDataset):
            given = map(given.__getitem__, range(count or 0))
        return Inputs(self._from_items(given), count)

    def _is_prompt(self, text: str) -> bool:
        return self.format.kind in ("text", "labelled_text") and not names_a_file(text)

    def _takes_rows(self, headings: Iterable[object]) -> bool:
        return self.format.kind == "labelled_text" or any(
            str(each).lower() in formats.KEYS for each in headings
        )

    @property
    def _takes_pairs(self) -> bool:
        return self.format.tokens is not None and len(self.format.tokens.columns) == 2

    def _is_one(self, given: Any) -> bool:
        if isinstance(given, np.ndarray | Tensor):
            return given.dtype != object and self.is_single(given)
        if (
            isinstance(given, list)
            and given
            and isinstance(given[0], int | float | list)
            and not self.format.tokens
        ):
            return self.format.kind != "samples" and _is_regular(given) and self.is_single(np.array(given))
        is_sample = isinstance(given, tuple) and (self.format.kind == "samples" or self._takes_pairs)
        has_items = isinstance(given, Iterable | Dataset) and not isinstance(
            given, str | Mapping | Image.Image
        )
        return is_sample or not has_items

    def _from_path(self, path: Path) -> Inputs:
        suffix = path.suffix.lower()
        if not os.access(path, os.R_OK):
            raise RequestError(f"Cannot read {path}. Check that it is there, and readable.")
        if (tokens := self.format.tokens) and tokens.layout == "labelled" and suffix != ".txt":
            return Inputs(self._from_items(texts.read_texts(path, tokens, self.options.get("sheet"))))
        if tokens and suffix in (".jsonl", ".ndjson", ".json"):
            return Inputs(self._from_items(row for _, row in formats.read_rows(path)))
        if self.format.table and not tokens:
            rows = read_rows(path, self.format.table, sheet=self.options.get("sheet"))
            return Inputs(
                Chunk(range(each.start, each.start + len(each.inputs)), each.inputs) for each in rows
            )
        if suffix in frames.ENDINGS and path.is_file():
            return Inputs(self._from_items(frames.read(path, self.format, self.options)))
        if self.format.kind in ("text", "labelled_text"):
            return Inputs(iter([Chunk([str(path)], [frames.read_prompt(path)])]), 1)
        if path.is_dir():
            with explaining_folder():
                count = sum(1 for _ in files_under(path))
            return Inputs(self._from_items(files_under(path)), count, is_folder=True)
        if suffix != ".npz":
            return Inputs(self._from_items([path]), 1)
        with opened_npz(path) as (archive, keys):
            key = self._inputs_key(path, keys)
            count = StoredArray.open(archive, key).shape[0]
        return Inputs(self._from_items(array_rows(path, key)), count)

    def _inputs_key(self, path: Path, keys: list[str]) -> str:
        named = self.options.get("inputs_key")
        if named in keys or len(keys) == 1:
            return named if named in keys else keys[0]
        found = list(find_keys(path, keys, "inputs", named).values())
        if len(found) > 1:
            raise RequestError(
                f"{path} has the inputs {some_of(found)}. Choose with dataset.inputs_key=NAME."
            )
        return found[0]

    def _from_items(self, items: Iterable[Any]) -> Iterator[Chunk]:
        numbered, are_paths = enumerate(items), self.format.kind in ("images", "arrays")
        while part := list(islice(numbered, self.batch)):
            names = [str(x) if are_paths and isinstance(x, str | os.PathLike) else n for n, x in part]
            yield Chunk(names, [item for _, item in part])


def names_a_file(text: str) -> bool:
    """A prompt may happen to be the name of a folder, or of some other file."""
    return Path(text).suffix.lower() in (".txt", ".json", *frames.ENDINGS) and os.path.isfile(text)  # noqa: PTH113


@contextmanager
def explaining_folder() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RequestError(f"Cannot read {error.filename}: {error.strerror}. Make it readable.") from None


def array_rows(path: Path, key: str) -> Iterator[np.ndarray]:
    with opened_npz(path) as (archive, _):
        for chunk in StoredArray.open(archive, key).chunks():
            yield from chunk


def _is_regular(nested: list[Any]) -> bool:
    try:
        np.array(nested)
    except ValueError:
        return False
    return True
