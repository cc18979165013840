"""Failures that are explained in a sentence rather than a traceback."""

import warnings


class RequestError(Exception):
    """The request is wrong. The message names the cause and the fix."""


class UnsupportedError(Exception):
    """The request is sound, but this machine or device cannot do it."""


class DivergedError(Exception):
    """The loss ran away."""


class TrialWarning(UserWarning):
    """A sentence for the `warnings` of the trial's result."""


def warn(sentence: str) -> None:
    warnings.warn(sentence, TrialWarning, stacklevel=2)
