"""Checking that a model returns what its task can use."""

from torch import Tensor

from runner.errors import RequestError


def as_rows(outputs: object, width: int, meaning: str) -> Tensor:
    """The outputs in float32, as one row of `width` values for each sample."""
    if not isinstance(outputs, Tensor):
        raise RequestError(
            f"The model returned {type(outputs).__name__}, not one tensor. "
            "Have forward() return its predictions alone, or wrap the model in one that does."
        )
    if outputs.shape[1:] != (width,) and (outputs.ndim, width) != (1, 1):
        raise RequestError(
            f"The model returned shape {tuple(outputs.shape)}, but a value for each of {width} {meaning} "
            f"needs (batch, {width}). Size its last layer by num_classes."
        )
    return outputs.float().view(-1, 1) if outputs.ndim == 1 else outputs.float()
