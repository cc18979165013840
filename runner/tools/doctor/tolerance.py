"""How far one layer's result may lie from the CPU's, given the same inputs.

The tolerance is ten times the larger of two figures: the precision's rounding error, and how far the CPU's
own result moves when its inputs are perturbed by that much. The second covers sums that cancel, such as the
gradient of a bias before BatchNorm, whose value is mostly rounding.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

# A whole layer's relative error. It exceeds one operation's: sums are long, and Winograd's convolution
# loses digits.
ROUNDING = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 4e-3}
MARGIN = 10
# A device that breaks ties differently moves a gradient about as far as random ties do, and keeps its norm.
_TIES_MARGIN, _SAME_NORM = 1.5, 0.1
# Differences below these are lost: fp16 has no finer step, and some GPUs flush denormal numbers to zero.
_SMALLEST = {torch.float32: 1e-30, torch.float16: 2.0**-24, torch.bfloat16: 1e-30}


@dataclass
class Gap:
    """`error` and `tolerance` are relative to `scale`: the norm of the CPU's tensor, unless that is tiny."""

    error: float
    tolerance: float
    scale: float
    rests_on_ties: bool = False

    @property
    def is_excessive(self) -> bool:
        return not self.error <= self.tolerance

    def allow_for_rounding(self, perturbed: Tensor, original: Tensor) -> None:
        moved = _distance(perturbed, original)
        if math.isfinite(moved):
            self.tolerance = max(self.tolerance, MARGIN * moved / self.scale)

    def allow_for_ties(self, untied: Tensor, expected: Tensor, found: Tensor) -> None:
        allowed = _TIES_MARGIN * _distance(untied, expected) / self.scale
        if self.error <= allowed < math.inf and abs(_finite_norm(found) / self.scale - 1) <= _SAME_NORM:
            self.tolerance, self.rests_on_ties = allowed, True


class Rounding:
    def __init__(self, dtype: torch.dtype, tf32: bool) -> None:
        # TF32 has as many significant digits as fp16.
        self._epsilon = max(ROUNDING[dtype], ROUNDING[torch.float16] if tf32 else 0)
        self._smallest = _SMALLEST[dtype]
        self._generator = torch.Generator().manual_seed(0)

    def gap(self, found: Tensor, expected: Tensor, weight: Tensor | None = None) -> Gap:
        """When comparing updates, pass the updated `weight`: steps below its resolution are lost."""
        if weight is None:
            resolution = self._smallest * math.sqrt(expected.numel())
        else:
            resolution = torch.finfo(torch.float32).eps * _finite_norm(weight)
        scale = max(_finite_norm(expected), resolution / self._epsilon, _SMALLEST[torch.float32])
        return Gap(_distance(found, expected) / scale, MARGIN * self._epsilon, scale)

    def perturb(self, tensor: Tensor) -> Tensor:
        """Move each value by up to one rounding error.

        Like rounding, this keeps ties and order. If a maximum moved, any wrong gradient would be tolerated.
        """
        values = tensor.double()
        phase = 2 * math.pi * torch.rand((), generator=self._generator)
        wave = (
            values.abs().log_().div_(2 * self._epsilon).add_(values.sign()).add_(phase).sin_().nan_to_num_(0)
        )
        return wave.mul_(self._epsilon).add_(1).mul_(values).float()

    def break_ties(self, tensor: Tensor) -> Tensor:
        """Lower each value by a tiny random amount. Raising them would revive what a ReLU has zeroed."""
        steps = tensor.float().abs().nan_to_num_(0, 0).mul_(self._epsilon).add_(_SMALLEST[torch.float32])
        return tensor - steps.mul_(torch.rand(tensor.shape, generator=self._generator))


def _finite_norm(tensor: Tensor) -> float:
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
