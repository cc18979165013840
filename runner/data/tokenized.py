"""The data of a Hugging Face text model: its tokens in loaders."""

from dataclasses import dataclass

import numpy as np
import torch

from runner.data import fingerprint
from runner.data.building import DataBuilder, shares_of
from runner.data.loaded import Data, Examples
from runner.data.loaders.choices import balancing_chances
from runner.data.loaders.token_loader import LabelledTextLoader, NextTokenLoader, pack
from runner.data.sources.cache import Cache
from runner.data.sources.overlap import warn_of_overlap
from runner.data.sources.texts.jsonl import read_jsonl
from runner.data.sources.texts.labelled_texts import LabelledTexts, tokenize_once
from runner.data.sources.texts.tokens import Tokens
from runner.records.preprocessing import InputFormat, TokenFormat
from runner.records.targets import TargetInfo
from runner.spec.fine_tuning import HfOptions, JsonlOptions

# A batch's width is a multiple of this. A GPU records a graph for each shape, and a CPU pays for each token.
_CPU_MULTIPLE, _GPU_MULTIPLE = 4, 128
_PACKED_MULTIPLE = 64
_SHOWN_CHARACTERS = 200


@dataclass(frozen=True)
class TokenDataBuilder(DataBuilder):
    def __post_init__(self) -> None:
        self.flags.leave_out("resident_data", "a batch of tokens is too small to gain from it")

    def from_labelled_texts(self, texts: LabelledTexts) -> Data:
        spec, info = self.spec, texts.target_info
        tokens, format = tokenize_once(texts, self._model, spec.dataset.context, Cache(spec.data_dir))
        parts = {part: tokens.take(rows) for part, rows in texts.rows.items()}
        warn_of_overlap({part: each.hashes() for part, each in parts.items()})
        loaders = {
            part: self.labelled_loader(part, each, texts.labels[part], format) for part, each in parts.items()
        }
        labels = {part: torch.from_numpy(each) for part, each in texts.labels.items()}
        if spec.balance == "sampling" and info.kind != "numbers":
            loaders["train"].sampler.chances = balancing_chances(labels["train"])
        rows = texts.rows["val"]

        def name(sample: int) -> str:
            return " | ".join(column[rows[sample]][:_SHOWN_CHARACTERS] for column in texts.columns.values())

        return Data(
            train=loaders["train"],
            val=loaders["val"],
            test=loaders.get("test"),
            classes=info.classes,
            input_shape=(),
            facts={"num_classes": len(info.names), "texts": len(texts.columns), "context": format.context},
            workers=0,
            label_counts=labels["val"].bincount() if info.classes else None,
            fingerprint=fingerprint.of_tensors([*labels.values(), *map(_ids, parts.values())], info.names),
            target_info=info,
            train_shares=shares_of(labels["train"], info),
            examples=Examples(name),
            input_format=InputFormat(kind="labelled_text", tokens=format, table=texts.table_encoding),
        )

    def from_jsonl(self) -> Data:
        dataset = self.spec.dataset
        corpus = read_jsonl(dataset, self._model, Cache(self.spec.data_dir))
        parts, format = corpus.split(dataset), corpus.format
        longest = int(corpus.tokens.lengths.max())
        width = dataset.context or min(longest + -longest % _PACKED_MULTIPLE, format.context)
        loaders = {part: self.next_token_loader(part, each, format, width) for part, each in parts.items()}
        shown = min(JsonlOptions(**dataset.arguments).generations, len(parts["val"]))
        marks = (torch.from_numpy(each.marks) for each in parts.values())
        return Data(
            train=loaders["train"],
            val=loaders["val"],
            test=loaders.get("test"),
            classes=[],
            input_shape=(),
            facts={"vocab_size": format.vocab_size, "is_packed": self._packs},
            workers=0,
            label_counts=None,
            fingerprint=fingerprint.of_tensors([*map(_ids, parts.values()), *marks], []),
            target_info=TargetInfo(kind="tokens", names=[], reason=f"{dataset.name} is text"),
            examples=Examples(sample=corpus.shown, prompts=list(map(parts["val"].sample, range(shown)))),
            input_format=InputFormat(kind="text", dtype="int64", tokens=format),
        )

    def labelled_loader(
        self, part: str, tokens: Tokens, labels: np.ndarray, format: TokenFormat
    ) -> LabelledTextLoader:
        return LabelledTextLoader(tokens, labels, self._sampler(part, len(tokens)), format, self._multiple())

    def next_token_loader(
        self, part: str, tokens: Tokens, format: TokenFormat, width: int
    ) -> NextTokenLoader:
        if not self._packs:
            ones = np.ones(len(tokens), np.int64)
            return NextTokenLoader(tokens, ones, self._sampler(part, len(tokens)), format, self._multiple())
        rows = pack(tokens.lengths, width)
        in_order, sizes = tokens.take(np.concatenate(rows)), np.array(list(map(len, rows)))
        return NextTokenLoader(
            in_order, sizes, self._sampler(part, len(rows), "rows of packed samples"), format, width
        )

    def _multiple(self) -> int:
        return _CPU_MULTIPLE if self.device.kind == "cpu" and not self.flags["compile"] else _GPU_MULTIPLE

    @property
    def _packs(self) -> bool:
        """A request for inference is one sample."""
        return JsonlOptions(**self.spec.dataset.arguments).pack and self.device.spec.mode == "train"

    @property
    def _model(self) -> HfOptions:
        assert self.spec.model.hf
        return self.spec.model.hf


def _ids(tokens: Tokens) -> torch.Tensor:
    return torch.from_numpy(tokens.ids)
