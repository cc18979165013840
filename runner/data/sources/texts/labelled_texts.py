"""Texts, or pairs of them, that each have a class or a number."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from runner.data.sources.cache import Cache
from runner.data.sources.labelled import Parts
from runner.data.sources.texts.tokens import SAMPLES_AT_ONCE, Sample, TokenCache, Tokens, choose_format
from runner.errors import RequestError, warn
from runner.records.preprocessing import TokenFormat
from runner.records.table_encoding import TableEncoding
from runner.records.targets import TargetInfo
from runner.spec.fine_tuning import HfOptions


@dataclass(frozen=True)
class LabelledTexts:
    # One column or two, by their headings.
    columns: dict[str, list[str]]
    # By part: the targets, and each sample's row in the columns.
    labels: Parts
    rows: Parts
    target_info: TargetInfo
    # How a table's targets were read.
    table_encoding: TableEncoding | None = None

    def limited(self, limit: int | None, val_limit: int | None) -> "LabelledTexts":
        labels, rows = (
            {part: each[: limit if part == "train" else val_limit] for part, each in parts.items()}
            for parts in (self.labels, self.rows)
        )
        return replace(self, labels=labels, rows=rows)


def tokenize_once(
    texts: LabelledTexts, model: HfOptions, context: int | None, cache: Cache
) -> tuple[Tokens, TokenFormat]:
    def tokenize(facts: dict[str, Any]) -> Iterator[Sample]:
        tokenizer = model.tokenizer()
        format = choose_format(context, model, tokenizer)
        format.layout, format.columns = "labelled", list(texts.columns)
        format.has_segments = "token_type_ids" in tokenizer.model_input_names
        facts["format"] = format.model_dump()
        return encode(list(texts.columns.values()), tokenizer, format)

    content = hashlib.sha256(json.dumps(texts.columns).encode()).hexdigest()
    tokens, facts = TokenCache(cache, model, (content, context), []).get(tokenize)
    return tokens, TokenFormat(**facts["format"])


def encode(columns: Sequence[Sequence[str]], tokenizer: Any, format: TokenFormat) -> Iterator[Sample]:
    """Of a pair that is too long, the longer text is cut first."""
    if format.context < tokenizer.num_special_tokens_to_add(len(columns) == 2) + len(columns):
        raise RequestError(f"dataset.context={format.context} leaves no room for any text. Raise it.")
    cut, longest, count = 0, 0, len(columns[0])
    for start in range(0, count, SAMPLES_AT_ONCE):
        block = [list(column[start : start + SAMPLES_AT_ONCE]) for column in columns]
        encoded = tokenizer(*block, return_token_type_ids=True, verbose=False)
        lengths = list(map(len, encoded["input_ids"]))
        if too_long := sum(length > format.context for length in lengths):
            cut, longest = cut + too_long, max(longest, *lengths)
            encoded = tokenizer(
                *block, return_token_type_ids=True, truncation=True, max_length=format.context
            )
        for ids, segments in zip(encoded["input_ids"], encoded["token_type_ids"], strict=True):
            # An empty text has no token at all unless the tokenizer adds some.
            yield (ids, segments) if ids else ([format.pad_id], [0])
    if cut:
        warn(
            f"{cut:,} of the {count:,} texts are cut to {format.context:,} tokens, the longest from "
            f"{longest:,}. dataset.context sets that limit, up to the model's own."
        )
