"""Where the inputs and the target are in the samples, and the batches, of a user's Dataset."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from runner.errors import RequestError
from runner.records.result import Record

# A member's name in a dict, or its position in a tuple.
Key = str | int
LENGTHS = "lengths"
TARGET_NAMES = ("label", "labels", "target", "targets", "y", "class")


class Padded(NamedTuple):
    """Inputs that were padded, and each sample's length before that."""

    inputs: Any
    lengths: Any


class SampleFormat(Record):
    # Empty if the sample as a whole is the input.
    inputs: list[Key]
    # None if there is none, or if it is not known which member it is.
    target: Key | None
    # With "own", the user's function makes the batches, and the keys are those of its batches.
    collate: Literal["stack", "pad", "list", "own"] = "stack"
    # The member whose lengths `pad` adds to the batch.
    sequence: Key | None = None
    # The members for which the user's function gives a tuple of the samples' values.
    per_sample: list[Key] = []  # noqa: RUF012 (pydantic copies it)
    # The members that hold fractions, where JSON may have whole numbers. None stands for the whole sample.
    floats: list[Key | None] = []  # noqa: RUF012
    # One sample's target as the Dataset gives it. These are set if the loader converts it for a task.
    target_shape: tuple[int, ...] | None = None
    target_dtype: str | None = None

    @property
    def is_split(self) -> bool:
        """Whether the loader's batches are pairs of inputs and targets already."""
        return self.target_dtype is not None

    @property
    def only_key(self) -> str | None:
        """The name of the one input, which `split` takes out of its dict."""
        return self.inputs[0] if len(self.inputs) == 1 and isinstance(self.inputs[0], str) else None

    def split(self, batch: Any) -> tuple[Any, Any]:
        """The inputs and the target, of a batch or of a sample."""
        return self.inputs_of(batch), None if self.target is None else self.member(batch, self.target)

    def inputs_of(self, batch: Any) -> Any:
        """One input stands alone. Several are a dict or a tuple, as they came."""
        if not self.inputs:
            return batch
        members = {key: self.member(batch, key) for key in self.inputs}
        if len(members) == 1:
            return members[self.inputs[0]]
        return members if isinstance(batch, Mapping) else tuple(members.values())

    def split_batch(self, batch: Any) -> tuple[Any, Any]:
        """As `split`, but padded inputs keep their lengths."""
        if self.sequence is None:
            return self.split(batch)
        inputs, targets = self.split(batch) if self.inputs else (batch[0], None)
        return Padded(inputs, batch[LENGTHS] if isinstance(batch, Mapping) else batch[-1]), targets

    def member(self, batch: Any, key: Key) -> Any:
        try:
            value = batch[key]
        except (LookupError, TypeError):
            raise RequestError(
                f"One of the dataset's samples lacks the member {key!r}, which others have. Make them alike."
            ) from None
        # From here on, a tuple means several inputs, and a list means a value for each sample.
        if self.collate == "own" and type(value) in (tuple, list):
            return list(value) if key in self.per_sample else tuple(value)
        return value
