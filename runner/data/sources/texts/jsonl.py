"""dataset=jsonl: texts, prompts or chats for a language model, tokenised once for all trials."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from runner.data.sources.cache import Cache
from runner.data.sources.labelled import PARTS, Parts, split_rows
from runner.data.sources.overlap import warn_of_overlap
from runner.data.sources.texts.formats import BadSampleError, Chat, read_rows, recognise, unused_keys
from runner.data.sources.texts.rendering import Rendered, Renderer
from runner.data.sources.texts.tokens import SAMPLES_AT_ONCE, Sample, TokenCache, Tokens, choose_format
from runner.errors import RequestError, warn
from runner.records.diagnostics import Piece
from runner.records.preprocessing import TokenFormat
from runner.spec.components import DatasetSpec
from runner.spec.fine_tuning import HfOptions, JsonlOptions

_ENDINGS = (".jsonl", ".json", ".ndjson")
_SHOWN_PIECES, _SHOWN_CHARACTERS = 6, 400
_MAX_WARNINGS = 8


@dataclass(frozen=True)
class Corpus:
    tokens: Tokens
    # The samples of each file.
    parts: Parts
    format: TokenFormat
    # The first sample, as the model sees it.
    shown: list[Piece]
    has_plain_template: bool

    def split(self, dataset: DatasetSpec) -> dict[str, Tokens]:
        if len(self.tokens) < 2:
            raise RequestError(f"{dataset.path} has one sample, too few to train and validate. Add more.")
        rows = split_rows(self.parts, np.zeros(len(self.tokens), np.int64), [], dataset)
        parts = {part: self.tokens.take(each) for part, each in rows.items()}
        warn_of_overlap({part: tokens.hashes() for part, tokens in parts.items()})
        return parts


def token_cache(dataset: DatasetSpec, model: HfOptions, cache: Cache) -> TokenCache:
    files = _find_files(dataset.path)
    identity = (str(dataset.path), list(files), dataset.context, JsonlOptions(**dataset.arguments).train_on)
    return TokenCache(cache, model, identity, list(files.values()))


def read_jsonl(dataset: DatasetSpec, model: HfOptions, cache: Cache) -> Corpus:
    def tokenize(facts: dict[str, Any]) -> Iterator[Sample]:
        tokenizer = model.tokenizer()
        renderer = Renderer(tokenizer, JsonlOptions(**dataset.arguments).train_on)
        format = choose_format(dataset.context, model, tokenizer)
        reader, facts["counts"] = _Reader(renderer, format.context), {}
        for part, file in _find_files(dataset.path).items():
            for sample in reader.read(file):
                facts["counts"][part] = facts["counts"].get(part, 0) + 1
                if "shown" not in facts:
                    facts["shown"] = _pieces(sample, tokenizer)
                yield sample
        reader.warn_of_losses()
        format.layout = "chat" if reader.has_chats else "text"
        facts["format"] = format.model_dump()
        facts["has_plain_template"] = reader.has_chats and renderer.has_plain_template

    tokens, facts = token_cache(dataset, model, cache).get(tokenize)
    rows = np.split(np.arange(len(tokens)), np.cumsum(list(facts["counts"].values()))[:-1])
    return Corpus(
        tokens,
        dict(zip(facts["counts"], rows, strict=True)),
        TokenFormat(**facts["format"]),
        [Piece(**piece) for piece in facts["shown"]],
        facts["has_plain_template"],
    )


@dataclass
class _Reader:
    renderer: Renderer
    context: int
    has_chats: bool = False
    samples: int = 0
    longest: int = 0
    # The places of the samples that are cut, that have nothing to train on, and whose answer is cut off.
    cut: list[str] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)
    cut_off: list[str] = field(default_factory=list)
    # The places of those that lose something else, by what that is.
    losses: dict[str, list[str]] = field(default_factory=dict)

    def read(self, file: Path) -> Iterator[Sample]:
        rendered, kept = self._render(file), 0
        while block := list(islice(rendered, SAMPLES_AT_ONCE)):
            places, texts = zip(*block, strict=True)
            for place, (ids, marks) in zip(places, self.renderer.tokenize(texts), strict=True):
                self.samples, self.longest = self.samples + 1, max(self.longest, len(ids))
                if not any(marks[1 : self.context]):  # Nothing comes before the first token to predict it.
                    (self.cut_off if any(marks[1:]) else self.empty).append(place)
                    continue
                if len(ids) > self.context:
                    self.cut.append(place)
                kept += 1
                yield ids[: self.context], marks[: self.context]
        if not kept and self.cut_off:
            raise RequestError(
                f"No answer in {file} begins within {self.context:,} tokens. Raise dataset.context."
            )
        if not kept:
            raise RequestError(f"{file} has no sample with a text or an answer to train on. Check the file.")

    def warn_of_losses(self) -> None:
        limit = f"dataset.context={self.context}"
        for places, fate in (
            (self.cut, f"are cut to {limit} tokens (the longest has {self.longest:,})"),
            (self.cut_off, f"are left out, as their answer begins beyond {limit} tokens"),
            (self.empty, "are left out, as they have no text or answer to train on"),
            *((places, fate) for fate, places in islice(self.losses.items(), _MAX_WARNINGS)),
        ):
            if places:
                warn(f"{len(places):,} of the {self.samples:,} samples {fate}. The first is {places[0]}.")

    def _render(self, file: Path) -> Iterator[tuple[str, Rendered]]:
        for place, row in read_rows(file):
            try:
                sample = recognise(row)
                self.has_chats |= isinstance(sample, Chat)
                rendered = self.renderer.render(sample)
            except BadSampleError as error:
                raise RequestError(f"{place}: {error}.") from None
            unused = [f"have a key '{key}', which is not used" for key in unused_keys(row)]
            for fate in (*rendered.losses, *unused):
                self.losses.setdefault(fate, []).append(place)
            yield place, rendered


def _find_files(path: Path | None) -> dict[str, Path]:
    if path is None:
        raise RequestError("dataset=jsonl needs your data. Add dataset.path=...")
    if not path.is_dir():
        return {"train": path}
    found: dict[str, Path] = {}
    for file in sorted(path.glob("*")):
        if file.suffix.lower() in _ENDINGS and (part := PARTS.get(file.stem.lower())):
            if part in found:
                raise RequestError(f"{path} has both {found[part].name} and {file.name}. Keep one.")
            found[part] = file
    if "train" not in found:
        raise RequestError(f"{path} has no train.jsonl. Add it, or give dataset.path one file.")
    return {part: found[part] for part in ("train", "val", "test") if part in found}


def _pieces(sample: Sample, tokenizer: Any) -> list[dict[str, Any]]:
    ids, marks = sample
    runs = groupby(zip(ids, [0, *marks[1:]], strict=True), key=lambda token: bool(token[1]))
    pieces = [(tokenizer.decode([n for n, _ in run]), mark) for mark, run in runs][:_SHOWN_PIECES]
    return [{"text": _shortened(text), "is_trained": mark} for text, mark in pieces]


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} … {text[-half:]}"
