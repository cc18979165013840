"""How far one layer's result may lie from the CPU's, given the same inputs.

Ten times the larger of: the precision's rounding error, and how far the CPU's own result moves when its
inputs are shaken by that much. The second covers whatever rounding decides: sums that cancel, such as the
gradient of a bias before BatchNorm.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# Of a layer, not of one operation: sums are long, and Winograd's convolution loses digits.
ROUNDING = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 4e-3}
MARGIN = 10
# Another rule for ties moves a gradient about as far as chance does, and keeps its norm.
_TIES_MARGIN, _SAME_NORM = 1.5, 0.1
# The spacing of the smallest numbers. Some GPUs flush far smaller ones than fp16's to zero.
_SMALLEST = {torch.float32: 1e-30, torch.float16: 2.0**-24, torch.bfloat16: 1e-30}


@dataclass
class Gap:
    """`error` and `tolerance` are shares of `scale`: the CPU's norm, unless that is next to nothing."""

    error: float
    tolerance: float
    scale: float
    rests_on_ties: bool = False

    @property
    def is_excessive(self) -> bool:
        return not self.error <= self.tolerance

    def allow_for(self, shaken: Tensor, unshaken: Tensor) -> None:
        moved = _distance(shaken, unshaken)
        if math.isfinite(moved):
            self.tolerance = max(self.tolerance, MARGIN * moved / self.scale)

    def allow_for_ties(self, untied: Tensor, expected: Tensor, found: Tensor) -> None:
        allowed = _TIES_MARGIN * _distance(untied, expected) / self.scale
        if self.error <= allowed < math.inf and abs(_size(found) / self.scale - 1) <= _SAME_NORM:
            self.tolerance, self.rests_on_ties = allowed, True


class Rounding:
    def __init__(self, dtype: torch.dtype, tf32: bool) -> None:
        # TF32 has the digits of fp16.
        self._share = max(ROUNDING[dtype], ROUNDING[torch.float16] if tf32 else 0)
        self._smallest = _SMALLEST[dtype]
        self._generator = torch.Generator().manual_seed(0)

    def gap(self, found: Tensor, expected: Tensor, changed: Tensor | None = None) -> Gap:
        """For the change of a weight, `changed` is that weight: smaller changes than it can hold are lost."""
        if changed is None:
            resolution = self._smallest * math.sqrt(expected.numel())
        else:
            resolution = torch.finfo(torch.float32).eps * _size(changed)
        scale = max(_size(expected), resolution / self._share, _SMALLEST[torch.float32])
        return Gap(_distance(found, expected) / scale, MARGIN * self._share, scale)

    def shake(self, tensor: Tensor) -> Tensor:
        """Like rounding, it keeps ties and order. A maximum that moved would excuse any gradient."""
        values = tensor.double()
        phase = 2 * math.pi * torch.rand((), generator=self._generator)
        wave = values.abs().log_().div_(2 * self._share).add_(values.sign()).add_(phase).sin_().nan_to_num_(0)
        return wave.mul_(self._share).add_(1).mul_(values).float()

    def untie(self, tensor: Tensor) -> Tensor:
        """Downwards, so that what a ReLU cut off stays cut off."""
        steps = tensor.float().abs().nan_to_num_(0, 0).mul_(self._share).add_(_SMALLEST[torch.float32])
        return tensor - steps.mul_(torch.rand(tensor.shape, generator=self._generator))


def _size(tensor: Tensor) -> float:
    return _norm(tensor.nan_to_num(0, 0, 0))


def _distance(left: Tensor, right: Tensor) -> float:
    """Infinities and NaNs count unless both sides have them."""
    if left.shape != right.shape:
        return math.inf
    distance = _norm(left.float() - right)
    if math.isfinite(distance):
        return distance
    same = (left == right) | (left.isnan() & right.isnan())
    return _norm(torch.where(same, 0, left.float() - right))


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor, dtype=torch.float64))
