"""Measured PyTorch training sweeps on Apple silicon, CUDA and CPU."""

from __future__ import annotations

import importlib
import os
import sys
from typing import TYPE_CHECKING

from runner.errors import RequestError
from runner.old_paths import MOVED, OldPathImporter
from runner.version import __version__

if TYPE_CHECKING:
    from runner.inference.predictor import Predictor
    from runner.records.inference import Weights
    from runner.records.result import Result

__all__ = ["RequestError", "__version__", "load", "run"]

# First in line, or a stale __pycache__ folder at an old path would be imported as an empty package.
sys.meta_path.insert(0, OldPathImporter())


def __getattr__(name: str) -> object:
    """Lets `runner.result.Result` work after a plain `import runner`."""
    if f"runner.{name}" in MOVED:
        return importlib.import_module(f"runner.{name}")
    raise AttributeError(f"module 'runner' has no attribute '{name}'")


def run(*arguments: str, quiet: bool = False) -> list[Result]:
    """Train as the command line would, and return a result per trial.

    A trial that fails is a result with its status and reason. A wrong request raises `RequestError`.
    """
    # Late: every child process imports this package.
    from runner.common.targets import IN_TRIAL

    if IN_TRIAL in os.environ:
        raise RequestError(
            "A trial imported the file that calls runner.run(), which would start the sweep again. "
            'Put the call under `if __name__ == "__main__":`, or move the _target_ to a file of its own.'
        )
    if not all(isinstance(argument, str) for argument in arguments):
        raise RequestError('Give each setting as text, as in runner.run("model=mlp", "batch=32,64").')
    from runner.cli.train import train_from_python

    return train_from_python(arguments, quiet=quiet)


def load(
    trial: str | os.PathLike[str], *settings: str, device: str = "cpu", weights: Weights | None = None
) -> Predictor:
    """The model of a trial's folder, or of a sweep's best trial, with `.predict(inputs)` and `.module`.

    `weights` is "best" or "last". The default is those by which the trial is judged.
    """
    from runner.cli.trained import for_predicting
    from runner.inference.predictor import Predictor
    from runner.inference.restoring import restore

    return Predictor(restore(for_predicting(trial, weights, settings, device)))
