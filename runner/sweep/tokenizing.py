"""Tokenising a language model's data before the first trial, so that a bad line stops the sweep at once."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from runner.errors import RequestError, keeping_warnings
from runner.records.diagnostics import Piece
from runner.spec import Spec
from runner.spec.dataset_traits import JSONL
from runner.sweep.children import Children, NoAnswerError


@dataclass(frozen=True)
class Preview:
    sample: list[Piece]
    summary: str
    warnings: list[str]


def tokenize(specs: Sequence[Spec], children: Children) -> list[Preview]:
    """transformers imports torch, so a child fills the cache. This process only reads it."""
    distinct = {repr((s.dataset, s.model.hf, s.data_dir)): s for s in specs if s.dataset.target == JSONL}
    previews: list[Preview] = []
    for spec in distinct.values():
        with suppress(NoAnswerError):  # Each trial will say what is wrong.
            preview = _preview(spec, children)
            previews += [preview] * (preview not in previews)
    return previews


def _preview(spec: Spec, children: Children) -> Preview:
    # These load NumPy, which other datasets do not need in this process.
    from runner.data.sources.cache import Cache
    from runner.data.sources.texts.jsonl import read_jsonl, token_cache

    assert spec.model.hf
    source = spec.dataset, spec.model.hf, Cache(spec.data_dir)
    if not token_cache(*source).is_filled and (
        mistake := children.ask("tokenize", [spec.as_config()], {}, None)
    ):
        raise RequestError(mistake)
    with keeping_warnings() as warned:
        corpus = read_jsonl(*source)
        corpus.split(spec.dataset)
    tokens = corpus.tokens
    trained = (tokens.marks.sum() - tokens.marks[tokens.starts].sum()) / len(tokens.ids)
    summary = f"{len(tokens):,} samples of {len(tokens.ids):,} tokens, {trained:.0%} of them trained on."
    if corpus.has_plain_template:
        summary += " The model has no chat template, so it learns a plain one."
    return Preview(corpus.shown, summary, warned)
