"""The settings of a Hugging Face model, of an adapter, and of the text that a language model is tuned on."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_serializer, model_validator

from runner.common import hub
from runner.spec.values import BelowOne, Count, Positive, Settings, Whole, absolute

# Accepts `q_proj` for `[q_proj]`.
_Names = Annotated[
    tuple[str, ...],
    Field(min_length=1),
    BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given]),
]


class HfOptions(Settings):
    """The keys of `model=hf`."""

    # A folder's absolute path, or a name on the Hub.
    repo: str = Field(min_length=1)
    revision: str | None = None
    trust_remote_code: bool = False
    config: dict[str, Any] = Field(default_factory=dict)

    @field_validator("repo")
    @classmethod
    def _absolute_folder(cls, repo: str) -> str:
        is_path = repo.startswith((".", "/", "~")) or repo.count("/") > 1 or os.path.exists(repo)  # noqa: PTH110
        return str(absolute(repo)) if is_path else repo

    def folder(self, weights: bool = False, refresh: bool = False) -> Path:
        return hub.model_folder(
            self.repo, self.revision, weights=weights, code=self.trust_remote_code, refresh=refresh
        )

    def commit(self) -> str | None:
        """The Hub's cache names each folder after its commit. None for a folder of the user's."""
        return None if Path(self.repo).is_absolute() else self.folder().name

    def tokenizer(self) -> Any:
        return hub.load_tokenizer(self.folder(), self.repo, self.trust_remote_code)

    def load_config(self) -> Any:
        return hub.load_config(self.folder(), self.repo, self.trust_remote_code, self.config)


class JsonlOptions(Settings):
    """The keys of `dataset=jsonl` that are its own."""

    train_on: Literal["answers", "last_answer", "all"] = "answers"
    pack: bool = True
    generations: Annotated[Whole, Field(le=32)] = 3


class AdapterSpec(Settings):
    """Without a rank, there is no adapter."""

    name: str = "none"
    rank: Annotated[Count, Field(le=65536)] | None = None
    alpha: Positive = 16
    dropout: BelowOne = 0
    init_range: Positive | None = None
    # Layers, by the end of their name or by a pattern. None takes every linear layer but the heads.
    targets: _Names | None = None

    @property
    def is_lora(self) -> bool:
        return self.rank is not None

    @model_validator(mode="after")
    def _check_rank(self) -> Self:
        if not self.is_lora and self.model_fields_set - {"name"}:
            raise ValueError("An adapter needs a rank. Use adapter=lora, with adapter.rank=8 for example.")
        return self

    @model_serializer(mode="wrap")
    def _only_its_keys(self, serialize: Any) -> Any:
        return serialize(self) if self.is_lora else {"name": self.name}
