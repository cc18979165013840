"""Measured PyTorch training sweeps on Apple silicon, CUDA and CPU."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from runner.errors import RequestError
from runner.version import __version__

if TYPE_CHECKING:
    from runner.result import Result

__all__ = ["RequestError", "__version__", "run"]


def run(*arguments: str, quiet: bool = False) -> list[Result]:
    """Train as the command line would, and return a result per trial.

    A trial that fails is a result with its status and reason. A wrong request raises `RequestError`.
    """
    # Late: every child process imports this package.
    from runner.targets import IN_TRIAL

    if IN_TRIAL in os.environ:
        raise RequestError(
            "A trial imported the file that calls runner.run(), which would start the sweep again. "
            'Put the call under `if __name__ == "__main__":`, or move the _target_ to a file of its own.'
        )
    if not all(isinstance(argument, str) for argument in arguments):
        raise RequestError('Give each setting as text, as in runner.run("model=mlp", "batch=32,64").')
    from runner.cli.train import train_from_python

    return train_from_python(arguments, quiet=quiet)
