"""Measured PyTorch training sweeps on Apple silicon, CUDA and CPU."""

from __future__ import annotations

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
    from runner.cli.train import train_from_python  # Late: every child process imports this package.

    return train_from_python(arguments, quiet=quiet)
