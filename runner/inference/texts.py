"""The inputs of a Hugging Face text model: texts or pairs to classify, and prompts or chats to continue."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from runner.data.loaders.sampler import Sampler
from runner.data.loaders.token_loader import LabelledTextLoader
from runner.data.sources.tables.files import open_table
from runner.data.sources.tables.headings import find_columns, quoted
from runner.data.sources.tables.table import Table, as_text
from runner.data.sources.texts import formats
from runner.data.sources.texts.labelled_texts import encode
from runner.data.sources.texts.rendering import Renderer
from runner.data.sources.texts.tokens import Tokens
from runner.errors import RequestError
from runner.records.preprocessing import TokenFormat

_NEEDED = "The model was trained on it."


def read_texts(
    table: Path | Table, format: TokenFormat, sheet: str | None = None
) -> Iterator[tuple[str, ...]]:
    table = open_table(table, format.columns, sheet) if isinstance(table, Path) else table
    headings = find_columns(table.source, table.headings, format.columns, _NEEDED)
    for chunk in table.chunks(headings):
        yield from zip(*(map(as_text, column.to_pylist()) for column in chunk.columns), strict=True)


def tokenize(items: Sequence[Any], tokenizer: Any, format: TokenFormat) -> Tokens:
    """An item is a text, a pair of them, or a row with the columns that training read."""
    columns = list(zip(*(_texts_of(item, format.columns) for item in items), strict=True))
    return Tokens.of(encode(columns, tokenizer, format))


def as_batch(items: Sequence[Any], tokenizer: Any, format: TokenFormat) -> dict[str, Tensor]:
    count = len(items)
    loader = LabelledTextLoader(
        tokenize(items, tokenizer, format), np.zeros(count), Sampler(count, count, count), format, 1
    )
    return loader.prepare(next(loader.batches(0)), torch.contiguous_format)[0]


def prompt_tokens(given: Any, renderer: Renderer, format: TokenFormat) -> list[int]:
    """A model that was trained on chats gets a bare text as the user's message."""
    if isinstance(given, str) and given:
        given = (
            {"messages": [{"role": "user", "content": given}]}
            if format.layout == "chat"
            else {"prompt": given}
        )
    try:
        if isinstance(given, Mapping):
            sample = formats.recognise(given, needs_answer=False)
            if isinstance(sample, formats.Completion) and format.layout == "chat":
                return prompt_tokens(sample.prompt or sample.completion, renderer, format)
            if tokens := renderer.prompt(sample):
                return tokens
    except formats.BadSampleError as error:
        raise RequestError(f"Cannot continue {given!r:.60}: {error}.") from None
    raise RequestError(f"A language model continues a text, and got {given!r:.40}. Give it a prompt.")


def _texts_of(item: Any, columns: list[str]) -> Sequence[str]:
    if isinstance(item, Mapping):
        row = {str(key): value for key, value in item.items()}
        cells = [row[key] for key in find_columns("The table", list(row), columns, _NEEDED)]
        return ["" if pd.isna(cell) else as_text(cell) for cell in cells]
    texts = [item] if isinstance(item, str) else item
    if not (
        isinstance(texts, Sequence) and len(texts) == len(columns) and all(isinstance(t, str) for t in texts)
    ):
        what = "a text" if len(columns) == 1 else "a pair of texts"
        raise RequestError(
            f"The model takes {what}, and got {item!r:.40}. Give a table with {quoted(columns)}."
        )
    return texts
