"""What `doctor` shows of MLX."""

import importlib.metadata

import mlx.core as mx

from runner.backends.mlx.device import gpu_kind
from runner.records.checkup import MlxSurvey


def survey() -> MlxSurvey:
    """It computes on the GPU if there is one, since a virtual machine's can look available and still fail."""
    version, ones = importlib.metadata.version("mlx"), mx.ones((2, 2))
    if (ones @ ones).sum().item() != 8:
        return MlxSurvey(version=version, problem="It gets a 2x2 product wrong.")
    return MlxSurvey(version=version, gpu=gpu_kind())
