"""What `predict`, `evaluate` and `export` ask of a child process, and what it answers."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from runner.records.outputs import TrialFolder
from runner.records.result import Record
from runner.spec import Spec
from runner.spec.components import ModelSpec

Weights = Literal["best", "last"]


class ChosenTrial(Record):
    """A stored trial, with its settings as they apply here and now."""

    path: Path
    spec: Spec
    weights: Weights
    # Otherwise the user's modules are today's files.
    uses_stored_code: bool = False
    # Keys of `dataset` that say how to read new inputs, such as `sheet`.
    reading: dict[str, Any] = Field(default_factory=dict)

    @property
    def folder(self) -> TrialFolder:
        return TrialFolder(self.path)

    @property
    def weights_file(self) -> Path:
        file = self.folder.best_file if self.weights == "best" else self.folder.checkpoint_file
        return file.with_suffix(".weights.h5") if self.spec.framework == "keras" else file

    @property
    def stored_model(self) -> ModelSpec:
        """A Hugging Face model's config and tokenizer are read from the trial's own copy."""
        own = {"repo": str(self.folder.model_dir.absolute()), "revision": None}
        return self.spec.model.model_copy(update=own) if self.spec.model.hf else self.spec.model

    @property
    def task_file(self) -> Path:
        return self.folder.best_task_file if self.weights == "best" else self.folder.task_file


class Sampling(Record):
    """How a language model continues a prompt."""

    length: int = 200
    temperature: float = 1.0
    seed: int = 0


class Answer(Record):
    # Why it failed, if it did.
    reason: str | None = None
    is_wrong_request: bool = False
    warnings: list[str] = Field(default_factory=list)
    content: dict[str, Any] = Field(default_factory=dict)


def progress_file(answer_file: Path) -> Path:
    """It holds how many inputs are done, and how many there are if that is known."""
    return answer_file.with_name("progress.json")
