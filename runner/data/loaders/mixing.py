"""Mixup (Zhang et al.) and CutMix (Yun et al.).

Neighbours mix with each other, the first with the second and the third with the fourth, and each sample draws
its own share. So nothing is loaded twice, and an even batch mixes alike however it is divided.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from runner.data.loaders.loaders import Loader, LoaderStage
from runner.devices import Device
from runner.devices.base import Batch
from runner.errors import RequestError
from runner.records.targets import TargetInfo
from runner.spec.data import DataSpec

# The columns of the draws: the neighbour's share of the target, its share of each pixel, and the box that
# it fills whole.
SHARE, BLEND, TOP, LEFT, BOTTOM, RIGHT = range(6)
# Tells this generator from the others of an epoch.
_STREAM = 3


class MixingLoader(LoaderStage):
    """A batch is the inner loader's, and then the draws. Classes become rows of their shares."""

    def __init__(
        self, inner: Loader, spec: DataSpec, shape: tuple[int, ...], info: TargetInfo, device: Device
    ) -> None:
        super().__init__(inner)
        if spec.cutmix and len(shape) != 3:
            raise RequestError(f"cutmix is for images, and these samples have shape {shape}. Use mixup.")
        if spec.mixup and info.kind == "masks":
            raise RequestError("mixup would blend the classes of two masks. Use cutmix, which moves them.")
        self._mixup, self._cutmix, self._sides = spec.mixup, spec.cutmix, shape[1:]
        self._info, self._device = info, device

    def draws(self, epoch: int) -> Tensor:
        """A row for each of this process's samples."""
        random, count = np.random.default_rng([self.sampler.seed, epoch, _STREAM]), self.sampler.samples
        draws = np.zeros((count, 6), np.float32)
        cuts = random.random(count) < (0 if not self._cutmix else 0.5 if self._mixup else 1)
        if self._mixup:
            draws[~cuts, SHARE] = draws[~cuts, BLEND] = random.beta(self._mixup, self._mixup, (~cuts).sum())
        if self._cutmix:
            sides = np.array(self._sides)
            halves = (np.sqrt(random.beta(self._cutmix, self._cutmix, (cuts.sum(), 1))) * sides / 2).astype(
                int
            )
            centres = random.integers(sides, size=halves.shape)
            starts, ends = np.maximum(centres - halves, 0), np.minimum(centres + halves, sides)
            draws[cuts, TOP:] = np.hstack([starts, ends])
            draws[cuts, SHARE] = (ends - starts).prod(1) / sides.prod()
        return self.sampler.own_rows(torch.from_numpy(draws[: self.sampler.used]))

    def batches(self, epoch: int) -> Iterator[Batch]:
        draws = self.draws(epoch).to(self._device.torch).split(self.sampler.batch)
        for batch, own in zip(self.inner.batches(epoch), draws, strict=False):
            yield *batch, own

    def prepare(self, batch: Batch, layout: torch.memory_format) -> tuple[Tensor, Tensor]:
        (inputs, targets), draws = self.inner.prepare(batch[:-1], layout), batch[-1]
        if not inputs.is_floating_point():
            raise RequestError(
                "The inputs are whole numbers, such as tokens, which cannot be mixed. Set mixup=0."
            )
        places = torch.arange(len(inputs), device=inputs.device)
        neighbours = (places + 1 - 2 * (places % 2)).clamp_max(len(inputs) - 1)  # An odd one out stays.
        others = inputs.index_select(0, neighbours)
        if self._mixup:
            inputs = inputs.lerp(others, draws[:, BLEND].view(-1, *[1] * (inputs.ndim - 1)))
        if self._cutmix:
            inside = self._inside_boxes(draws)
            inputs = others.where(inside[:, None], inputs)
        if self._info.kind == "masks":
            targets = targets.index_select(0, neighbours).where(inside, targets)
        else:
            if self._info.kind == "classes":
                targets = (
                    targets[:, None] == torch.arange(len(self._info.names), device=targets.device)
                ).float()
            targets = targets.lerp(targets.index_select(0, neighbours), draws[:, SHARE, None])
        return inputs.contiguous(memory_format=layout), targets

    def _inside_boxes(self, draws: Tensor) -> Tensor:
        ys, xs = (torch.arange(side, device=draws.device) for side in self._sides)
        rows = (ys >= draws[:, TOP, None]) & (ys < draws[:, BOTTOM, None])
        columns = (xs >= draws[:, LEFT, None]) & (xs < draws[:, RIGHT, None])
        return rows[:, :, None] & columns[:, None, :]
