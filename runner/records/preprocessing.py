"""preprocessing.json: all that training learned from the data besides the weights. See docs/predict.md."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator

from runner.records.files import replacing
from runner.records.result import Record
from runner.records.sample_format import SampleFormat
from runner.records.table_encoding import TableEncoding
from runner.records.targets import TargetInfo


class Decoding(Record):
    """How an image becomes pixels from 0 to 255, channels first."""

    channels: int
    # The side of the square that it is fitted to. None leaves that to the transform, which stretches it.
    side: int | None = None
    fit: str = "stretch"
    # The value of white in images of more than 8 bits.
    white: int = 65535
    dtype: str = "uint8"


class Transform(Record):
    """Resize to `resize`, keep the middle `size` pixels, and compute (pixel / white - mean) / std."""

    size: int
    resize: int | None = None
    white: int
    mean: list[float]
    std: list[float]


class Conversion(Record):
    """How the samples of a user's Dataset become tensors."""

    channels: int
    side: int | None = None


class TokenFormat(Record):
    """How text becomes the tokens of a Hugging Face model, whose tokenizer is in the trial's model/."""

    # "labelled" texts are classified. The others are continued: as they are, or as a chat's next turn.
    layout: Literal["labelled", "text", "chat"]
    context: int
    pad_id: int
    vocab_size: int
    # The headings of a labelled text, or of a pair.
    columns: list[str] = Field(default_factory=list)
    # Whether the model is told which text of a pair each token is in.
    has_segments: bool = False


class InputFormat(Record):
    """The way from an input as users have it to what the model takes. The steps are in this order."""

    # "samples" are those of a user's Dataset that only the task can read.
    kind: Literal["images", "arrays", "table", "text", "labelled_text", "samples"] = "samples"
    # For a user's Dataset: which of a sample's members are the inputs.
    samples: SampleFormat | None = None
    # The shape of one of training's inputs before these steps, with any channels first.
    given_shape: tuple[int, ...] = ()
    # The value of white in the arrays that training read as images.
    array_white: int | None = None
    # None unless the model is fed pixels.
    decoding: Decoding | None = None
    conversion: Conversion | None = None
    transform: Transform | None = None
    table: TableEncoding | None = None
    tokens: TokenFormat | None = None
    dtype: str = "float32"


class Base(Record):
    """base.json: the pretrained weights that a trial's files leave out."""

    # The commit on the Hub that they came from.
    revision: str | None
    # A few values of each, by which it is recognised.
    probes: dict[str, list[float]]


class Preprocessing(Record):
    format: Literal[1] = 1
    # The task's name and class, also where `task=auto` chose it.
    task: str
    task_target: str
    inputs: InputFormat
    # The shape of one sample as the model takes it. Empty if the samples have no one shape.
    input_shape: tuple[int, ...]
    classes: list[str] = Field(default_factory=list)
    targets: TargetInfo | None = None
    # What the factories of the model, the task and the loss were offered.
    facts: dict[str, Any]
    label_counts: list[int] | None = None
    train_shares: list[float] | None = None
    # By this the trial's own data is recognised, wherever it lies now.
    fingerprint: int

    @field_validator("facts")
    @classmethod
    def _shapes_as_tuples(cls, facts: dict[str, Any]) -> dict[str, Any]:
        return {name: tuple(value) if name.endswith("shape") else value for name, value in facts.items()}

    @property
    def has_masks(self) -> bool:
        """Whether the answers are masks. A user's own task may learn something else from them."""
        return bool(self.targets and self.targets.masks) and self.task_target.startswith("runner.")

    def write(self, path: Path) -> None:
        """Not `write_record`, which would mask a category that looks like a password."""
        with replacing(path) as scratch:
            scratch.write_text(json.dumps(self.model_dump(mode="json"), indent=2) + "\n")
