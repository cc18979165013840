"""How far one layer's result may lie from the CPU's, given the same inputs.

Ten times the larger of: the precision's rounding error, and how far the CPU's own result moves when its
inputs are shaken by that much. The second covers whatever rounding decides: sums that cancel, such as the
gradient of a bias before BatchNorm, and ties in a maximum.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# Of a layer, not of one operation: sums are long, and Winograd's convolution loses digits.
ROUNDING = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 4e-3}
MARGIN = 10
# The spacing of the smallest numbers. Some GPUs flush far smaller ones than fp16's to zero.
_SMALLEST = {torch.float32: 1e-30, torch.float16: 2.0**-24, torch.bfloat16: 1e-30}


@dataclass
class Gap:
    """`error` and `tolerance` are shares of `scale`: the CPU's norm, unless that is next to nothing."""

    error: float
    tolerance: float
    scale: float

    def allow_for(self, shaken: Tensor, unshaken: Tensor) -> None:
        moved = _distance(shaken, unshaken)
        if math.isfinite(moved):
            self.tolerance = max(self.tolerance, MARGIN * moved / self.scale)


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
        factors = torch.empty(tensor.shape).uniform_(
            1 - self._share, 1 + self._share, generator=self._generator
        )
        return tensor * factors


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
