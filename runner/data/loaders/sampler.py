"""Which samples each step gets, and how each is augmented.

Both engines follow the same draws, so they see the same batches. The draws depend on the seed and the
epoch alone, never on the batch size or the device.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from runner.spec import Shuffle

# The columns of an epoch's rows. Without augmentation there is only the first, and `draw_more` adds others.
INDEX, TOP, LEFT, FLIP = range(4)
CROP_PADDING = 4

# The size of each micro-batch of one optimizer step.
Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Shard:
    """Which of a trial's processes this is, and how many there are."""

    rank: int
    count: int


WHOLE = Shard(0, 1)


@dataclass
class Sampler:
    samples: int
    used: int  # how many of the samples an epoch visits
    batch: int
    accumulation: int = 1
    seed: int = 0
    shuffle: Shuffle = False
    augment: str = "none"
    # How many pixels larger than the crop the image is.
    margin: int = 2 * CROP_PADDING
    # For text, the tokens in a sample. An index is then the token at which the sample starts.
    context: int = 1
    # The ranks take the micro-batches in turn. `accumulation` counts the micro-batches of all ranks.
    rank: int = 0
    processes: int = 1
    # Whether a rank that has no micro-batch in the last step gets a dummy one.
    pads: bool = False
    # Each sample's chance to be drawn, with replacement. Without these, an epoch visits each sample once.
    chances: np.ndarray | None = field(default=None, compare=False)
    # Draws further columns for that many samples.
    draw_more: Callable[[np.random.Generator, int], np.ndarray] | None = field(default=None, compare=False)

    @property
    def steps(self) -> int:
        return -(-self.used // (self.batch * self.accumulation))

    def sizes(self, step: int) -> Sizes:
        """An epoch's last step takes what is left; nothing carries over to the next epoch."""
        group = self.batch * self.accumulation
        full, rest = divmod(min(group, self.used - step * group), self.batch)
        return (self.batch,) * full + ((rest,) if rest else ())

    def rows(self, epoch: int) -> Tensor:
        """This rank's rows for the epoch: each sample's index and its augmentation."""
        return self.own_rows(self.all_rows(epoch))

    def own_rows(self, rows: Tensor) -> Tensor:
        """This rank's share of anything that has a row for each sample of an epoch."""
        if self.processes == 1:
            return rows
        own = rows[torch.arange(len(rows)) // self.batch % self.processes == self.rank]
        if self.pads and len(self.sizes(self.steps - 1)) <= self.rank:
            return torch.cat([own, rows[: min(2, self.batch)]])  # BatchNorm needs two samples.
        return own

    def all_rows(self, epoch: int) -> Tensor:
        random = np.random.default_rng([self.seed, epoch])
        index = self._index(random)
        if self.augment == "none" and not self.draw_more:
            return torch.from_numpy(index[: self.used, None])
        rows = np.empty((self.samples, 4), dtype=np.int64)
        rows[:, INDEX] = index
        shifts = (self.samples, 2)
        crop = random.integers(0, self.margin + 1, shifts) if "crop" in self.augment else self.margin // 2
        rows[:, TOP : LEFT + 1] = crop
        rows[:, FLIP] = random.integers(0, 2, self.samples) if "flip" in self.augment else 0
        if self.draw_more:
            rows = np.hstack(
                [rows, self.draw_more(np.random.default_rng([self.seed, epoch, 2]), self.samples)]
            )
        return torch.from_numpy(rows[: self.used])

    def _index(self, random: np.random.Generator) -> np.ndarray:
        if self.chances is not None:
            return random.choice(self.samples, self.samples, p=self.chances)
        if not self.shuffle:
            return np.arange(self.samples) * self.context
        if self.context > 1:
            # Windows start anywhere, or the model would only ever see each token at one position.
            return random.integers(0, (self.samples - 1) * self.context + 1, self.samples)
        if self.shuffle == "global":
            # Draw as a DataLoader with a SubsetRandomSampler does: its workers' seed, then the order.
            torch.empty((), dtype=torch.int64).random_()
            return torch.randperm(self.samples).numpy()
        return random.permutation(self.samples)
