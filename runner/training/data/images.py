"""A labelled image dataset, held as bytes."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Split:
    pixels: Tensor  # uint8: samples, channels, height, width
    labels: Tensor  # int64

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def nbytes(self) -> int:
        return self.pixels.nbytes + self.labels.nbytes

    def first(self, count: int | None) -> "Split":
        if count is None or count >= len(self):
            return self
        # Copies, so that the rest can be freed.
        return Split(self.pixels[:count].clone(), self.labels[:count].clone())


@dataclass(frozen=True)
class ImageData:
    train: Split
    val: Split
    classes: list[str]
    # False where accuracy says nothing about real data.
    real: bool = True
